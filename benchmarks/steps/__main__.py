"""Time whole training steps. On a CPU, also rewrite the tables and plot of docs/benchmarks.md."""

import argparse
import os

import jax

parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
parser.add_argument("names", nargs="*", help="time only these workloads, and write nothing")
parser.add_argument("--async-dispatch", action="store_true", help="keep JAX's default on a CPU")
parser.add_argument("--rehearse", action="store_true", help="time as on a GPU, at a small size")
args = parser.parse_args()

# Both must be set before the backend starts. On a CPU every step is waited for, so handing it to
# another thread gains nothing, and costs some 50 microseconds.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_cpu_enable_async_dispatch", args.async_dispatch)

from benchmarks.steps import report  # noqa: E402
from benchmarks.steps.workloads import WORKLOADS  # noqa: E402

if unknown := set(args.names) - set(WORKLOADS):
    parser.error(f"no workload is called {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")
report.main(args.names, args.rehearse)
