import importlib.util
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.commands import call, refusal, spawn
from tests.support.configs import tiny, tiny_flags
from transformer.experiments.chips import find_target
from transformer.experiments.collectives import read_traffic
from transformer.sharding.mesh import make_mesh
from transformer.training.step import TrainStep

needs_libtpu = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs the tpu extra")


def plan(*arguments):
    return json.loads(call("plan", *arguments, "--json").out)


def test_base_is_planned_without_data_on_a_mesh_that_is_not_here():
    whole, split = plan("--config=base"), plan("--config=base", "--config.mesh.fsdp=256")
    assert (whole["parameters"], whole["state_bytes_per_device"]) == (63_045_632, 3 * 4 * 63_045_632 + 24)
    assert whole["flops_per_step"] == pytest.approx(6 * 63_045_632 * 25_000, rel=0.1)
    assert split["state_bytes_per_device"] < whole["state_bytes_per_device"] / 150
    assert (split["rows"], split["empty_rows"]) == (97, 159)
    assert "62% of the rows are empty" in split["advice"][0]
    assert (split["fits"], split["memory_per_device"]) == (None, None)  # This machine's memory is beside the point.


def test_not_fitting_is_an_answer():
    result = call("plan", *tiny_flags(train__batch_tokens=10**10))
    assert result.status == 0
    assert ["fits", "no"] in map(str.split, result.out.splitlines())
    assert "The same run fits with --config.train.microbatches=" in result.out


@pytest.mark.slow
def test_the_proposal_for_a_named_chip_is_compiled_and_fits():
    wide = {"model__d_model": 8192, "model__num_heads": 8, "train__batch_tokens": 4096}
    flags = tiny_flags(**wide, model__num_encoder_layers=0, model__num_decoder_layers=4, model__scan=True)
    result = plan(*flags, "--topology=a100:4", "--config.model.d_ff=65536")
    proposal = result["proposal"]
    assert (result["fits"], result["compiler"], proposal["compiled"], proposal["fits"]) == (
        False,
        "simulated",
        True,
        True,
    )
    assert proposal["compute_seconds"] == pytest.approx(result["flops_per_step"] / (4 * 312e12), rel=0.34)
    assert proposal["communication_seconds"] == sum(proposal["collective_bytes"].values()) / 300e9 > 0
    assert plan(*flags, "--config.model.d_ff=65536", *proposal["flags"])["mesh"] == proposal["mesh"]


def test_bytes_are_counted_on_a_ring_in_every_turn_of_a_loop():
    mesh = jax.sharding.Mesh(np.array(find_target("h100:4").devices).reshape(2, 2), ("a", "b"))

    def on_a_device(x):
        summed = jax.lax.fori_loop(0, 5, lambda _, x: jax.lax.psum(jnp.sin(x), ("a", "b")), x)
        return jax.lax.all_gather(summed, "a", tiled=True)

    every = jax.P(("a", "b"))
    function = jax.jit(jax.shard_map(on_a_device, mesh=mesh, in_specs=every, out_specs=every, check_vma=False))
    program = function.lower(jax.ShapeDtypeStruct((400,), np.float32)).compile().as_text()
    assert read_traffic(program, 4).sent_bytes == {"all-reduce": 5 * 2 * 300, "all-gather": 400}


@pytest.mark.slow
def test_7b_parameters_with_8192_tokens_fit_256_devices():
    shape = {"num_decoder_layers": 32, "d_model": 4096, "d_ff": 11008, "num_heads": 32, "tie": "none"}
    sizes = ["--config.data.vocab_size=32000", "--config.data.max_length=8192", "--config.train.batch_tokens=4194304"]
    flags = [*(f"--config.model.{key}={value}" for key, value in shape.items()), *sizes, "--config.optimizer.name=adam"]
    result = json.loads(spawn("plan", "--config=pretrain", *flags, "--topology=v5e:256", "--json").out)
    assert (round(result["parameters"] / 1e9), result["proposal"]["compiled"]) == (7, True)
    assert result["proposal"]["bytes_per_device"] < 16e9


def test_what_train_refuses_plan_refuses(trained):
    flags = ["--config=finetune", f"--config.train.init_from={trained}", "--config.model.d_ff=8"]
    assert "model.d_ff is 64 there and 8 here" in refusal("plan", *flags)


@pytest.mark.slow
def test_the_counts_agree_with_the_compilers():
    # One chunk of the loss, since the compiler counts a loop's body once.
    shape = {"model__d_model": 512, "model__d_ff": 2048, "train__batch_tokens": 256}
    estimated, compiled = plan(*tiny_flags(**shape)), plan(*tiny_flags(**shape), "--topology=local")
    assert estimated["step_bytes_per_device"] == pytest.approx(compiled["step_bytes_per_device"], rel=0.25)
    config = tiny(**shape)
    counted = TrainStep(config, 600, make_mesh(config)).lower().cost_analysis()["flops"]
    assert estimated["flops_per_step"] == pytest.approx(counted, rel=0.03)


@pytest.mark.slow
def test_long_rows_are_estimated_as_they_compile_and_remat_saves_memory():
    long_rows = {"data__max_length": 2048, "train__batch_tokens": 2048, "model__num_encoder_layers": 8}
    long_rows |= {"model__d_ff": 256}  # So that the layers hold more than one block of attention does.
    needs = []
    for change in ({}, {"train__remat": True}, {"model__attention_dropout": 0.1}, {"model__positions": "relative"}):
        flags = tiny_flags(**long_rows, **change)
        needs.append(plan(*flags, "--topology=local")["step_bytes_per_device"])
        assert plan(*flags)["step_bytes_per_device"] == pytest.approx(needs[-1], rel=0.25), change
    assert needs[1] < 0.7 * needs[0]


def test_an_unknown_topology_is_refused():
    assert "v5e:4x4" in refusal("plan", "--config=base", "--topology=h100")


@pytest.mark.slow
@needs_libtpu
@pytest.mark.parametrize(("tokens", "fits"), [(25_000, True), (40_000_000, False)])
def test_the_tpu_compiler_judges_a_sharded_step(tokens, fits):
    layers = [f"--config.model.num_{stack}_layers=1" for stack in ("encoder", "decoder")]
    mesh = ["--config.mesh.fsdp=4", "--config.mesh.tensor=2", f"--config.train.batch_tokens={tokens}"]
    result = json.loads(spawn("plan", "--config=base", *layers, *mesh, "--topology=v5e:4x4", "--json").out)
    assert result["attention_kernel"] == "splash"
    assert (result["fits"], result["bytes_per_device"] < result["memory_per_device"]) == (fits, fits)
    assert result["mesh"] == {"data": 2, "fsdp": 4, "tensor": 2}
    assert result["collectives"]["all-gather"] if fits else result["advice"]
