import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

import transformer
from tests.support.commands import ended, job, losses, metrics, spawn
from tests.support.configs import tiny, tiny_config, tiny_flags
from tests.support.models import VARIANTS
from transformer.sharding.devices import compute_dtype
from transformer.sharding.mesh import make_mesh, mesh_shape

# Seven rows and five validation sentences, so that nothing divides evenly.
RUN = {"train__steps": 12, "train__checkpoint_every": 6, "model__attention_dropout": 0.1, "data__valid": "holdout:5"}
RUN |= {"model__token_dropout": 0.1, "model__attention_bias": True}


def command(workdir, **overrides):
    return ["train", *tiny_flags(**RUN | overrides), f"--workdir={workdir}"]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("alone")
    transformer.train(tiny_config(**RUN), workdir)
    return workdir


def assert_same_run(workdir, alone):
    assert len(metrics(workdir)) == 12
    assert losses(workdir) == pytest.approx(losses(alone), abs=1e-4)
    ours, theirs = (json.loads((folder / "results.json").read_text())["valid"] for folder in (workdir, alone))
    assert (ours["sentences"], ours["loss"]) == (5, pytest.approx(theirs["loss"], abs=1e-4))
    assert (workdir / "translations/valid.txt").read_text() == (alone / "translations/valid.txt").read_text()


@pytest.mark.parametrize(
    ("devices", "overrides"),
    [
        pytest.param(3, {}, marks=pytest.mark.slow),
        (8, {"mesh__fsdp": 2, "mesh__tensor": 2}),
        pytest.param(8, {"mesh__sequence": 4}, marks=pytest.mark.slow),
        pytest.param(4, {"mesh__fsdp": 4, "train__microbatches": 2, "train__remat": True}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_the_mesh_does_not_change_the_run_and_one_device_opens_it(alone, tmp_path, devices, overrides):
    assert "empty rows" in spawn(*command(tmp_path, **overrides), devices=devices).err
    assert_same_run(tmp_path, alone)
    pair = [("The dog.", "Der Hund.")]
    assert transformer.load(tmp_path).score(pair)[0] == pytest.approx(transformer.load(alone).score(pair)[0], abs=1e-3)


@pytest.mark.slow
def test_microbatches_and_rematerialisation_do_not_change_the_run(alone, tmp_path):
    transformer.train(tiny_config(**RUN, train__microbatches=3, train__remat=True), tmp_path)
    assert_same_run(tmp_path, alone)


@pytest.mark.slow
def test_r_drop_and_a_teacher_are_the_same_on_a_mesh_and_in_microbatches(alone, tmp_path):
    objective = {"train__r_drop": 2, "train__teacher": alone, "train__teacher_weight": 0.5}
    transformer.train(tiny_config(**RUN, **objective), tmp_path / "alone")
    spawn(*command(tmp_path / "mesh", **objective, train__microbatches=2, mesh__tensor=2), devices=4)
    assert_same_run(tmp_path / "mesh", tmp_path / "alone")


@pytest.mark.slow
def test_two_processes_equal_one_and_one_resumes_their_run(alone, tmp_path):
    both, cache = tmp_path / "both", tmp_path / "cache"
    with job(*command(both, mesh__fsdp=2, data__cache=cache)) as processes:
        first, second = map(ended, processes)
    assert (first.err.count("Learning"), "Learning" in second.err, "BLEU" in second.out) == (1, False, False)
    assert_same_run(both, alone)
    shutil.rmtree(both / "checkpoints/12")
    transformer.train(tiny_config(**RUN), both)
    assert_same_run(both, alone)


@pytest.mark.slow
def test_two_processes_with_no_shared_cache_resume_the_run_of_one(alone, tmp_path):
    workdir = shutil.copytree(alone, tmp_path / "run")
    for file in (workdir / "checkpoints/12/optimizer").glob("**/d/*"):
        file.write_bytes(b"")
    settings = command(workdir, mesh__fsdp=2, mesh__tensor=2, data__cache="cache")
    for name in "01":
        (tmp_path / name).mkdir()
    with job(*settings, devices=2, folders=(tmp_path / "0", tmp_path / "1")) as processes:
        first, _ = map(ended, processes)
    assert "Resuming after step 6" in first.err
    assert_same_run(workdir, alone)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["rms-swiglu-grouped", "relative-geglu-lora"])
def test_todays_architecture_with_adafactor_and_a_teacher_is_the_same_on_a_mesh(trained, tmp_path, variant):
    overrides = {f"model__{key}": value for key, value in VARIANTS[variant].items()}
    overrides |= {"model__num_kv_heads": 1, "train__teacher": trained, "train__r_drop": 1, "train__microbatches": 2}
    overrides |= {"optimizer__name": "adafactor", "optimizer__options__min_dim_size_to_factor": 8}
    spawn(*command(tmp_path / "alone", **overrides))
    spawn(*command(tmp_path / "mesh", mesh__fsdp=2, mesh__tensor=2, **overrides), devices=8)
    assert_same_run(tmp_path / "mesh", tmp_path / "alone")


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer__name": "muon", "optimizer__weight_decay": 0.1, "model__gated": True, "model__window": 5},
        {"model__lora_rank": 2, "train__trainable": "lora|router|layers.0.*experts", "train__r_drop": 1},
    ],
    ids=["muon", "lora-frozen"],
)
def test_experts_and_the_length_are_split_with_the_same_losses(tmp_path, settings):
    settings = settings | {"model__experts": 4, "model__num_decoder_layers": 2, "train__batch_tokens": 256}
    spawn(*command(tmp_path / "alone", **settings))
    meshes = {
        "a": {"mesh__expert": 2, "mesh__sequence": 2, "mesh__tensor": 2, "model__scan": True, "train__remat": "dots"},
        "b": {"mesh__expert": 4, "mesh__fsdp": 2, "mesh__data": 1, "train__microbatches": 2},
    }
    for name, mesh in meshes.items():
        spawn(*command(tmp_path / name, **settings, **mesh), devices=8)
        assert_same_run(tmp_path / name, tmp_path / "alone")


