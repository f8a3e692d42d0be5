"""A whole program that translates a file with T5, as a user of Transformers would write it.

python benchmarks/plain_transformers.py FOLDER TEXT PREFIX
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

BATCH = 10  # Of sentences sorted by length, so that a short one does not wait for a long one.

folder, text, prefix = sys.argv[1:]
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForSeq2SeqLM.from_pretrained(folder).to(device)
lines = sorted(Path(text).read_text().splitlines(), key=len)
for first in range(0, len(lines), BATCH):
    inputs = tokenizer([prefix + line for line in lines[first : first + BATCH]], padding=True, return_tensors="pt")
    outputs = model.generate(**inputs.to(device), num_beams=4, early_stopping=True, max_length=300)
    print(*tokenizer.batch_decode(outputs, skip_special_tokens=True), sep="\n")
