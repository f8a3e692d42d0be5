"""A whole step in bfloat16 is as near to float64 as a step of plain functions is."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.bfloat16 import step_errors


def assert_no_worse_than_plain(errors):
    for stage, of_steps in errors.items():
        (loss, gradient, update), (_, plain_gradient, plain_update) = of_steps["tuned"], of_steps["plain"]
        assert loss < 5e-3, stage
        assert 0 < gradient <= 1.5 * plain_gradient < 0.3, stage
        assert 0 < update <= 1.5 * plain_update, stage


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_on_one_device(trained, optimizer):
    assert_no_worse_than_plain(step_errors(trained, optimizer))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_on_a_mesh(trained, optimizer):
    command = [sys.executable, "-m", "tests.support.bfloat16", trained, optimizer]
    output = subprocess.check_output(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "8"})
    assert_no_worse_than_plain(json.loads(output))
