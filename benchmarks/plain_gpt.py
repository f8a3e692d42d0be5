"""A GPT of characters in plain PyTorch, with the shape, the batches and the schedule of nanoGPT's run for a CPU.

python benchmarks/plain_gpt.py TEXT

It validates once, at the end, on all of the text's last tenth.
"""

import math
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

LAYERS, HEADS, WIDTH, CONTEXT, ROWS, STEPS, WARMUP = 4, 4, 128, 64, 12, 2000, 100


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        self.qkv, self.output = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.inner, self.outer = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.output(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.outer(functional.gelu(self.inner(self.norms[1](x))))


class Model(nn.Module):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.table, self.positions = (nn.Parameter(torch.empty(rows, WIDTH)) for rows in (vocab_size, CONTEXT))
        self.layers = nn.Sequential(*(Layer() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))
        for name, weight in self.named_parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=0.02 / (math.sqrt(2 * LAYERS) if ".out" in name else 1))

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        logits = self.layers(functional.embedding(windows[:, :-1], self.table) + self.positions) @ self.table.T
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def rate(step: int) -> float:
    """As a share of the peak."""
    return (
        (step + 1) / WARMUP if step < WARMUP else 0.55 + 0.45 * math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))
    )


def main(text: str) -> None:
    torch.manual_seed(0)
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    characters, ids = torch.tensor(list(Path(text).read_bytes())).unique(return_inverse=True)
    training, held_out = ids.tensor_split([len(ids) * 9 // 10])
    model, windows = Model(len(characters)), training.unfold(0, CONTEXT + 1, 1)
    groups = [{"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    optimizer = torch.optim.AdamW(groups, 1e-3, (0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    for _ in range(STEPS):
        model(windows[torch.randint(len(windows), (ROWS,))]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.inference_mode():
        batches = held_out.unfold(0, CONTEXT + 1, CONTEXT).split(32)
        loss = sum(model(one) * len(one) for one in batches) / sum(map(len, batches))
    print(f"PyTorch's validation loss is {loss:.3f}.", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