@pytest.mark.slow
def test_long_rows_trade_their_length_for_heads_in_the_fused_attention(tmp_path):
    settings = {"data__max_length": 2048, "train__batch_tokens": 4096, "train__steps": 3, "model__window": 300}
    settings |= {"model__num_encoder_layers": 0, "data__task": "prefix_lm", "model__prefix_attention": True}
    settings |= {"model__attention_dropout": 0, "data__valid": "", "model__num_heads": 4}
    spawn(*command(tmp_path / "plain", **settings, train__fused_attention=False))
    assert (
        "blockwise" in spawn(*command(tmp_path / "mesh", **settings, mesh__sequence=2, mesh__tensor=2), devices=4).err
    )
    assert losses(tmp_path / "mesh") == pytest.approx(losses(tmp_path / "plain"), abs=1e-4)


def test_fsdp_divides_the_bytes_on_each_device():
    program = """
import jax
jax.config.update("jax_num_cpu_devices", 4)
from tests.support.configs import tiny
from transformer.sharding.mesh import make_mesh
from transformer.training.step import TrainStep
config = tiny(mesh__fsdp=4, optimizer__ema_decay=0.9, model__d_model=64)
arrays = jax.tree.leaves(TrainStep(config, 600, make_mesh(config)).state.initial())
print(*(sum(a.addressable_shards[d].data.nbytes for a in arrays) / sum(a.nbytes for a in arrays) for d in range(4)))
"""
    shares = list(map(float, subprocess.check_output([sys.executable, "-c", program]).split()))
    assert shares == pytest.approx([0.25] * 4, abs=0.015)


@pytest.mark.parametrize(
    ("mesh", "devices", "message"),
    [
        ({"data": 4}, 8, "has 4 places, and the number of devices is 8.*8×1×1, 4×2×1"),
        ({"tensor": 4}, 4, "mesh.tensor=4 does not divide model.num_heads=2.*2×1×2, 1×2×2\\."),
        ({"fsdp": 3}, 3, "mesh.fsdp=3 does not divide model.d_model=16.*would work: 3×1×1\\."),
    ],
)
def test_a_mesh_that_cannot_work_is_refused_with_those_that_can(mesh, devices, message):
    config = tiny(**{f"mesh__{axis}": size for axis, size in mesh.items()})
    with pytest.raises(transformer.UserError, match=message):
        mesh_shape(config, devices)


class Chip:
    platform, device_kind, core_on_chip, process_index = "tpu", "TPU v5 lite", 0, 0

    def __init__(self, number):
        self.id, self.slice_index, self.coords = number, number % 2, (number // 2 % 2, number // 4, 0)


def test_only_the_data_axis_crosses_slices():
    chips, config = [Chip(number) for number in range(8)], tiny(mesh__fsdp=2, mesh__tensor=2)
    grid = make_mesh(config, chips).devices
    assert [{chip.slice_index for chip in replica.flat} for replica in grid] == [{0}, {1}]
    with pytest.raises(transformer.UserError, match=r"only mesh\.data may cross"):
        make_mesh(tiny(mesh__fsdp=8), chips)


def test_auto_is_bfloat16_only_where_it_is_native():
    devices = [("cpu", None), ("tpu", None), ("gpu", "7.5"), ("gpu", "8.0"), ("gpu", "10.0")]
    chosen = [
        compute_dtype("auto", SimpleNamespace(platform=name, compute_capability=level)) for name, level in devices
    ]
    assert chosen == ["float32", "bfloat16", "float32", "bfloat16", "bfloat16"]


@pytest.mark.slow
def test_no_device_holds_a_vocabulary_that_tensor_parallelism_splits():
    program = """
import re
from tests.support.configs import tiny
from transformer.sharding.mesh import make_mesh
from transformer.training.step import TrainStep
config = tiny(mesh__tensor=2, train__r_drop=1, model__output_bias=True)
text = TrainStep(config, 256_206, make_mesh(config)).lower().compile().as_text()
print(*(bool(re.search(rf"f32\\[[\\d,]*{size}", text)) for size in (128_103, 256_206)))
"""
    printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"})
    assert printed.split() == [b"True", b"False"]
