"""`make test` keeps compiled programs on disk. That must not change what any test sees."""

import json
import os
import subprocess
import sys

SCRIPT = r"""
import json
import re

import jax
import numpy as np

events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))


def describe(power):
    fun = lambda x: jax.numpy.sort(x**power).cumsum()
    x = np.arange(1000, dtype=np.float32)
    compiled = jax.jit(fun, donate_argnums=0).lower(x).compile()
    memory = compiled.memory_analysis()
    value = np.asarray(compiled(x))[3].item()
    # Only the numbering of the source locations may differ.
    text = re.sub(r"stack_frame_id=\d+", "", compiled.as_text())
    instructions = [line for line in text.splitlines() if " = " in line]
    return value, memory.temp_size_in_bytes, memory.alias_size_in_bytes, instructions


programs = [describe(1), describe(2)]
print(json.dumps([events.count("/jax/compilation_cache/cache_hits"), programs]))
"""


def compile_in_a_new_process(cache, flags=""):
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "true",
        "JAX_COMPILATION_CACHE_DIR": str(cache),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "XLA_FLAGS": flags,
    }
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=os.environ | settings)
    return json.loads(output)


def test_a_cached_program_has_the_same_values_memory_and_instructions(tmp_path):
    hits, fresh = compile_in_a_new_process(tmp_path)
    assert hits == 0
    assert [value for value, *_ in fresh] == [6, 14]
    assert all(temporaries > 0 and aliased > 0 for _, temporaries, aliased, _ in fresh)

    hits, cached = compile_in_a_new_process(tmp_path)
    assert (hits, cached) == (2, fresh)

    hits, _ = compile_in_a_new_process(tmp_path, "--xla_backend_optimization_level=0")
    assert hits == 0
