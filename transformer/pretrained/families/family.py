"""How a family of published models maps to ours. It is stated once, and read in both directions."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from transformer.config.schema import ModelConfig
from transformer.errors import UserError
from transformer.pretrained.tensors import Tensors

Values = dict[str, Any]

# Where two of their names mean the same, the first is the one to write.
ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu_exact",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_fast": "gelu",
    "swish": "silu",
    "silu": "silu",
}
ENCODER_DECODER_TABLES = {
    "shared": "shared.weight",
    "source": "encoder.embed_tokens.weight",
    "target": "decoder.embed_tokens.weight",
}


class Key(NamedTuple):
    """A key of our `model` group and one of their config. `values` turns theirs into ours, if they differ."""

    ours: str
    theirs: str
    values: Mapping[Any, Any] | None = None


class Link(NamedTuple):
    """One of their tensors holds these of our parameters, side by side."""

    theirs: str
    ours: tuple[str, ...]
    is_transposed: bool = False
    offset: float = 0.0  # Ours is theirs plus this.

    def split(self, tensor: np.ndarray) -> dict[str, np.ndarray]:
        tensor = tensor.astype(np.float32) + self.offset if self.offset else tensor
        parts = np.split(tensor.T if self.is_transposed else tensor, len(self.ours), axis=-1)
        return dict(zip(self.ours, parts, strict=True))

    def join(self, parameters: Mapping[str, Any]) -> np.ndarray:
        parts = [np.asarray(parameters[name]) for name in self.ours]
        tensor = np.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0]
        tensor = tensor - self.offset if self.offset else tensor
        return tensor.T if self.is_transposed else tensor


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    model_type: str
    architecture: str
    keys: Sequence[Key]
    fixed: Values  # Our keys that all its models share.
    required: Values = dataclasses.field(default_factory=dict)  # Their keys that we follow at one value only.
    derived: Callable[[Values], Values] = lambda theirs: {}  # Our keys that take more than a new name.
    links: Callable[[ModelConfig], Iterator[Link]]
    prefix: str  # Of the body's tensors, in a file that has a head too.
    tables: Mapping[str, str]  # Their embeddings, by use: shared, source, target.
    ignored: str  # A pattern of the tensors that Transformers does not use either.
    head: str = "lm_head.weight"  # It lies outside the body, so it has no prefix.
    bias: str = "final_logits_bias"  # So does this.
    # Brings a file's tensors into the form that `links` reads, and gives our keys that only they settle.
    tidy: Callable[[Tensors], Values] = lambda tensors: {}

    def require_understood(self, stated: Values) -> None:
        """Refuses a setting of their config.json that is not followed. Older families have a closed list of them."""

    def our_values(self, theirs: Values) -> Values:
        for name, value in self.required.items():
            if theirs.get(name, value) != value:
                raise UserError(f"This {self.name} model has {name}={theirs[name]}, and only {value} can be imported.")
        ours: Values = {}
        for key in self.keys:
            value = theirs[key.theirs]
            if key.values is not None and value not in key.values:
                known = ", ".join(map(str, key.values))
                raise UserError(f"This {self.name} model has {key.theirs}={value}. These can be imported: {known}.")
            value = value if key.values is None else key.values[value]
            if ours.setdefault(key.ours, value) != value:
                both = " and ".join(f"{one.theirs}={theirs[one.theirs]}" for one in self.keys if one.ours == key.ours)
                raise UserError(f"This {self.name} model has {both}, but model.{key.ours} is one value for both.")
        return self.fixed | ours | self.derived(theirs)

    def their_values(self, ours: ModelConfig) -> Values:
        """The nearest that they have. `our_values` of it shows what is lost."""
        theirs = {key.theirs: getattr(ours, key.ours) for key in self.keys if key.values is None}
        votes: dict[str, collections.Counter[Any]] = collections.defaultdict(collections.Counter)
        for key in self.keys:  # One of theirs may stand for several of ours.
            for their_value, our_value in (key.values or {}).items():
                votes[key.theirs][their_value] += our_value == getattr(ours, key.ours)
        theirs |= {name: counts.most_common(1)[0][0] for name, counts in votes.items()}
        return {"model_type": self.model_type, "architectures": [self.architecture]} | self.required | theirs


def linear(theirs: str, *ours: str, bias: bool = True, is_transposed: bool = True) -> Iterator[Link]:
    """PyTorch's Linear has its outputs first."""
    yield Link(f"{theirs}.weight", tuple(f"{name}.kernel" for name in ours), is_transposed)
    if bias:
        yield Link(f"{theirs}.bias", tuple(f"{name}.bias" for name in ours))


def norm(theirs: str, ours: str, bias: bool = True) -> Iterator[Link]:
    yield Link(f"{theirs}.weight", (f"{ours}.scale",))
    if bias:
        yield Link(f"{theirs}.bias", (f"{ours}.bias",))


def stacks(config: ModelConfig) -> dict[str, int]:
    return {"encoder": config.num_encoder_layers, "decoder": config.num_decoder_layers}
