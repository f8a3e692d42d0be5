"""How often a published model, or a fine-tuned child of one, gives the same text here as in Transformers.

python benchmarks/published_parity.py WORKDIR MODEL TEXT COUNT [greedy]

MODEL is the name or the folder that Transformers opens. Each side decodes with its own copy of the model's settings,
or greedily. A language model continues the first five words of each line.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import transformer

BATCH, MOST_TOKENS, CONTINUATION = 20, 100, 30


def main(workdir: str, name: str, text: str, count: str, greedy: str = "") -> None:
    transformer.tune_process()
    ours, lines = transformer.load(workdir), Path(text).read_text().splitlines()[: int(count)]
    decode, has_source = ours.config.decode, ours.config.model.num_encoder_layers > 0
    if not has_source:
        lines = [" ".join(line.split()[:5]) for line in lines]
        found, settings = ours.generate(lines, max_tokens=CONTINUATION), {"max_new_tokens": CONTINUATION}
    elif greedy:
        found = ours.translate(lines, beam_size=1, max_tokens=MOST_TOKENS, split_sentences=False)
        settings = {"num_beams": 1, "max_new_tokens": MOST_TOKENS}
    else:  # Transformers does not look for a task's settings by itself.
        found = ours.translate(lines, split_sentences=False)
        settings = {
            "num_beams": decode.beam_size,
            "max_new_tokens": decode.max_tokens,
            "early_stopping": decode.stopping == "first",
        }

    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right" if has_source else "left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    theirs = (AutoModelForSeq2SeqLM if has_source else AutoModelForCausalLM).from_pretrained(name, dtype=torch.float32)
    framing = {tokenizer.pad_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id}
    order, expected = sorted(range(len(lines)), key=lambda index: len(lines[index])), {}
    for indices in (order[first : first + BATCH] for first in range(0, len(order), BATCH)):
        sources = [ours.tokenizer.framing[0] + lines[index] for index in indices]
        outputs = theirs.generate(**tokenizer(sources, padding=True, return_tensors="pt"), **settings)
        kept = [[token for token in ids if token not in framing] for ids in outputs.tolist()]
        texts = (text.replace("<unk>", "⁇") for text in tokenizer.batch_decode(kept))
        expected |= zip(indices, texts, strict=True)

    different = [index for index in range(len(lines)) if found[index] != expected[index]]
    for index in different:
        print(f"Ours:   {found[index]!r}\nTheirs: {expected[index]!r}", file=sys.stderr)
    print(f"{name}, {settings}: the same text on {len(lines) - len(different)} of {len(lines)}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
