import importlib.util
import json

import pytest

from tests.support.commands import call, refusal, spawn
from tests.support.configs import tiny, tiny_flags
from transformer.sharding.mesh import make_mesh
from transformer.training.step import TrainStep

needs_libtpu = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs the tpu extra")


def plan(*arguments):
    return json.loads(call("plan", *arguments, "--json").out)


def test_base_is_planned_without_data_on_a_mesh_that_is_not_here():
    whole, split = plan("--config=base"), plan("--config=base", "--config.mesh.fsdp=256")
    assert (whole["parameters"], whole["state_bytes_per_device"]) == (63_045_632, 3 * 4 * 63_045_632 + 8)
    assert whole["flops_per_step"] == pytest.approx(6 * 63_045_632 * 25_000, rel=0.1)
    assert split["state_bytes_per_device"] < whole["state_bytes_per_device"] / 150
    assert (split["rows"], split["empty_rows"]) == (97, 159)
    assert "62% of the rows are empty" in split["advice"][0]


def test_not_fitting_is_an_answer():
    result = call("plan", *tiny_flags(train__batch_tokens=10**10))
    assert result.status == 0
    assert "fits            no" in result.out
    assert "train.microbatches" in result.out


@pytest.mark.slow
def test_the_counts_agree_with_the_compilers():
    # One chunk of the loss, since the compiler counts a loop's body once.
    shape = {"model__d_model": 512, "model__d_ff": 2048, "train__batch_tokens": 256}
    estimated, compiled = plan(*tiny_flags(**shape)), plan(*tiny_flags(**shape), "--topology=local")
    assert estimated["step_bytes_per_device"] == pytest.approx(compiled["step_bytes_per_device"], rel=0.25)
    config = tiny(**shape)
    counted = TrainStep(config, 600, make_mesh(config.mesh, config.model)).lower().cost_analysis()["flops"]
    assert estimated["flops_per_step"] == pytest.approx(counted, rel=0.03)


@pytest.mark.slow
def test_long_rows_are_estimated_as_they_compile_and_remat_saves_memory():
    long_rows = {"data__max_length": 2048, "train__batch_tokens": 2048, "model__num_encoder_layers": 8}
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
