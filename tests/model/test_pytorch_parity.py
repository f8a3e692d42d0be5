import jax
import numpy as np
import pytest

from tests.support.models import one_a_row, random_model, random_pairs
from transformer.sharding.mesh import data_parallel_mesh
from transformer.training.objective import summed_loss

pytestmark = pytest.mark.slow
D_MODEL = 16


def pytorch_logits(torch, weights, batch, norm, activation):
    """PyTorch's own layers, called with our weights."""
    nn, table = torch.nn, weights["embedding.table"]
    activation = nn.functional.relu if activation == "relu" else nn.GELU("tanh")
    shape = {"dropout": 0.0, "activation": activation, "layer_norm_eps": 1e-6, "batch_first": True}

    def embed(tokens):
        angles = torch.arange(tokens.shape[1])[:, None] / 10000 ** (torch.arange(0, D_MODEL, 2) / D_MODEL)
        return table[torch.tensor(tokens)] * D_MODEL**0.5 + torch.stack([angles.sin(), angles.cos()], -1).flatten(1)

    def stack(name, kind, attentions, x, *arguments, **masks):
        for index in range(2):
            ours = {key.removeprefix(f"{name}.layers.{index}."): value for key, value in weights.items()}
            theirs = {}
            for new, old in attentions.items():
                theirs[f"{new}.in_proj_weight"] = torch.cat(
                    [ours[f"{old}.{p}.kernel"].T for p in ("query", "key", "value")]
                )
                theirs[f"{new}.out_proj.weight"] = ours[f"{old}.output.kernel"].T
                *biases, theirs[f"{new}.out_proj.bias"] = (
                    ours.get(f"{old}.{p}.bias", torch.zeros(D_MODEL)) for p in ("query", "key", "value", "output")
                )
                theirs[f"{new}.in_proj_bias"] = torch.cat(biases)
            for number, old in enumerate(["inner", "outer"], 1):
                theirs[f"linear{number}.weight"] = ours[f"feed_forward.{old}.kernel"].T
                theirs[f"linear{number}.bias"] = ours[f"feed_forward.{old}.bias"]
            for number, old in enumerate([*attentions.values(), "feed_forward"], 1):
                theirs[f"norm{number}.weight"] = ours[f"{old}_residual.norm.scale"]
                theirs[f"norm{number}.bias"] = ours[f"{old}_residual.norm.bias"]
            layer = kind(D_MODEL, 2, 32, norm_first=norm == "pre", **shape)
            x = torch.func.functional_call(layer, theirs, (x, *arguments), masks, strict=True)
        if norm == "post":
            return x
        return nn.functional.layer_norm(x, [D_MODEL], weights[f"{name}.norm.scale"], weights[f"{name}.norm.bias"], 1e-6)

    padding, future = torch.tensor(batch.source.segments == 0), torch.ones(8, 8, dtype=bool).triu(1)
    own = {"self_attn": "self_attention"}
    memory = stack("encoder", nn.TransformerEncoderLayer, own, embed(batch.source.tokens), src_key_padding_mask=padding)
    both, masks = own | {"multihead_attn": "cross_attention"}, {"tgt_mask": future, "memory_key_padding_mask": padding}
    return stack("decoder", nn.TransformerDecoderLayer, both, embed(batch.target.tokens), memory, **masks) @ table.T


@pytest.mark.parametrize(
    ("norm", "activation", "bias"),
    [("post", "relu", False), ("post", "relu", True), ("pre", "relu", False), ("pre", "gelu", False)],
)
def test_logits_loss_and_gradients_match_pytorch(norm, activation, bias):
    torch = pytest.importorskip("torch")
    blueprint, parameters = random_model(
        num_encoder_layers=2, num_decoder_layers=2, norm=norm, activation=activation, attention_bias=bias
    )
    batch = one_a_row(random_pairs(blueprint, [(3, 5), (8, 2), (5, 8)]), 8)
    is_real = batch.target.segments > 0

    def ours(parameters, batch):
        model = blueprint.bind(parameters)
        logits = model.embedding.logits(model(batch.source, batch.target))
        return summed_loss(model, batch, 0.1, data_parallel_mesh(jax.devices())), logits

    (loss, logits), gradients = jax.jit(jax.value_and_grad(ours, has_aux=True))(parameters, batch)

    weights = {name: torch.tensor(np.asarray(array), requires_grad=True) for name, array in parameters.items()}
    expected = pytorch_logits(torch, weights, batch, norm, activation)[is_real]
    labels = torch.tensor(batch.labels[is_real]).long()
    expected_loss = torch.nn.functional.cross_entropy(expected, labels, label_smoothing=0.1, reduction="sum")
    expected_loss.backward()
    np.testing.assert_allclose(logits[is_real], expected.detach(), atol=1e-4, rtol=0)
    assert loss == pytest.approx(expected_loss.item(), abs=1e-4)
    for name, weight in weights.items():
        np.testing.assert_allclose(gradients[name], weight.grad, atol=1e-4, rtol=0, err_msg=name)
