"""Against what PyTorch's own layers gave for the same weights. make_pytorch_outputs.py writes that file."""

from pathlib import Path

import jax
import numpy as np
import pytest

from tests.support.models import one_a_row, random_model, random_pairs
from transformer import cross_entropy

OUTPUTS = Path(__file__).with_name("pytorch_outputs.npz")
CASES = {
    "paper": {"norm": "post", "activation": "relu"},
    "biased": {"norm": "post", "activation": "relu", "attention_bias": True},
    "pre-gelu": {"norm": "pre", "activation": "gelu"},
}


def model_and_batch(case):
    model_def, parameters = random_model(num_encoder_layers=2, num_decoder_layers=2, **CASES[case])
    return model_def, parameters, one_a_row(random_pairs(model_def, [(3, 5), (8, 2), (5, 8)]), 8)


@pytest.mark.parametrize(
    "case", [one if one == "paper" else pytest.param(one, marks=pytest.mark.slow) for one in CASES]
)
def test_logits_loss_and_gradients_match_pytorch(case):
    model_def, parameters, batch = model_and_batch(case)

    def ours(parameters, batch):
        model = model_def.merge(parameters)
        logits = model.head(model(batch.source, batch.target))
        return cross_entropy(model, batch, 0.1).total, logits

    (loss, logits), gradients = jax.jit(jax.value_and_grad(ours, has_aux=True))(parameters, batch)
    gradient = np.concatenate([np.ravel(gradients[name]) for name in sorted(gradients)])
    with np.load(OUTPUTS) as expected:
        for name, result in {"logits": logits[batch.target.segments > 0], "loss": loss, "gradient": gradient}.items():
            np.testing.assert_allclose(result, expected[f"{case}/{name}"], atol=1e-4, rtol=0, err_msg=name)


@pytest.mark.slow
def test_the_file_holds_what_pytorch_gives():
    pytest.importorskip("torch")
    from tests.model.make_pytorch_outputs import outputs

    with np.load(OUTPUTS) as saved:
        for name, result in outputs().items():
            np.testing.assert_allclose(result, saved[name], atol=2e-5, err_msg=name)
