"""Memory and traffic of one training step on H100s, read from compiled programs. Nothing runs.

It needs the environment of the CUDA compile suite, and no GPU:

    JAX_PLATFORMS=cpu python -m benchmarks.scaling
"""

import jax
from jax.sharding import AxisType

import jaxonehot as joh
from tests.cuda.conftest import H100
from tests.devices.programs import abstract_arguments, example_loss, exchanged_bytes, training_step

BILLION = 1_000_000_000

CASES = [
    # Whether the table is sharded, rows, devices, bags in the whole batch.
    *((True, BILLION, devices, 4096) for devices in (2, 8, 64)),
    (True, BILLION // 10, 8, 4096),
    *((True, BILLION, devices, 512 * devices) for devices in (2, 64)),
    *((False, BILLION // 10, devices, 4096) for devices in (2, 8, 64)),
]


def row(is_sharded: bool, rows: int, devices: int, batch_size: int) -> list[str]:
    h100, tx = H100(), joh.rowwise_adagrad()
    mesh = h100.mesh(devices, AxisType.Explicit)
    split = ("table", "batch") if is_sharded else ("batch",)
    step = training_step(tx, joh.data_parallel(example_loss, mesh))
    arguments = abstract_arguments(tx, mesh, rows, batch_size, split=split)
    compiled = h100.compile(step, *arguments, donate_argnums=(0, 1))
    return [
        "sharded" if is_sharded else "replicated",
        f"{rows:,}",
        f"{devices}",
        f"{batch_size:,}",
        f"{compiled.memory.alias_size_in_bytes / 1e9:.2f}",
        f"{compiled.temp_bytes / 1e6:.0f}",
        f"{exchanged_bytes(compiled.text) / 1e6:.1f}",
    ]


def main() -> None:
    print(f"Compiled for H100s by jax {jax.__version__}. Figures are for one device.\n")
    print(
        "| Table | Rows | Devices | Bags | Table and state, GB | Temporaries, MB | Exchanged, MB |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    for case in CASES:
        print("|", " | ".join(row(*case)), "|", flush=True)


if __name__ == "__main__":
    main()
