import platform
import re
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest
from jax.experimental.pallas import tpu
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

from tests.support.configs import tiny
from transformer.sharding.devices import memory_bytes, peak_flops
from transformer.training.memory import out_of_memory

FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


@pytest.mark.parametrize(
    ("kind", "chip", "cores"),
    [
        ("TPU v4", "TPU_V4", 2),
        ("TPU v5 lite", "TPU_V5E", 1),
        ("TPU v5", "TPU_V5P", 2),
        ("TPU v6 lite", "TPU_V6E", 1),
        ("TPU7x", "TPU_7X", 1),
    ],
)
def test_a_tpus_peak_is_the_one_in_jaxs_own_table(kind, chip, cores):
    of_a_core = tpu.get_tpu_info_for_chip(tpu.ChipVersion[chip], cores).bf16_ops_per_second
    assert peak_flops(SimpleNamespace(device_kind=kind)) == pytest.approx(cores * of_a_core, rel=0.005)


@pytest.mark.parametrize(
    ("kind", "with_sparsity"),  # NVIDIA quotes teraFLOP/s for sparse matrices, which is twice the dense rate.
    [
        ("NVIDIA A100-SXM4-40GB", 624),
        ("NVIDIA A100 80GB PCIe", 624),
        ("NVIDIA L4", 242),
        ("NVIDIA H100 PCIe", 1513),
        ("NVIDIA H100 NVL", 1671),
        ("NVIDIA H100 80GB HBM3", 1979),
        ("NVIDIA H200", 1979),
        ("NVIDIA GH200 480GB", 1979),
        ("NVIDIA B200", 4500),
        ("NVIDIA GB200", 5000),
    ],
)
def test_a_gpus_peak_is_the_dense_one(kind, with_sparsity):
    assert peak_flops(SimpleNamespace(device_kind=kind)) == pytest.approx(1e12 * with_sparsity / 2, rel=0.005)


@pytest.mark.parametrize(
    "kind", ["NVIDIA A100-SXM4-40GB MIG 1g.5gb", "NVIDIA RTX A1000", "NVIDIA L40", "Tesla T4", "TPU v4 lite", "cpu"]
)
def test_a_part_or_a_namesake_of_a_known_device_has_no_peak(kind):
    assert peak_flops(SimpleNamespace(device_kind=kind)) is None


@pytest.mark.parametrize(("statistics", "expected"), [({"bytes_limit": 60}, 60), (None, 80), ({"num_allocs": 0}, 80)])
def test_without_an_allocators_limit_the_whole_gpu_counts(statistics, expected):
    gpu = SimpleNamespace(platform="gpu", memory_stats=lambda: statistics, device_memory_bytes_limit=80)
    assert memory_bytes(gpu) == expected


@pytest.mark.parametrize("in_use", [None, *FRACTIONS])
def test_on_a_gpu_the_advice_names_a_variable_that_jaxlib_obeys(in_use, monkeypatch):
    config = tiny()
    for name in FRACTIONS:
        monkeypatch.delenv(name, raising=False)
    if in_use:
        monkeypatch.setenv(in_use, "0.5")
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert "XLA_" not in str(out_of_memory(config))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    (named,) = re.findall(r"XLA_\w+", str(out_of_memory(config)))
    monkeypatch.setenv(named, "0.95")
    assert generate_pjrt_gpu_plugin_options()["memory_fraction"] == 0.95


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc is tuned.")
def test_a_freed_block_is_kept_only_while_there_is_room():
    program = """
import numpy, psutil
from transformer.sharding import runtime
runtime.reuse_freed_memory()
for has_room in (False, True):
    runtime.reuse_large_blocks(has_room)
    before = psutil.Process().memory_info().rss
    numpy.ones(2**28, "int8")
    print(psutil.Process().memory_info().rss - before > 2**27)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["False", "True"]
