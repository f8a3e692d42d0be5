"""Fine-tuning an imported T5 on Multi30k, beside Transformers, in real target tokens a second. It needs torch.

python benchmarks/finetune_speed.py WORKDIR [KEY=VALUE ...]
"""

import functools
import sys
import tempfile

from measuring import alternate, matrix_products, measure, report
from train_speed import ON_A_GPU, ROUNDS, flops_a_token, ours, pytorch

import transformer
from transformer.runs.run_config import settle

ON_MULTI30K = {
    "data.root": "~/.cache/transformer/multi30k",
    "data.download": "multi30k",
    "data.train": "train",
    "data.valid": "",
    "data.max_length": 64,
    "train.batch_tokens": 1280,  # About 64 sentences.
    "train.patience": 0,
    "decode.checkpoint": "last",
}


def main(workdir: str, *settings: str) -> None:
    import torch

    on_gpu = torch.cuda.is_available()
    overrides = ON_MULTI30K | {"train.init_from": workdir} | (ON_A_GPU if on_gpu else {"model.dtype": "float32"})
    config = settle(transformer.load_config("finetune", overrides | dict(one.split("=", 1) for one in settings)))
    steps = 20 if on_gpu else 1
    with tempfile.TemporaryDirectory() as scratch:
        folder = f"{scratch}/t5"
        measure("-m", "transformer", "export", f"--workdir={workdir}", f"--output={folder}", "--format=huggingface")
        contenders = {
            "ours": functools.partial(ours, config, steps),
            "Transformers": functools.partial(pytorch, config, steps, t5_folder=folder),
            "limit": functools.partial(matrix_products, config.model.dtype),
        }
        results = alternate(contenders, ROUNDS)
    report(results, flops_a_token(config))


if __name__ == "__main__":
    main(*sys.argv[1:])
