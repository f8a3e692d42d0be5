"""Reads each decoder layer's hidden states, and prints what the model would write from them: the logit lens.

python examples/hidden_states.py WORKDIR SOURCE TARGET
"""

import sys

import jax
from flax import nnx

import transformer


def hidden_states(model: transformer.Transformer, *inputs: transformer.Sequences | None) -> list[jax.Array]:
    """The output of each decoder layer, as [batch, length, d_model]."""
    forward = nnx.capture(lambda model: model(*inputs), nnx.Intermediate, method_outputs=nnx.Intermediate)
    _, outputs = forward(model)
    return [outputs["decoder"]["layers"][index]["__call__"][0] for index in range(len(model.decoder.layers))]


def main(workdir: str, source_text: str, target_text: str) -> None:
    run = transformer.load(workdir)
    model, tokenizer = run.module, run.tokenizer
    (source,), (labels,) = tokenizer.framed([source_text], "source"), tokenizer.framed([target_text], "target")
    target = transformer.Sequences.of([[tokenizer.start, *labels[:-1]]])
    for number, states in enumerate(hidden_states(model, transformer.Sequences.of([source]), target), 1):
        normalised = states if model.decoder.norm is None else model.decoder.norm(states)
        print(f"layer {number}: {tokenizer.decode(model.head(normalised)[0].argmax(-1))}")


if __name__ == "__main__":
    main(*sys.argv[1:])
