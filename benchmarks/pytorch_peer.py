"""PyTorch at its best, training the same model on the same tokens: `torch.nn.Transformer`, T5, or LoRA with PEFT."""

import ctypes
import itertools
import platform
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from transformer.config.schema import Config
from transformer.data.batch import Examples
from transformer.data.prepare import prepare
from transformer.runs.run_config import given_tokenizer

_PADDING = -100  # What cross_entropy ignores.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


class Peer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        model, self.smoothing = config.model, config.train.label_smoothing
        self.embedding = nn.Embedding(config.data.vocab_size, model.d_model)
        nn.init.normal_(self.embedding.weight, std=model.d_model**-0.5)
        angles = torch.arange(config.data.max_length)[:, None] / 1e4 ** (
            torch.arange(0, model.d_model, 2) / model.d_model
        )
        self.register_buffer("positions", torch.stack([angles.sin(), angles.cos()], -1).flatten(1))
        self.dropout = nn.Dropout(model.dropout)
        layers = (model.num_encoder_layers, model.num_decoder_layers)
        self.stacks = nn.Transformer(
            model.d_model, model.num_heads, *layers, model.d_ff, model.dropout, batch_first=True
        )
        # It pays for nothing that the paper's model lacks.
        self.stacks.encoder.norm = self.stacks.decoder.norm = None
        for module in list(self.stacks.modules()):
            if isinstance(module, nn.MultiheadAttention):
                module.dropout, module.in_proj_bias, module.out_proj.bias = 0.0, None, None
            elif isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
                module.dropout = nn.Identity()

    def forward(self, source: torch.Tensor, target: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        padding = source == _PADDING
        hidden = self.stacks(
            self.embed(source),
            self.embed(target),
            tgt_mask=nn.Transformer.generate_square_subsequent_mask(target.shape[1], target.device),
            tgt_is_causal=True,
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
        )
        logits = hidden.flatten(0, 1) @ self.embedding.weight.T
        return nn.functional.cross_entropy(logits, labels.flatten(), label_smoothing=self.smoothing)

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens.clamp(min=0)) * self.embedding.embedding_dim**0.5
        return self.dropout(x + self.positions[: tokens.shape[1]])


class T5Peer(nn.Module):
    def __init__(self, config: Config, folder: str) -> None:
        from transformers import AutoModelForSeq2SeqLM

        super().__init__()
        self.smoothing = config.train.label_smoothing
        self.t5 = AutoModelForSeq2SeqLM.from_pretrained(folder, dropout_rate=config.model.dropout).train()
        # It too pays for no dropout that ours lacks.
        for name, module in list(self.t5.named_modules()):
            if name.endswith("Attention"):
                module.dropout = config.model.attention_dropout
            elif name.endswith("DenseReluDense"):
                module.dropout = nn.Identity()

    def forward(self, source: torch.Tensor, target: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        output = self.t5(source.clamp(min=0), source != _PADDING, target.clamp(min=0), use_cache=False)
        return nn.functional.cross_entropy(
            output.logits.flatten(0, 1), labels.flatten(), label_smoothing=self.smoothing
        )


class LoraPeer(nn.Module):
    def __init__(self, config: Config, folder: str) -> None:
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        super().__init__()
        base, rank = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), config.model.lora_rank
        self.model = get_peft_model(base, LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")).train()

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """The padding comes last, so the causal mask hides it."""
        logits = self.model(tokens.clamp(min=0), use_cache=False).logits
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def sorted_prompts(pairs: Examples, tokens: int) -> list[list[np.ndarray]]:
    """As `sorted_batches`, with each source before its target."""
    lengths, batches = pairs.lengths_in(has_encoder=False)[:, 1], []
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        chosen, order = np.split(order, [tokens // lengths[order[0]]])
        batch = pairs.batch(chosen, np.arange(len(chosen)), len(chosen), (0, lengths[chosen[0]]))
        sides = (batch.target.segments, batch.target.tokens), (batch.weights, batch.labels)
        batches.append([np.where(counts, ids, _PADDING).astype(np.int64) for counts, ids in sides])
    return [batches[index] for index in np.random.default_rng(0).permutation(len(batches))]


def sorted_batches(pairs: Examples, tokens_a_side: int) -> list[list[np.ndarray]]:
    """Sentences of like length, with as many in a batch as keep each side within `tokens_a_side`."""
    order = np.lexsort((pairs.lengths[:, 0], pairs.lengths[:, 1], pairs.lengths.max(axis=1)))
    longest, batches, start = pairs.lengths.max(axis=1)[order], [], 0
    while start < len(order):
        rows = int((longest[start:] * np.arange(1, len(order) - start + 1) <= tokens_a_side).sum())
        chosen, start = order[start : start + rows], start + rows
        (source, target, labels, *_), widths = (
            pairs.batch(chosen, np.arange(rows), rows, (longest[start - 1],) * 2),
            pairs.lengths[chosen].max(axis=0),
        )
        sides = ((source.tokens, source, widths[0]), (target.tokens, target, widths[1]), (labels, target, widths[1]))
        batches.append(
            [np.where(side.segments, tokens, _PADDING)[:, :width].astype(np.int64) for tokens, side, width in sides]
        )
    return [batches[index] for index in np.random.default_rng(0).permutation(len(batches))]


def train(config: Config, steps: int, compiled: bool, folder: str) -> Iterator[float]:
    """A contender: each turn takes `steps` steps, and yields their real target tokens."""
    if platform.libc_ver()[0] == "glibc":  # As MALLOC_MMAP_THRESHOLD_ and MALLOC_TRIM_THRESHOLD_ would.
        for option, value in ((_MMAP_THRESHOLD, 2**31 - 1), (_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(option, value)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = ((LoraPeer if config.model.lora_rank else T5Peer)(config, folder) if folder else Peer(config)).to(device)
    optimizer = torch.optim.Adam(
        [one for one in model.parameters() if one.requires_grad], 1e-4, (0.9, 0.98), 1e-9, fused=True
    )
    loss_of = torch.compile(model, dynamic=True) if compiled else model
    pairs = prepare(config, given_tokenizer(config)).variants[0].examples
    batches = itertools.cycle(
        (sorted_batches if config.model.has_encoder else sorted_prompts)(pairs, config.train.batch_tokens)
    )
    while True:
        tokens = 0
        for batch in itertools.islice(batches, steps):
            with torch.autocast(device, torch.bfloat16, enabled=config.model.dtype == "bfloat16"):
                loss = loss_of(*(torch.from_numpy(array).to(device, non_blocking=True) for array in batch))
            loss.backward()
            if config.optimizer.clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), config.optimizer.clip_norm, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            tokens += int((batch[-1] != _PADDING).sum())
        assert loss.isfinite()
        yield tokens
