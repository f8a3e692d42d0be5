import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path

import filelock
import pytest

# Before any library is imported: several look for Google Cloud by default.
os.environ |= {
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "1",
    # A gs:// address, or a name on the Hub, that is opened by mistake leads to a closed port here.
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:1",
    "HF_ENDPOINT": "http://127.0.0.1:1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "false",
    "WANDB_MODE": "offline",
    "WANDB_BASE_URL": "http://127.0.0.1:1",
    "WANDB_ERROR_REPORTING": "false",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "FSSPEC_GCS": '{"token": "anon"}',
}

# What `--device` runs: the tests whose arithmetic happens on whatever JAX finds.
ON_A_DEVICE = (
    "tests/kernels/",
    "tests/model/test_model.py",
    "tests/model/test_pytorch_parity.py",
    "tests/training/test_step.py",
    "tests/training/test_optimizer.py",
    "tests/training/test_bfloat16.py",
    "tests/decoding/",
    "tests/inference/test_search_on_models.py",
)


def pytest_addoption(parser):
    parser.addoption("--device", action="store_true", help="Runs the numerical tests on the devices that JAX finds.")


def pytest_collection_modifyitems(config, items):
    if config.getoption("device"):
        items[:] = [item for item in items if item.nodeid.startswith(ON_A_DEVICE) and "slow" not in item.keywords]


def pytest_configure(config):
    """One scratch home for the run and its workers, so that they share caches and never touch the user's."""
    assert "jax" not in sys.modules, "JAX has read its settings already."
    gc.set_threshold(100_000)  # As the command does: tracing makes many objects and little garbage.
    if config.getoption("device"):
        # The tests' own products are their truth, so those too must be in float32. Several workers share a GPU.
        os.environ |= {"JAX_DEFAULT_MATMUL_PRECISION": "highest", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    else:
        os.environ |= {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}
    if hasattr(config, "workerinput"):
        return
    home = tempfile.mkdtemp(prefix="transformer-tests-")
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    os.environ |= {
        "HOME": home,
        "HF_HOME": f"{home}/huggingface",
        "TFDS_DATA_DIR": f"{home}/tfds",
        "PYTHONPATH": str(config.rootpath),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
    }
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{home}/compiled")


@pytest.fixture(autouse=True, scope="session")
def patience():
    """So that what a test hears does not depend on the machine's speed."""
    from transformer import console

    console.PATIENCE_SECONDS = 3600


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("TRANSFORMER_TEST_DATA", "")).absolute()
    if not (folder / "multi30k").is_dir():
        pytest.skip("needs real corpora: set TRANSFORMER_TEST_DATA to their folder (docs/development.md)")
    return folder


def _trained_once(name, **overrides):
    import transformer
    from tests.support.configs import tiny_config

    workdir = Path.home() / name
    with filelock.FileLock(f"{workdir}.lock"):
        if not (workdir / "results.json").exists():
            transformer.train(tiny_config(**overrides), workdir)
    return workdir


@pytest.fixture(scope="session")
def trained():
    """A workdir that has half learnt the toy corpus. Tests copy it before they change it."""
    return _trained_once(
        "trained",
        model__d_model=32,
        model__d_ff=64,
        data__valid="holdout:16",
        data__test="holdout:16",
        train__steps=240,
        train__batch_tokens=512,
        train__log_every=40,
        train__eval_every=120,
        train__checkpoint_every=60,
        optimizer__name="muon",
        optimizer__ema_decay=0.9,
        decode__average_last=3,
    )


@pytest.fixture(scope="session")
def language_model():
    return _trained_once(
        "language-model",
        data__task="causal_lm",
        data__documents="line",
        model__num_encoder_layers=0,
        model__positions="rotary",
        data__target_language="en",
        data__vocab_size=400,
        data__valid="holdout:16",
        train__steps=100,
        train__checkpoint_every=100,
        decode__strategy="sample",
    )


@pytest.fixture(scope="session")
def decoder_only():
    """A translator with no encoder."""
    return _trained_once(
        "decoder-only",
        model__num_encoder_layers=0,
        model__prefix_attention=True,
        model__positions="rotary",
        model__d_model=32,
        data__valid="holdout:16",
        data__test="holdout:16",
        train__steps=100,
        train__batch_tokens=512,
        train__log_every=50,
        train__checkpoint_every=100,
        optimizer__name="muon",
    )


@pytest.fixture(scope="session")
def translator(trained):
    import transformer

    return transformer.load(trained)
