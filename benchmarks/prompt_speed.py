"""An imported GPT-2 continuing a long prompt greedily on a CPU, beside Transformers. It needs torch.

python benchmarks/prompt_speed.py WORKDIR TEXT

The prompt is the start of the text. Reading it is timed alone, by asking for one token.
"""

import functools
import statistics
import sys
import tempfile
from collections.abc import Iterator

from measuring import alternate, measure

import transformer
from transformer.corpora.text import read_lines
from transformer.runs.workdir import Workdir
from transformer.storage import locate

PROMPT, WRITTEN, ROUNDS = 500, 100, 5


def ours(workdir: str, prompt: str, tokens: int) -> Iterator[float]:
    transformer.tune_process()
    model = transformer.load(workdir)
    while True:
        model.generate([prompt], strategy="beam", beam_size=1, min_tokens=tokens, max_tokens=tokens)
        yield 1


def transformers(folder: str, prompt: str, tokens: int) -> Iterator[float]:
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    logging.set_verbosity_error()
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": tokenizer.eos_token_id}
    while True:
        tokenizer.batch_decode(model.generate(**tokenizer(prompt, return_tensors="pt"), do_sample=False, **options))
        yield 1


def main(workdir: str, text: str) -> None:
    tokenizer = Workdir(workdir).read_tokenizer()
    prompt = tokenizer.decode(tokenizer.encode(" ".join(read_lines(locate(text))))[:PROMPT])
    with tempfile.TemporaryDirectory() as scratch:
        folder = f"{scratch}/model"
        measure("-m", "transformer", "export", f"--workdir={workdir}", f"--output={folder}", "--format=huggingface")
        peers = {"ours": functools.partial(ours, workdir), "Transformers": functools.partial(transformers, folder)}
        contenders = {
            f"{name}, {tokens}": functools.partial(peer, prompt, tokens)
            for name, peer in peers.items()
            for tokens in (1, 1 + WRITTEN)
        }
        results = alternate(contenders, ROUNDS)
    for name in peers:
        read, whole = (1 / statistics.median(results[f"{name}, {tokens}"].rates) for tokens in (1, 1 + WRITTEN))
        print(f"{name} reads {PROMPT} tokens in {read:.2f} s, and then writes {WRITTEN / (whole - read):.1f} a second.")


if __name__ == "__main__":
    main(*sys.argv[1:])
