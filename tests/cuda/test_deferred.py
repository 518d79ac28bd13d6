"""`deferred`, compiled for an H100. `compile` also checks that nothing goes through the host."""

import jax

from tests.helpers import MB
from tests.optimizers.deferred.test_costs import TX, large_step


def test_step_has_no_temporary_that_grows_and_no_loop(h100):
    small, large = (h100.compile(*large_step(n), donate_argnums=0) for n in (10**6, 4 * 10**7))
    # The larger has one more level of spans, and no table has more. Its stamps take 160 MB.
    assert max(small.temp_bytes, large.temp_bytes) < 8 * MB
    assert large.loops == 0


def test_catching_up_all_rows_works_in_place(h100):
    _, arguments, _ = large_step(5 * 10**7)
    assert h100.compile(TX.catch_up, *arguments, donate_argnums=(0, 1)).temp_bytes < 24 * MB


def test_no_device_gathers_a_sharded_table(h100):
    rows = jax.NamedSharding(h100.mesh(8), jax.P("x"))
    assert h100.compile(*large_step(10**8, sharding=rows), donate_argnums=0).temp_bytes < 32 * MB
