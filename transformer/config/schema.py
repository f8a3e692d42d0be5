"""Every config key, with its type and range. docs/config.md says what each one does.

The paper's values are in configs/base.py. A default here is the right value for a new run. A workdir that was saved
before the key existed gets its value from runs/migrations.py.
"""

import dataclasses
import math
import re
from typing import Annotated, Any, Literal

from transformer.config import fields
from transformer.config.fields import Choice, Inherited, Must, Resumable, Runtime, Tunable, listed
from transformer.config.metrics import OF_THE_LOSS, REWARD, USUAL, Metrics, metric_names
from transformer.errors import UserError
from transformer.plugins import is_plugin

Positive = Annotated[int, Must("1 or more", lambda n: n >= 1)]
Count = Annotated[int, Must("0 or more", lambda n: n >= 0)]
Length = Annotated[int, Must("from 0 to 16384", lambda n: 0 <= n <= 16384)]
Seed = Annotated[int, Must("from 0 to 2147483647", lambda n: 0 <= n < 2**31)]
PositiveReal = Annotated[float, Must("above 0", lambda x: x > 0)]
NonNegative = Annotated[float, Must("0 or more", lambda x: x >= 0)]
Fraction = Annotated[float, Must("at least 0 and below 1", lambda x: 0 <= x < 1)]
Dtype = Literal["auto", "float32", "bfloat16"]
Share = Annotated[float, Must("from 0 to 1", lambda x: 0 <= x <= 1)]
Directions = Annotated[
    str,
    Must(
        "a list such as en-de,en-fr, with _ within a code, as in en-pt_BR",
        lambda value: all(re.fullmatch(r"\w+-\w+", direction) for direction in listed(value)),
    ),
]
Callbacks = Annotated[
    str,
    Must("a list of wandb and module:name", lambda value: all(n == "wandb" or is_plugin(n) for n in listed(value))),
]
Code = Annotated[str, Must("empty or module:name", lambda name: not name or is_plugin(name))]
Checkpoint = Annotated[
    str, Must("best, last, average, ema or a step", lambda name: re.fullmatch("best|last|average|ema|[0-9]+", name))
]
RowLength = Annotated[int, Must("from 2 to 16384", lambda n: 2 <= n <= 16384)]
Axis = Annotated[int, Must("1 or more, or -1 for the remaining devices", lambda n: n >= 1 or n == -1)]
Layers = Annotated[str, Must("a 1 or a 0 for each layer, such as 110", lambda value: set(value) <= {"0", "1"})]
LORA_MAPS = ("query", "key", "value", "output", "gate", "inner", "outer")
LoraMaps = Annotated[str, Must(f"a list of {', '.join(LORA_MAPS)}", lambda value: set(listed(value)) <= set(LORA_MAPS))]
Processors = Annotated[str, Must("a list of module:name", lambda value: all(map(is_plugin, listed(value))))]


def _is_a_range(ends: tuple[float, ...]) -> bool:
    return not ends or (len(ends) == 2 and ends[0] < ends[1])


