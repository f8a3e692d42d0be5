"""Contenders that answer prompts greedily with a chat model. Their work is the tokens that they write."""

import itertools
import os
from collections.abc import Iterator

MOST_TOKENS = 100
REQUESTS = ("Summarise this in one sentence:", "Who is this text about?", "Write a headline for this:", "Explain this:")


def of_mixed_lengths(sentences: list[str]) -> list[str]:
    """Each has one of the requests, and from one to five sentences."""
    return [f"{REQUESTS[n % 4]}\n\n{' '.join(sentences[40 * n : 40 * n + 1 + n % 5])}" for n in range(64)]


def to_repeat(sentences: list[str]) -> str:
    return f"Repeat this paragraph exactly, and correct any spelling mistakes:\n\n{' '.join(sentences[1:6])}"


def ours(workdir: str, prompts: list[str], draft: str = "", dtype: str = "float32") -> Iterator[float]:
    import transformer

    transformer.tune_process()
    model, options = transformer.load(workdir), {"dtype": dtype, "beam_size": 1, "draft": draft}
    while True:
        replies = model.generate(prompts, chat=True, max_tokens=MOST_TOKENS, **options)
        yield sum(len(model.tokenizer.encode(reply)) for reply in replies)


def transformers(folder: str, prompts: list[str], batch: int) -> Iterator[float]:
    """In batches of like length."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    for asked in _after_a_short_warm_up(prompts):
        ids, replies = sorted(_ids(tokenizer, asked), key=len), []
        for first in range(0, len(ids), batch):
            inputs = tokenizer.pad({"input_ids": ids[first : first + batch]}, return_tensors="pt").to(device)
            outputs = model.generate(**inputs, do_sample=False, max_new_tokens=MOST_TOKENS)
            replies += tokenizer.batch_decode(outputs[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        yield sum(map(len, map(tokenizer.tokenize, replies)))


def ctranslate2(folder: str, tokenizer_folder: str, prompts: list[str], batch: int) -> Iterator[float]:
    """With a worker for each core."""
    import ctranslate2
    from transformers import AutoTokenizer

    tokenizer, on_gpu = AutoTokenizer.from_pretrained(tokenizer_folder), ctranslate2.get_cuda_device_count()
    workers = {} if on_gpu else {"inter_threads": os.cpu_count(), "intra_threads": 1}
    model = ctranslate2.Generator(folder, "auto", compute_type="float32", **workers)
    options = {"max_length": MOST_TOKENS, "include_prompt_in_result": False, "end_token": tokenizer.eos_token}
    for asked in _after_a_short_warm_up(prompts):
        pieces = list(map(tokenizer.convert_ids_to_tokens, _ids(tokenizer, asked)))
        results = model.generate_batch(pieces, max_batch_size=batch, **options)
        replies = tokenizer.batch_decode([one.sequences_ids[0] for one in results], skip_special_tokens=True)
        yield sum(map(len, map(tokenizer.tokenize, replies)))


def _after_a_short_warm_up(prompts: list[str]) -> Iterator[list[str]]:
    """The peers compile nothing."""
    return itertools.chain([prompts[:2]], itertools.repeat(prompts))


def _ids(tokenizer: object, prompts: list[str]) -> list[list[int]]:
    conversations = [[{"role": "user", "content": prompt}] for prompt in prompts]
    return tokenizer.apply_chat_template(conversations, add_generation_prompt=True)["input_ids"]
