import os
import shutil
import tempfile
from pathlib import Path

import filelock
import pytest

# Before any library is imported: several look for Google Cloud by default.
os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "1",
    # A gs:// address that is opened by mistake leads to a closed port here.
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "FSSPEC_GCS": '{"token": "anon"}',
}


def pytest_configure(config):
    """One scratch home for the run and its workers, so that they share caches and never touch the user's."""
    if hasattr(config, "workerinput"):
        return
    home = tempfile.mkdtemp(prefix="transformer-tests-")
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    os.environ |= {
        "HOME": home,
        "TFDS_DATA_DIR": f"{home}/tfds",
        "PYTHONPATH": str(config.rootpath),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
    }
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{home}/compiled")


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
def translator(trained):
    import transformer

    return transformer.load(trained)
