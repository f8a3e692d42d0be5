"""Makes preferences from a model's own samples: the best of each source's by a metric is chosen, the worst rejected.

python examples/make_preferences.py WORKDIR PAIRS OUTPUT.jsonl [METRIC [SAMPLES [TEMPERATURE]]]
"""

import json
import subprocess
import sys

import transformer


def main(
    workdir: str, pairs: str, output: str, metric: str = "chrf", samples: str = "8", temperature: str = "0.7"
) -> None:
    run = transformer.load(workdir)
    languages = [f"--{key}={getattr(run.config.data, key)}" for key in ("source_language", "target_language")]
    command = [sys.executable, "-m", "transformer", "corpus", f"--data={pairs}", *languages]
    records = list(map(json.loads, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()))
    prompts = [one["messages"][:-1] if "messages" in one else one["source"] for one in records]
    drawn = run.nbest(prompts, int(samples), strategy="sample", temperature=float(temperature))
    score = transformer.load_metric(metric, run.config.data.target_language)
    sign = -1 if metric.lower() in ("ter", "wer", "cer") else 1
    with open(output, "w", encoding="utf-8") as file:
        for record, prompt, hypotheses in zip(records, prompts, drawn, strict=True):
            texts = list(dict.fromkeys(one.text for one in hypotheses if one.text.strip()))
            scores = [sign * x for x in score(texts, [record["target"]] * len(texts), [record["source"]] * len(texts))]
            if len(set(scores)) > 1:
                chosen, rejected = (texts[scores.index(extreme(scores))] for extreme in (max, min))
                print(json.dumps({"prompt": prompt, "chosen": chosen, "rejected": rejected}), file=file)


if __name__ == "__main__":
    transformer.tune_process()
    main(*sys.argv[1:])
