"""COMET's estimators (Rei et al. 2020): a feed-forward network over the vectors of whole sentences."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import yaml
from jax.tree_util import Partial
from jaxtyping import Array, Float

from transformer.data.batch import Sequences
from transformer.errors import UserError, one_line
from transformer.evaluation.references import References
from transformer.evaluation.scorers import OfSentences
from transformer.kernels.matmul import product
from transformer.learned.encoder import Encoder, Remembered
from transformer.model.blocks import Activations
from transformer.pretrained.hub import Repository
from transformer.pretrained.tensors import Tensors, load_pytorch, of_pytorch

Sentences = Float[Array, "sentences d_model"]

_POOLS: dict[str, Callable[[Any], Any]] = {
    "avg": lambda x: x.mean(0),
    "max": lambda x: x.max(0),
    "cls": lambda x: x[0].copy(),
}
_ACTIVATIONS = {"tanh": jnp.tanh, "sigmoid": jax.nn.sigmoid, "softplus": jax.nn.softplus, "none": lambda x: x}
# What a checkpoint means if it does not say.
_USUAL: dict[str, Any] = {
    "encoder_model": "XLM-RoBERTa",
    "pool": "avg",
    "layer": "mix",
    "layer_norm": True,
    "activations": "Tanh",
}
_AT_ONCE = 256


@functools.lru_cache(3)  # A metric, a utility and a reward.
def scorer(checkpoint: str) -> OfSentences:
    """A .ckpt file, a folder with checkpoints/model.ckpt, or such a folder's name on the Hub."""
    file, described = _files(checkpoint)
    saved = load_pytorch(file)
    if not isinstance(saved, dict) or not saved.keys() >= {"state_dict", "hyper_parameters"}:
        raise UserError(f"{file} is no checkpoint of COMET's: it lacks a state_dict or its hyper_parameters.")
    settings = dict(saved["hyper_parameters"])
    # Some published models were trained with a softmax where they say sparsemax, and hparams.yaml marks them.
    if described.get("layer_transformation") == "sparsemax_patch":
        settings["layer_transformation"] = "softmax"
    return estimator(checkpoint, settings, of_pytorch(saved["state_dict"]))


def estimator(name: str, settings: dict[str, Any], readers: Any) -> OfSentences:
    settings, tensors = _USUAL | settings, Tensors(readers, prefix="")
    between, last = (str(settings.get(key)).lower() for key in ("activations", "final_activation"))
    known = {
        "encoder_model": settings["encoder_model"] in ("XLM-RoBERTa", "BERT"),
        "pool": settings["pool"] in _POOLS,
        "activations": between in _ACTIVATIONS,
        "final_activation": last in _ACTIVATIONS,
    }
    if "sent_layer" in settings or "estimator.ff.0.weight" not in tensors:
        raise UserError(
            f"{name} is not one of COMET's estimators, such as wmt22-comet-da or wmt20-comet-qe-da. CometKiwi, "
            "xCOMET and the ranking models cannot be read."
        )
    for key in (key for key in known if not known[key]):
        raise UserError(f"{name} has {key}={settings[key]}, which cannot be read.")

    of_encoder = {key: one for key, one in readers.items() if key.startswith("encoder.model.")}
    encoder = Encoder(Repository(settings["pretrained_model"]), tensors=Tensors(of_encoder, "encoder.model."))
    mix, pool = _mix_of(settings, tensors, encoder.layers), _POOLS[settings["pool"]]
    sentences = Remembered("COMET", lambda texts: list(map(pool, encoder.vectors(texts, mix))))
    numbers = sorted(int(found[1]) for key in tensors if (found := re.fullmatch(r"estimator\.ff\.(\d+)\.weight", key)))
    layers = [
        [jnp.asarray(tensors[f"estimator.ff.{n}.{part}"], jnp.float32) for part in ("weight", "bias")] for n in numbers
    ]
    needs_references = layers[0][0].shape[1] == 6 * encoder.d_model

    def values(hypotheses: Sequence[str], references: References) -> np.ndarray:
        if references.sources is None:
            raise UserError("COMET needs the sources. Name their file with --source.")
        rights = references.of_each() if needs_references else [[""]] * len(hypotheses)
        rows = [
            (given, source, one)[: 2 + needs_references]
            for given, source, right in zip(hypotheses, references.sources, rights, strict=True)
            for one in right
        ]
        scores = []
        for chunk in sentences.of_rows(rows):
            for first in range(0, len(chunk), _AT_ONCE):
                own = np.array(chunk[first : first + _AT_ONCE])
                padded = np.pad(own, [(0, _AT_ONCE - len(own)), (0, 0), (0, 0)]).swapaxes(0, 1)
                scores.append(np.asarray(_estimate(layers, between, last, *padded), float)[: len(own)])
        counts = np.array([len(right) for right in rights])
        return 100 * np.add.reduceat(np.concatenate(scores), np.cumsum(counts) - counts) / counts

    return OfSentences(
        values, signature=lambda _: f"model:{name}", needs_references=needs_references, forget=sentences.forget
    )


