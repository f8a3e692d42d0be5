"""What a TPU or a GPU is told about each matrix product."""

import re

import jax
import numpy as np
import pytest

import transformer
from tests.support.configs import tiny
from tests.support.models import decode_step, empty_cache, one_a_row, random_model, random_pairs
from transformer.sharding.mesh import make_mesh
from transformer.training.step import TrainStep

OWN = "tests.support.own_modules:RelativeAttention"


def precisions(lowered):
    products = [line for line in lowered.as_text().splitlines() if "stablehlo.dot_general" in line]
    return {"HIGHEST" if re.search(r"precision = \[HIGHEST, HIGHEST\]", line) else "DEFAULT" for line in products}


def step_for(platform, **overrides):
    config = tiny(optimizer__name="muon", **overrides)
    return TrainStep(config, 11, make_mesh(config, jax.devices()[:1])).lower(platform)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_a_float32_step_asks_for_float32_products(platform):
    overrides = {"model__attention": OWN, "train__r_drop": 1, "train__remat": True, "train__microbatches": 2}
    assert precisions(step_for(platform, model__dtype="float32", **overrides)) == {"HIGHEST"}


def test_bfloat16_and_a_users_own_setting_are_left_alone():
    assert precisions(step_for("cuda", model__dtype="bfloat16")) == {"DEFAULT"}
    with jax.default_matmul_precision("tensorfloat32"):
        assert precisions(step_for("cuda", model__dtype="float32")) == {"DEFAULT"}


def test_float32_decoding_and_equation_1_ask_for_float32_products():
    model_def, parameters = random_model(attention=OWN, dtype="float32")

    def decode(parameters, source):
        model, ones = model_def.merge(parameters), np.ones((1, 1), np.int32)
        return decode_step(model, empty_cache(model, source, 1, 1, 4), *jax.device_put((ones, 0 * ones, ones[0])))

    source = one_a_row(random_pairs(model_def, [(3, 5)]), 8).source
    assert precisions(jax.jit(decode).lower(parameters, source)) == {"HIGHEST"}
    assert precisions(jax.jit(transformer.scaled_dot_product_attention).lower(*np.ones((3, 2, 2)))) == {"HIGHEST"}