# The architectures that can read each task's examples.
ARCHITECTURES = {
    "seq2seq": ("encoder-decoder", "decoder-only"),
    "preference": ("encoder-decoder", "decoder-only"),
    "prompts": ("encoder-decoder", "decoder-only"),
    "causal_lm": ("decoder-only",),
    "prefix_lm": ("encoder-decoder", "decoder-only"),
    "span_corruption": ("encoder-decoder", "decoder-only"),
    "masked_lm": ("encoder-only",),
}
RUNNING_TEXT = ("causal_lm", "prefix_lm", "span_corruption", "masked_lm")
# The data.options of each task that has any, with T5's and BERT's values.
TASK_OPTIONS = {
    "span_corruption": {"noise_density": 0.15, "mean_span_length": 3.0},
    "masked_lm": {"noise_density": 0.15},
}
# The train.options of each built-in objective, whose file has their defaults, and of any that has a train.reward.
OBJECTIVES = {"dpo": ("beta",), "cpo": ("beta", "alpha"), "minimum_risk": (), "grpo": ("beta",)}
OF_PREFERENCES = ("dpo", "cpo")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """The train.options that say what a step samples for its train.reward."""

    prompts: Annotated[int, Must("from 1 to 65536", lambda n: 1 <= n <= 65536)] = 16
    samples: Annotated[int, Must("from 2 to 1024", lambda n: 2 <= n <= 1024)] = 8
    temperature: PositiveReal = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    num_encoder_layers: Count
    num_decoder_layers: Count
    d_model: Positive
    d_ff: Positive
    num_heads: Positive
    num_kv_heads: Count = 0
    d_k: Positive
    d_v: Positive
    dropout: Tunable[Fraction]
    attention_dropout: Tunable[Fraction] = 0.0
    activation_dropout: Tunable[Fraction] = 0.0
    output_dropout: Tunable[Fraction] = 0.0
    token_dropout: Tunable[Fraction] = 0.0
    norm: Literal["post", "pre", "sandwich"]
    norm_type: Literal["layer", "rms"] = "layer"
    norm_epsilon: PositiveReal = 1e-6
    positions: Literal["sinusoidal", "learned", "rotary", "relative", "concatenated", "fairseq"]
    rotary_base: Tunable[Annotated[float, Must("above 1", lambda x: x > 1)]] = 10000.0
    rotary_pairs: Literal["interleaved", "halves"] = "interleaved"
    rotary_scaling: Tunable[PositiveReal] = 1.0
    rotary_wavelengths: Tunable[
        Annotated[tuple[PositiveReal, ...], Must("empty, or two rising lengths", _is_a_range)]
    ] = ()
    rotary_layers: Layers = ""
    position_offset: Annotated[int, Must("from 0 to 1024", lambda n: 0 <= n <= 1024)] = 0
    max_positions: Annotated[int, Must("from 0 to 16777216", lambda n: 0 <= n <= 2**24)] = 0
    tie_positions: bool = True
    relative_buckets: Annotated[int, Must("from 4 to 1024", lambda n: 4 <= n <= 1024)] = 32
    relative_distance: Positive = 128
    activation: Literal["relu", "gelu", "gelu_exact", "silu"]
    gated: bool = False
    feed_forward_bias: bool = True
    experts: Annotated[int, Must("0, or from 2 to 4096", lambda n: n == 0 or 2 <= n <= 4096)] = 0
    experts_per_token: Tunable[Positive] = 2
    balance_weight: Tunable[NonNegative] = 0.01
    attention: Annotated[str, Choice(("scaled_dot", "plain", "dot", "additive"))]
    attention_bias: Literal[False, "qkv", True] = False
    attention_scale: NonNegative = 0.0
    attention_cap: NonNegative = 0.0
    qk_norm: bool = False
    prefix_attention: Tunable[bool] = False
    window: Tunable[Count] = 0
    window_layers: Tunable[Layers] = ""
    window_rotary_base: Tunable[NonNegative] = 0.0
    qkv_gain: PositiveReal = 1.0
    tie: Literal["all", "target", "inputs", "none"] = "all"
    scale_embeddings: bool = True
    embedding_norm: bool = False
    scale_output: bool = False
    output_transform: bool = False
    output_bias: bool = False
    logit_cap: NonNegative = 0.0
    parametrization: Literal["standard", "mup"] = "standard"
    base_width: Count = 0
    base_d_k: Count = 0
    lora_rank: Tunable[Count] = 0
    lora_alpha: Tunable[NonNegative] = 0.0
    lora_maps: Tunable[LoraMaps] = ""
    encoder_layer: Code = ""
    decoder_layer: Code = ""
    options: Tunable[dict[str, Any]] = dataclasses.field(default_factory=dict, hash=False)
    dtype: Tunable[Dtype] = "auto"
    scan: Runtime[Tunable[Literal["auto", True, False]]] = "auto"

    layer_index: int = fields.not_a_key(0)  # In its stack, of the layer that is built with this config.

    @classmethod
    def of(cls, config: Any) -> "ModelConfig":
        """The `model` group of what `load_config` returns, with its unset values worked out."""
        if not hasattr(config, "to_dict") or "model" not in config:
            raise UserError("This needs a whole config, such as transformer.load_config('base') returns.")
        values = config.model.to_dict()
        d_model, heads = (fields.convert(Positive, values.get(key), f"model.{key}") for key in ("d_model", "num_heads"))
        unset = [name for name in ("d_k", "d_v") if values.get(name) is None]
        if unset and d_model % heads:
            raise UserError(
                f"model.num_heads={heads} does not divide model.d_model={d_model}. "
                "Change one of them, or set model.d_k and model.d_v."
            )
        values |= dict.fromkeys(unset, d_model // heads) | {"num_kv_heads": values.get("num_kv_heads") or 0}
        model = fields.build(cls, values, "model.")
        model._check()
        return model

    def _check(self) -> None:
        if not self.has_encoder and not self.has_decoder:
            raise UserError("model.num_encoder_layers and model.num_decoder_layers are both 0. Raise one.")
        if (self.parametrization == "mup") != bool(self.base_width) or (self.base_d_k and not self.base_width):
            raise UserError(
                "model.parametrization=mup needs model.base_width, the d_model at which the settings were tuned, and "
                "nothing else reads it or model.base_d_k. Set the first two together."
            )
        if self.base_width and self.attention in ("plain", "dot"):
            raise UserError("model.parametrization=mup scales the attention's scores. Set model.attention=scaled_dot.")
        if self.experts and self.experts_per_token > self.experts:
            raise UserError(f"model.experts_per_token is more than model.experts={self.experts}. Lower it.")
        if self.experts and self.activation_dropout:
            raise UserError("The experts of model.experts have no model.activation_dropout. Set it to 0.")
        if self.scan is True and self.plugins:
            raise UserError(
                f"model.scan runs one layer's code for all, but {next(iter(self.plugins.values()))} may depend on "
                "its layer_index. Set model.scan=auto."
            )
        if self.scan is True and not self.has_identical_layers:
            raise UserError(
                "model.scan needs layers that are all alike, unlike model.window_layers and model.rotary_layers."
            )
        if (self.attention_scale or self.attention_cap) and self.attention != "scaled_dot":
            raise UserError("model.attention_scale and model.attention_cap are for model.attention=scaled_dot.")
        if self.lora_rank and not any(self.lora(name) for name in LORA_MAPS if self.gated or name != "gate"):
            raise UserError("model.lora_maps is gate, but the model has no gates. Name other maps.")
        if self.positions == "rotary" and self.d_k % 2:
            raise UserError(f"Rotary positions turn pairs of dimensions, but model.d_k is {self.d_k}. Make it even.")
        if self.positions == "relative" and self.relative_distance <= self.relative_buckets // 2:
            raise UserError(
                f"Half of model.relative_buckets={self.relative_buckets} hold one distance each, so "
                f"model.relative_distance={self.relative_distance} leaves nothing for the rest. Raise it."
            )
        if self.num_heads % self.kv_heads:
            raise UserError(
                f"model.num_kv_heads={self.num_kv_heads} does not divide model.num_heads={self.num_heads}. "
                "Each key head serves a whole number of query heads."
            )
        if is_plugin(self.attention) and self.attention_dropout:
            raise UserError(
                f"model.attention_dropout would have no effect on {self.attention}. "
                "Set it to 0, and give your attention its own rate in model.options."
            )
        if is_plugin(self.attention) and self.positions == "relative":
            raise UserError(
                f"model.positions=relative adds to the scores, and so would have no effect on {self.attention}. "
                "Choose other positions, and add a bias in your attention."
            )
        if self.prefix_attention and self.has_encoder:
            raise UserError(
                "model.prefix_attention is for the prompt of a decoder-only model. An encoder attends both ways "
                "already. Set it to false, or set model.num_encoder_layers=0."
            )

    @property
    def has_encoder(self) -> bool:
        return self.num_encoder_layers > 0

    @property
    def has_decoder(self) -> bool:
        return self.num_decoder_layers > 0

    @property
    def architecture(self) -> str:
        return (
            "encoder-decoder"
            if self.has_encoder == self.has_decoder
            else f"{'en' if self.has_encoder else 'de'}coder-only"
        )

    @property
    def has_identical_layers(self) -> bool:
        return not (self.plugins or self.window_layers or self.rotary_layers)

    @property
    def own_window(self) -> int:
        """Of the layer at `layer_index`."""
        return self.window * self._is_among(self.window_layers)

    @property
    def has_rotary(self) -> bool:
        return self.positions == "rotary" and self._is_among(self.rotary_layers)

    @property
    def widening(self) -> float:
        """How many times wider than its base the model is, under muP (Yang et al. 2022). Otherwise 1."""
        return self.d_model / (self.base_width or self.d_model)

    @property
    def input_scale(self) -> float:
        return math.sqrt(self.d_model if self.scale_embeddings else self.widening)

    @property
    def output_scale(self) -> float:
        """muP divides logits by the widening. The table's entries, which start at 1/√d_model, do half of that."""
        return ((self.base_width or self.d_model) if self.scale_output else 1) ** -0.5 * self.widening**-0.5

    @property
    def score_scale(self) -> float:
        """1/√d_k, which under muP falls as 1/d_k from the base's value."""
        grows = self.widening if self.d_k * self.num_heads == self.d_model else 1.0
        deepening = self.d_k / self.base_d_k if self.base_d_k else grows
        return 1.0 if self.attention == "dot" else self.attention_scale / deepening or (self.d_k * deepening) ** -0.5

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha and self.lora_rank else 1.0

    def lora(self, name: str) -> dict[str, Any]:
        """The arguments of `Linear` for one of LORA_MAPS."""
        has_it = self.lora_rank and name in (listed(self.lora_maps) or LORA_MAPS)
        return {"lora_rank": self.lora_rank, "lora_scale": self.lora_scale} if has_it else {}

    def _is_among(self, layers: str) -> bool:
        return not layers or layers[self.layer_index % len(layers)] == "1"

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    def most_positions(self, max_length: int) -> float:
        """A learned table ends, and JAX would silently reuse its last row."""
        return float(self.max_positions or (max_length if self.positions == "learned" else math.inf))

    @property
    def plugins(self) -> dict[str, str]:
        """The keys that name a researcher's module."""
        keys = ("attention", "encoder_layer", "decoder_layer")
        return {f"model.{key}": getattr(self, key) for key in keys if is_plugin(getattr(self, key))}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig:
    task: Annotated[str, Choice(tuple(ARCHITECTURES))] = "seq2seq"
    options: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    root: Runtime[str] = "."
    cache: Runtime[str] = "~/.cache/transformer"
    download: Runtime[Literal["", "multi30k", "multi30k-tokenised"]] = ""
    seed: Seed = 0
    # A resume compares the content that these name, and not the names.
    train: Resumable[str]
    valid: Resumable[str]
    test: Resumable[str]
    synthetic: Resumable[str] = ""
    source_language: Inherited[str]
    target_language: Inherited[Annotated[str, Must("a language code or a column's name", bool)]]
    text: Inherited[str] = ""
    documents: Inherited[Literal["file", "paragraph", "line"]] = "file"
    directions: Inherited[Directions] = ""
    temperature: Annotated[float, Must("1 or more", lambda x: x >= 1)] = 1.0
    source_prefix: Inherited[str] = ""
    source_template: Inherited[str] = ""
    target_template: Inherited[str] = ""
    chat: Inherited[bool] = False
    prompted: Inherited[bool] = False
    vocab_size: Inherited[Positive]
    vocabulary_type: Inherited[Literal["bpe", "char", "byte"]] = "bpe"
    add_pieces: Count = 0
    new_tokens: Count = 0  # `train` fills it in.
    vocabulary: Resumable[str] = ""
    vocabulary_sample: Positive = 1_000_000
    max_length: Inherited[RowLength]
    row_length: RowLength
    row_ratio: Annotated[float, Must("from 0.1 to 10", lambda x: 0.1 <= x <= 10)] = 1.0
    target_max_length: Inherited[Annotated[int, Must("0, or from 2 to 16384", lambda n: n == 0 or 2 <= n <= 16384)]] = 0
    truncate: Inherited[bool] = False
    max_length_ratio: Annotated[float, Must("1 or more, or 0 for no limit", lambda x: x == 0 or x >= 1)] = 0.0
    drop_duplicates: bool = False
    drop_overlap: bool
    bpe_dropout: Fraction = 0.0
    case_noise: Share = 0.0
    copy_noise: Share = 0.0
    transform: Code = ""
    noise_variants: Annotated[int, Must("from 1 to 100", lambda n: 1 <= n <= 100)] = 4

    @property
    def every_direction(self) -> list[tuple[str, str]]:
        """The source and the target of each."""
        named = [(source, target) for source, _, target in (one.partition("-") for one in listed(self.directions))]
        return named or [(self.source_language, self.target_language)]

    @property
    def direction(self) -> str:
        """Such as en-de, en-de,en-fr, or en for one-sided text."""
        return ",".join(sorted("-".join(filter(None, sides)) for sides in self.every_direction))

    def towards(self, source: str, target: str) -> "DataConfig":
        return dataclasses.replace(self, source_language=source, target_language=target)

    @property
    def max_lengths(self) -> tuple[int, int]:
        """Of a source and of a target."""
        return self.max_length, self.target_max_length or self.max_length

    @property
    def has_own_task(self) -> bool:
        return is_plugin(self.task)

    @property
    def is_running_text(self) -> bool:
        return self.task in RUNNING_TEXT

    @property
    def task_options(self) -> dict[str, Any]:
        return TASK_OPTIONS.get(self.task, {}) | self.options

    @property
    def needs_sentinels(self) -> bool:
        return self.task in ("span_corruption", "masked_lm")

    @property
    def variants(self) -> int:
        """How many versions of the training text are prepared."""
        is_noised = self.bpe_dropout or self.case_noise or self.copy_noise or self.transform or self.has_own_task
        return self.noise_variants if is_noised else 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig:
    steps: Resumable[Count]
    flops: Resumable[NonNegative] = 0.0
    batch_tokens: Positive
    microbatches: Runtime[Positive] = 1
    remat: Runtime[Literal[False, "dots", True]] = False
    fused_attention: Runtime[bool] = False
    fused_loss: Runtime[bool] = True
    label_smoothing: Fraction
    r_drop: NonNegative = 0.0
    teacher: Resumable[str] = ""
    teacher_copies: tuple[str, ...] = fields.not_a_key(())  # Where the run keeps each teacher, once it does.
    teacher_weight: Annotated[float, Must("above 0 and at most 1", lambda x: 0 < x <= 1)] = 1.0
    objective: Annotated[str, Choice(("", *OBJECTIVES))] = ""
    reward: Annotated[str, Metrics(("",))] = ""
    options: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    trainable: str = ""
    callbacks: Runtime[Callbacks] = ""
    metrics: Resumable[str] = ""
    best_by: Annotated[str, Metrics(("loss",))] = "loss"
    log_every: Runtime[Positive]
    eval_every: Resumable[Positive]
    evals_per_bleu: Resumable[Positive] = 1
    checkpoint_every: Resumable[Positive]
    profile_steps: Runtime[Count] = 0
    diagnostics: Runtime[bool] = False
    patience: Resumable[Count] = 0
    init_from: str = ""
    # These two hold while the frozen weights are a published model's, so only an import hands them on.
    frozen_dtype: Inherited[Literal["float32", "bfloat16", "float16"]] = "float32"
    base_model: Inherited[str] = ""
    score_test: Runtime[bool] = True
    accept_changed_code: Runtime[bool] = False

    def trained_among(self, names: list[str], default: list[str]) -> list[str]:
        return [name for name in names if re.search(self.trainable, name)] if self.trainable else default

    @property
    def learns_from(self) -> list[str]:
        """Its parent and its teachers, each as WORKDIR or WORKDIR@CHECKPOINT."""
        return fields.parent_and_teachers(self.init_from, self.teacher)

    @property
    def sampling(self) -> Sampling:
        known = fields.field_types(Sampling)
        return fields.build(
            Sampling, {key: self.options[key] for key in known if key in self.options}, "train.options."
        )

    @property
    def passes(self) -> int:
        """How often a step runs its batch through the model."""
        return 2 if self.r_drop else 1

    @property
    def all_metrics(self) -> list[str]:
        """What its translations are scored by."""
        chosen = [name for name in (self.best_by, self.reward) if name not in ("loss", "")]
        return list(dict.fromkeys([*USUAL, *metric_names(self.metrics, "train.metrics"), *chosen]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    name: Annotated[str, Choice(("adam", "muon", "adafactor"))]
    learning_rate: PositiveReal
    schedule: Annotated[str, Choice(("inverse_sqrt", "linear", "cosine", "constant"))]
    warmup_steps: Count
    decay_steps: Positive
    beta1: Fraction
    beta2: Fraction
    epsilon: PositiveReal
    weight_decay: NonNegative = 0.0
    clip_norm: NonNegative = 0.0
    ema_decay: Fraction = 0.0
    options: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)

    @property
    def decays_to_zero(self) -> bool:
        return self.schedule in ("linear", "cosine")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeConfig:
    strategy: Literal["beam", "sample", "mbr"]
    beam_size: Annotated[int, Must("from 1 to 256", lambda n: 1 <= n <= 256)]
    alpha: Annotated[float, Must("from 0 to 10", lambda x: 0 <= x <= 10)]
    length_penalty: Literal["gnmt", "power"]
    max_extra_length: Length
    stopping: Literal["exact", "first", "heuristic"] = "exact"
    min_tokens: Length = 0
    max_tokens: Length = 0
    no_repeat_ngram: Annotated[int, Must("from 0 to 32", lambda n: 0 <= n <= 32)] = 0
    repetition_penalty: PositiveReal = 1.0
    processors: Processors = ""
    stop: Annotated[
        tuple[str, ...], Must("texts of 1 to 100 characters", lambda stops: all(0 < len(one) <= 100 for one in stops))
    ] = ()
    renormalize: bool = False
    force_first: bool = True
    force_last: bool = False
    temperature: PositiveReal = 1.0
    top_k: Count = 0
    top_p: Annotated[float, Must("above 0 and at most 1", lambda x: 0 < x <= 1)] = 1.0
    samples: Annotated[int, Must("from 1 to 1024", lambda n: 1 <= n <= 1024)] = 16
    utility: Annotated[str, Metrics(())] = "chrf"
    seed: Seed = 0
    keep_whitespace: bool
    split_sentences: bool
    batch_size: Runtime[Positive] = 64
    draft: Runtime[str] = ""
    draft_tokens: Runtime[Annotated[int, Must("from 1 to 64", lambda n: 1 <= n <= 64)]] = 7
    dtype: Dtype = "auto"
    checkpoint: Checkpoint
    average_last: Positive

    def __post_init__(self) -> None:
        if self.draft and self.strategy == "beam" and self.beam_size > 1:
            raise UserError(
                f"A draft speeds up greedy decoding and sampling, but decode.beam_size is {self.beam_size}. "
                "Add --beam_size=1, or in a config decode.beam_size=1."
            )

    @property
    def draft_run(self) -> str:
        return "" if self.draft == "ngram" else self.draft

    @property
    def plugins(self) -> dict[str, list[str]]:
        """The researcher's code that each key names, as far as the strategy runs it."""
        is_own_utility = self.strategy == "mbr" and is_plugin(self.utility)
        return {"processors": listed(self.processors), "utility": [self.utility] * is_own_utility}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeshConfig:
    data: Axis = -1
    fsdp: Axis = 1
    expert: Axis = 1
    sequence: Axis = 1
    tensor: Axis = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepConfig:
    """With `trials`, the `sweep` group. It is about many runs, so it is no part of a run's `Config`."""

    seeds: tuple[Seed, ...] = ()
    test: bool = False
    metric: Annotated[str, Metrics((*OF_THE_LOSS, REWARD))] = "bleu"
    halving: tuple[Positive, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    seed: Seed = 0
    model: Inherited[ModelConfig]
    data: DataConfig
    train: TrainConfig
    optimizer: OptimizerConfig
    decode: Resumable[Inherited[DecodeConfig]]
    mesh: Runtime[MeshConfig]

    @property
    def plugins(self) -> list[str]:
        """Every module:name that training imports."""
        return [
            *self.training_plugins,
            *filter(is_plugin, [*listed(self.train.callbacks), *self.train.all_metrics]),
            *(name for names in self.decode.plugins.values() for name in names),
        ]

    @property
    def metrics(self) -> list[str]:
        """Every one that training runs."""
        return [*self.train.all_metrics, *[self.decode.utility] * (self.decode.strategy == "mbr")]

    @property
    def training_plugins(self) -> list[str]:
        """Those that the weights depend on."""
        named = [self.data.task, self.data.transform, self.train.objective, self.train.reward, self.train.best_by]
        return [
            *self.model.plugins.values(),
            *filter(is_plugin, [*named, self.optimizer.name, self.optimizer.schedule]),
        ]

    @property
    def has_only_weights(self) -> bool:
        """What `import` and `save` write has no corpus, and no training to resume."""
        return not self.data.train

    @property
    def translates(self) -> bool:
        return bool(self.data.source_language)

    @property
    def has_prompts(self) -> bool:
        """Whether the decoder reads each source before its target."""
        return not self.model.has_encoder and self.data.task != "causal_lm"

    @property
    def row_lengths(self) -> tuple[int, int]:
        """Of the encoder's rows, which is 0 without an encoder, and of the decoder's."""
        data = self.data
        if not self.model.has_encoder:
            return 0, data.row_length
        if data.row_ratio != 1:
            shorter = max(round(data.row_length * min(data.row_ratio, 1 / data.row_ratio)), data.max_length)
            return (data.row_length, shorter) if data.row_ratio < 1 else (shorter, data.row_length)
        return data.row_length, self._longest_target * data.row_length // data.max_length

    @property
    def _longest_target(self) -> int:
        """Span corruption's has the noise and its sentinels, and an eighth more for the end tokens."""
        if self.data.task != "span_corruption":
            return self.data.max_lengths[1]
        density, span = (self.data.task_options[name] for name in ("noise_density", "mean_span_length"))
        share = (density + density / span) / (1 - density + density / span)
        return max(math.ceil(round(9 / 8 * share * self.data.max_length, 6)), 4)

    @property
    def longest_example(self) -> int:
        """The most tokens in a source and its target together."""
        both, positions = sum(self.data.max_lengths), self.model.most_positions(self.data.max_length)
        return int(min(both, self.data.row_length, positions)) if self.has_prompts else both

    @property
    def rows(self) -> int:
        """Rows in the global batch, before any are added to fill the devices."""
        return self.train.batch_tokens // self.data.row_length

    @property
    def padded_tokens(self) -> int:
        """What the decoder reads in a step, with padding. A batch that is run twice counts twice."""
        return self.rows * self.row_lengths[1] * self.passes

    @property
    def passes(self) -> int:
        """How many rows the model reads for each row of a batch."""
        return 2 if self.data.task == "preference" else self.train.passes

    def flat(self) -> dict[str, Any]:
        """Every value under its dotted key."""
        groups = fields.values_of(self)
        flat = {"seed": groups.pop("seed")}
        return flat | {f"{name}.{key}": value for name, group in groups.items() for key, value in group.items()}