def sparsemax(scores: np.ndarray) -> np.ndarray:
    """The nearest probability distribution (Martins and Astudillo 2016)."""
    falling = np.sort(scores)[::-1]
    return np.maximum(scores - ((np.cumsum(falling) - 1) / np.arange(1, len(scores) + 1)).max(), 0)


def _files(checkpoint: str) -> tuple[Path, dict[str, Any]]:
    """With what the hparams.yaml above it says, if there is one."""
    if not (file := Path(checkpoint).expanduser()).is_file():
        repository = Repository(checkpoint, is_of_transformers=False)
        file = repository.file("checkpoints/model.ckpt")
        if repository.has("hparams.yaml"):
            repository.file("hparams.yaml")
    described = file.absolute().parent.parent / "hparams.yaml"
    try:  # This loader makes nothing but text, lists and dictionaries.
        return file, dict(yaml.load(described.read_bytes(), yaml.BaseLoader) or {}) if described.is_file() else {}
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise UserError(f"{described} is damaged: {one_line(error)}") from None


def _mix_of(settings: dict[str, Any], tensors: Tensors, layers: int) -> Partial:
    if settings["layer"] != "mix":
        return Partial(_mixed, np.eye(layers + 1, dtype=np.float32)[int(settings["layer"])])
    scores = np.concatenate(
        [tensors[f"layerwise_attention.scalar_parameters.{n}"] for n in range(layers + 1)], dtype=np.float32
    )
    shares = sparsemax(scores) if settings.get("layer_transformation") == "sparsemax" else jax.nn.softmax(scores)
    weights = np.asarray(shares * tensors["layerwise_attention.gamma"], np.float32)
    return Partial(_normalised_and_mixed if settings["layer_norm"] else _mixed, weights)


def _mixed(weights: Float[Array, " layers"], outputs: list[Activations], source: Sequences) -> Activations:
    return sum((weight * output for weight, output in zip(weights, outputs, strict=True)), jnp.zeros(()))


def _normalised_and_mixed(
    weights: Float[Array, " layers"], outputs: list[Activations], source: Sequences
) -> Activations:
    """Each layer's values are standardised over the whole sentence."""
    is_same = source.segments[:, :, None] == source.segments[:, None, :]
    shares = is_same / is_same.sum(-1, keepdims=True)

    def normalised(x: Activations) -> Activations:
        centred = x - shares @ x.mean(-1, keepdims=True)
        return centred * jax.lax.rsqrt(shares @ jnp.square(centred).mean(-1, keepdims=True) + 1e-12)

    return _mixed(weights, list(map(normalised, outputs)), source)


@functools.partial(jax.jit, static_argnames=("between", "last"))
def _estimate(
    layers: Any, between: str, last: str, hypothesis: Sentences, source: Sentences, reference: Sentences | None = None
) -> Float[Array, " sentences"]:
    others = [source] if reference is None else [reference, source]
    x = jnp.hstack([hypothesis, others[0], *(f for one in others for f in (hypothesis * one, abs(hypothesis - one)))])
    for number, (kernel, bias) in enumerate(layers, 1):
        x = _ACTIVATIONS[last if number == len(layers) else between](product("si,oi->so", x, kernel) + bias)
    return x[:, 0]
