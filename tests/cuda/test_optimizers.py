"""The optimizers and their kernel, compiled for an H100."""

import jax.numpy as jnp
import pytest

from jaxonehot._kernels import IndexedSlices, plan_update, update_rows
from tests.helpers import MB, spec
from tests.kernels.test_update import momentum_program
from tests.optimizers import test_masked_rows, test_models, test_recipes
from tests.optimizers.test_lazy import headline_step

pytestmark = pytest.mark.filterwarnings("ignore:On a CPU this version of JAX")


def test_update_rows_works_in_place_and_has_no_loop(h100):
    def update(tables, ids, rows, rate):
        gradient = (IndexedSlices.of(ids, rows),)
        plan = plan_update(momentum_program(64), gradient, 10**6, tables, [rate])
        (updated,) = update_rows([plan])
        return updated.written

    arguments = [spec(10**6, 64)] * 2, spec(16384, dtype=jnp.int32), spec(16384, 64), spec()
    compiled = h100.compile(update, *arguments, donate_argnums=0)
    assert compiled.loops == 0
    assert compiled.temp_bytes < 16 * MB


def test_step_costs_the_same_for_any_table_that_fits_the_card(h100):
    steps = [headline_step(height, 48) for height in (10**6, 10**8)]
    small, large = (h100.compile(*step, donate_argnums=(0, 1)).temp_bytes for step in steps)
    assert small == large < 12 * MB


@pytest.mark.parametrize("way", test_models.WAYS)
@pytest.mark.parametrize("rule, dtype", [("sgd", jnp.float16), ("adam", jnp.bfloat16)])
def test_16_bit_equinox_table_is_not_built(way, rule, dtype, h100):
    step = test_models.large_step(way, rule, dtype)
    assert h100.compile(*step, donate_argnums=(0, 1)).temp_bytes < 4 * MB


def test_a_mask_of_rows_before_clipping(h100):
    assert h100.compile(*test_masked_rows.large_step("constant"), donate_argnums=0).temp_bytes < MB


@pytest.mark.parametrize("recipe", test_recipes.RECIPES)
def test_no_recipe_copies_a_table(recipe, h100):
    step = test_recipes.large_step(recipe, 4096)
    assert h100.compile(*step, donate_argnums=(0, 1)).temp_bytes < 16 * MB
