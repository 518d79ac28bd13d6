"""Time whole training steps, and rewrite the table and the plot of docs/benchmarks.md."""

import argparse
import os

import jax

parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
parser.add_argument("names", nargs="*", help="time only these workloads, and write nothing")
parser.add_argument("--async-dispatch", action="store_true", help="keep JAX's default on a CPU")
args = parser.parse_args()

# Both must be set before the backend starts. Every step is waited for, so handing it to another
# thread gains nothing, and on a CPU costs some 50 microseconds.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_cpu_enable_async_dispatch", args.async_dispatch)

from benchmarks.steps import report  # noqa: E402
from benchmarks.steps.workloads import WORKLOADS  # noqa: E402

if unknown := set(args.names) - set(WORKLOADS):
    parser.error(f"no workload is called {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")
report.main(args.names)
