"""Every config key, with its type and range. docs/config.md says what each one does.

The paper's values are in configs/base.py. A default here is the setting that turns a feature off, and it is what a
workdir saved before the key existed gets, so it never changes.
"""

import dataclasses
import re
from typing import Annotated, Any, Literal

from transformer.config.fields import Must


def names_code(value: str) -> bool:
    """Whether a value has the form module:name."""
    return re.fullmatch(r"[\w.]+:\w+", value) is not None


Positive = Annotated[int, Must("1 or more", lambda n: n >= 1)]
Count = Annotated[int, Must("0 or more", lambda n: n >= 0)]
Seed = Annotated[int, Must("from 0 to 2147483647", lambda n: 0 <= n < 2**31)]
PositiveReal = Annotated[float, Must("above 0", lambda x: x > 0)]
NonNegative = Annotated[float, Must("0 or more", lambda x: x >= 0)]
Fraction = Annotated[float, Must("at least 0 and below 1", lambda x: 0 <= x < 1)]
Dtype = Literal["auto", "float32", "bfloat16"]
Metric = Literal["bleu", "paper_bleu", "token_bleu", "chrf"]
Layer = Annotated[str, Must("empty or module:name", lambda name: not name or names_code(name))]
Attention = Annotated[
    str,
    Must(
        "scaled_dot, dot, additive or module:name",
        lambda name: name in ("scaled_dot", "dot", "additive") or names_code(name),
    ),
]
Checkpoint = Annotated[
    str, Must("best, last, average, ema or a step", lambda name: re.fullmatch("best|last|average|ema|[0-9]+", name))
]
Axis = Annotated[int, Must("1 or more, or -1 for the remaining devices", lambda n: n >= 1 or n == -1)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    num_encoder_layers: Count
    num_decoder_layers: Positive
    d_model: Positive
    d_ff: Positive
    num_heads: Positive
    d_k: Positive
    d_v: Positive
    dropout: Fraction
    attention_dropout: Fraction = 0.0
    token_dropout: Fraction = 0.0
    norm: Literal["post", "pre"]
    positions: Literal["sinusoidal", "learned", "rotary"]
    activation: Literal["relu", "gelu"]
    attention: Attention
    attention_bias: bool = False
    qkv_gain: PositiveReal = 1.0
    encoder_layer: Layer = ""
    decoder_layer: Layer = ""
    options: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    dtype: Dtype = "auto"

    @property
    def own_code(self) -> dict[str, str]:
        """The keys that name a researcher's module."""
        keys = ("attention", "encoder_layer", "decoder_layer")
        return {f"model.{key}": getattr(self, key) for key in keys if names_code(getattr(self, key))}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig:
    root: str = "."
    cache: str = "~/.cache/transformer"
    download: Literal["", "multi30k", "multi30k-tokenised"] = ""
    seed: Seed = 0
    train: str
    valid: str
    test: str
    source_language: str
    target_language: Annotated[str, Must("a language code or a column's name", bool)]
    vocab_size: Positive
    vocabulary: str = ""
    vocabulary_sample: Positive = 1_000_000
    max_length: Annotated[int, Must("from 2 to 16384", lambda n: 2 <= n <= 16384)]
    row_length: Annotated[int, Must("from 2 to 16384", lambda n: 2 <= n <= 16384)]
    max_length_ratio: Annotated[float, Must("1 or more, or 0 for no limit", lambda x: x == 0 or x >= 1)] = 0.0
    drop_duplicates: bool = False
    drop_overlap: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig:
    steps: Count
    batch_tokens: Positive
    microbatches: Positive = 1
    remat: bool = False
    fused_attention: bool = False
    label_smoothing: Fraction
    r_drop: NonNegative = 0.0
    log_every: Positive
    eval_every: Positive
    evals_per_bleu: Positive = 1
    checkpoint_every: Positive
    profile_steps: Count = 0
    patience: Count = 0
    init_from: str = ""
    score_test: bool = True

    @property
    def passes(self) -> int:
        """How often a step runs its batch through the model."""
        return 2 if self.r_drop else 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    name: Literal["adam", "muon"]
    learning_rate: PositiveReal
    schedule: Literal["inverse_sqrt", "linear", "constant"]
    warmup_steps: Count
    decay_steps: Positive
    beta1: Fraction
    beta2: Fraction
    epsilon: PositiveReal
    weight_decay: NonNegative = 0.0
    clip_norm: NonNegative = 0.0
    ema_decay: Fraction = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeConfig:
    strategy: Literal["beam", "sample", "mbr"]
    beam_size: Annotated[int, Must("from 1 to 256", lambda n: 1 <= n <= 256)]
    alpha: Annotated[float, Must("from 0 to 10", lambda x: 0 <= x <= 10)]
    length_penalty: Literal["gnmt", "power"]
    max_extra_length: Annotated[int, Must("from 0 to 16384", lambda n: 0 <= n <= 16384)]
    temperature: PositiveReal = 1.0
    top_k: Count = 0
    top_p: Annotated[float, Must("above 0 and at most 1", lambda x: 0 < x <= 1)] = 1.0
    samples: Annotated[int, Must("from 1 to 1024", lambda n: 1 <= n <= 1024)] = 16
    seed: Seed = 0
    batch_size: Positive = 64
    dtype: Dtype = "auto"
    checkpoint: Checkpoint
    average_last: Positive


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeshConfig:
    data: Axis = -1
    fsdp: Axis = 1
    tensor: Axis = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepConfig:
    """With `trials`, the `sweep` group. It is about many runs, so it is no part of a run's `Config`."""

    seeds: tuple[Seed, ...] = ()
    test: bool = False
    metric: Metric = "bleu"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    seed: Seed = 0
    model: ModelConfig
    data: DataConfig
    train: TrainConfig
    optimizer: OptimizerConfig
    decode: DecodeConfig
    mesh: MeshConfig

    @property
    def rows(self) -> int:
        """Rows in the global batch, before any are added to fill the devices."""
        return self.train.batch_tokens // self.data.row_length

    @property
    def slots(self) -> int:
        """What a step trains on. A batch that is run twice counts twice."""
        return self.rows * self.data.row_length * self.train.passes

    def flat(self) -> dict[str, Any]:
        """Every value under its dotted key."""
        groups = dataclasses.asdict(self)
        flat = {"seed": groups.pop("seed")}
        return flat | {f"{name}.{key}": value for name, group in groups.items() for key, value in group.items()}
