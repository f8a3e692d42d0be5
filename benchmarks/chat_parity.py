"""A chat model's greedy replies, and its loss on 2,000 tokens of a text, here and in Transformers.

python benchmarks/chat_parity.py WORKDIR SENTENCES TEXT MODEL [MODEL ...]

Each MODEL is a name or a folder that Transformers opens, such as the original and our export. The 50 prompts each ask
something about one of the first lines of SENTENCES.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import transformer
from transformer.corpora.documents import Format, read_sets

ASKED = ["Translate to German: {}", "Explain this: {}", "{} Is that likely?", "Shorten this.\n\n{}", "Go on: {}"]
PROMPTS, MOST_TOKENS, SCORED = 50, 40, 2000


def main(workdir: str, sentences: str, text: str, *names: str) -> None:
    transformer.tune_process()
    ours, lines = transformer.load(workdir), Path(sentences).read_text().splitlines()[:PROMPTS]
    talks = [[{"role": "user", "content": ASKED[n % len(ASKED)].format(line)}] for n, line in enumerate(lines)]
    replies = ours.generate(talks, max_tokens=MOST_TOKENS)
    ids = ours.tokenizer.encode(read_sets(text, Format())[0].records[0][1][: 10 * SCORED])[:SCORED]
    loss = ours.evaluate([("", ours.tokenizer.decode(ids))])["loss"]

    for name in names:
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        inputs = tokenizer.apply_chat_template(talks, add_generation_prompt=True, padding=True, return_tensors="pt")
        outputs = theirs.generate(**inputs, do_sample=False, max_new_tokens=MOST_TOKENS)[
            :, inputs["input_ids"].shape[1] :
        ]
        same = sum(map(str.__eq__, replies, tokenizer.batch_decode(outputs, skip_special_tokens=True)))
        with torch.no_grad():
            expected = theirs(tokens := torch.tensor([[ours.tokenizer.start, *ids]]), labels=tokens).loss.item()
        print(
            f"{name}: the same reply to {same} of {len(talks)}. The loss is {loss:.6f} here and {expected:.6f} there."
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
