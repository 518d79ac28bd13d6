"""Kernels, temporaries and traffic of some steps on H100s, read from compiled programs.

It needs the environment of the CUDA compile suite, and no GPU:

    JAX_PLATFORMS=cpu python -m benchmarks.gpu_kernels
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.sharding import AxisType

import jaxonehot as joh
from tests.cuda.conftest import H100
from tests.cuda.test_devices import compile_step
from tests.cuda.test_kernels import ADAM, DONATED, SGD, step_on_bags, step_on_tables
from tests.devices.programs import batch_loss, exchanged_bytes
from tests.helpers import spec


def figures(h100: H100) -> Iterator[tuple[str, str]]:
    for name, tx, grad, way in [
        ("step", joh.lazy(ADAM), joh.grad, "step"),
        ("update", joh.lazy(ADAM), joh.grad, "update"),
        ("dense Optax", ADAM, jax.grad, "update"),
    ]:
        compiled = h100.compile(*step_on_tables(tx, grad, way, 26), **DONATED)
        yield f"26 tables, Adam, {name}", f"{compiled.kernels} kernels"

    for name, cumprod in ("ours", joh.cumprod), ("jnp", jnp.cumprod):
        both = jax.value_and_grad(lambda x, cumprod=cumprod: (cumprod(x, 0) ** 2).sum())
        yield f"cumprod, {name}", f"{h100.compile(both, spec(4096, 64)).kernels} kernels"

    for name, rule, way in ("SGD", SGD, "step"), ("Adam", ADAM, "step"), ("Adam", ADAM, "update"):
        compiled = h100.compile(*step_on_bags(rule, way, spec(10**7, 128), 65536), **DONATED)
        rows = compiled.temp_bytes / (65536 * 32 * 128 * 4)
        yield f"65,536 bags, {name}, {way}", f"{rows:.2f} rows of temporaries for each id"

    for kind in AxisType.Explicit, AxisType.Auto:
        for name, rule in ("SGD", SGD), ("Adam", ADAM):
            compiled = compile_step(h100, joh.lazy(rule), batch_loss, h100.mesh(8, kind), 10**8)
            megabytes = exchanged_bytes(compiled.text) / 1e6
            yield f"Sharded table, {kind.name} mesh, {name}", f"{megabytes:.1f} MB exchanged"


def main() -> None:
    print(f"Compiled for H100s by jax {jax.__version__}.\n\n| Program | Figure |\n|---|---|")
    for cells in figures(H100()):
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
