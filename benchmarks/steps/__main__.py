"""Time whole training steps. On a CPU, also rewrite the tables and plot of docs/performance.md."""

import argparse
import os

parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
parser.add_argument(
    "names", nargs="*", help="time only these; the page is rewritten if they include all its own"
)
parser.add_argument("--rehearse", action="store_true", help="time as on a GPU, at a small size")
args = parser.parse_args()

# JAX and PyTorch must share a GPU. This has to be set before the backend starts.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from benchmarks.steps import report  # noqa: E402
from benchmarks.steps.workloads import WORKLOADS  # noqa: E402

if unknown := set(args.names) - set(WORKLOADS):
    parser.error(f"no workload is called {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")
report.main(args.names, args.rehearse)
