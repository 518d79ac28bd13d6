"""Printing the times of the steps, and writing them into docs/performance.md and the README."""

import sys
import traceback
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import jax

from benchmarks.steps import measure
from benchmarks.steps.measure import (
    DENSE,
    FBGEMM,
    JIT,
    NO_CORE,
    PLAIN_C,
    PYTORCH,
    STEP,
    UPDATE,
    Result,
)
from benchmarks.steps.workloads import WORKLOADS
from benchmarks.timing import Timing, machine, steps_per_wait
from jaxonehot import native

ROOT = Path(__file__).parents[2]
PEERS = DENSE, PYTORCH, FBGEMM
HEADINGS = {
    JIT: "`joh.jit`",
    STEP: "`lazy`",
    UPDATE: "By `update`",
    NO_CORE: "No core",
    DENSE: "`jax.jit`",
    PYTORCH: "PyTorch",
    FBGEMM: "FBGEMM",
    PLAIN_C: "Plain C",
}

# The page has the times of these workloads, and the ratios of the first four.
HEADLINE = "lookups", "bags-adam", "bags", "rowwise"
ON_THE_PAGE = *HEADLINE, "uniform", "ragged", "stock", "width-40", "width-256"

# The plot has a panel for each of these: a workload, its title there, and the peer.
PANELS = [
    ("lookups", "4,096 lookups, Adam", DENSE),
    ("bags", "1,024 bags of 32 ids, Adagrad", DENSE),
    ("bags-adam", "1,024 bags of 32 ids, Adam", PYTORCH),
    ("bags", "1,024 bags of 32 ids, Adagrad", PYTORCH),
    ("rowwise", "1,024 bags of 32 ids, row-wise Adagrad", FBGEMM),
    ("bags", "1,024 bags of 32 ids, Adagrad", FBGEMM),
]

Results = dict[str, Result]
"""By the title of the workload."""


def table(header: list[str], rows: list[list[str]]) -> str:
    """A Markdown table whose first column is text, and whose others are numbers."""
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    lines.insert(1, "|---|" + "--:|" * (len(header) - 1))
    return "\n".join(lines)


def times(ratio: float) -> str:
    return f"{ratio:.0f}" if ratio >= 10 else f"{ratio:.1f}"


def median_ms(timing: Timing) -> str:
    return f"{float(f'{timing.median * 1e3:.3g}'):g}"


def ratio_table(results: Results) -> str:
    """How many times as fast `joh.jit` is as each peer."""

    def row(title: str, result: Result) -> list[str]:
        cells = [times(result.ratio(peer, JIT)) if peer in result.timings else "" for peer in PEERS]
        return [title, *cells]

    header = ["Step", *(f"Beside {HEADINGS[peer]}" for peer in PEERS)]
    return table(header, [row(*item) for item in results.items()])


def time_table(results: Results, show: Callable[[Timing], str] = str) -> str:
    """Each contender's milliseconds, by default with their quartiles."""

    def row(title: str, result: Result) -> list[str]:
        timings = result.timings
        first = " / ".join(f"{timings[n].first:.1f}" for n in (JIT, DENSE) if n in timings)
        cells = [show(timings[name]) if name in timings else "" for name in HEADINGS]
        return [title, *cells, first, f"{result.disagreement:.0e}"]

    header = ["Step", *HEADINGS.values(), "First call, s: `joh.jit` / `jax.jit`", "Disagreement"]
    return table(header, [row(*item) for item in results.items()])


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure  # Only a run that rewrites the page needs it.

    figure = Figure(figsize=(9, 5.8), layout="constrained")
    figure.get_layout_engine().set(h_pad=0.1, hspace=0.05, wspace=0.08)
    for axes, (name, title, peer) in zip(figure.subplots(3, 2).flat, PANELS, strict=True):
        result = results[WORKLOADS[name].title]
        colors = {peer: "#999999", JIT: "#1a63b8", STEP: "#8ab8ea"}
        labels = [HEADINGS[contender].strip("`") for contender in colors]
        timings = [result.timings[contender] for contender in colors]
        bars = axes.barh(labels, [timing.median for timing in timings], color=list(colors.values()))

        texts = [f"{median_ms(timing)} ms" for timing in timings]
        for position, ours in (1, JIT), (2, STEP):
            texts[position] += f", {times(result.ratio(peer, ours))} times as fast"
        axes.bar_label(bars, texts, padding=4)

        # Each panel has its own linear scale, with room for the longest bar's label.
        axes.set(xticks=[], xlim=(0, 1.3 * max(timing.median for timing in timings)))
        axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
        axes.invert_yaxis()
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("One training step on a table of 1,000,000 x 64. Shorter is better.")
    figure.savefig(path, dpi=120)


def scaling() -> str:
    def row(name: str) -> list[str]:
        shares = measure.growth(name)
        cells = [f"{shares[kind]:.2f}" if kind in shares else "" for kind in kinds]
        return [WORKLOADS[name].title, *cells]

    kinds = JIT, STEP, PLAIN_C
    growth = [row(name) for name in ("lookups", "bags", "uniform")]
    header = ["Speed at 10,000,000 rows over that at 1,000,000", *map(HEADINGS.get, kinds)]
    return table(header, growth)


def hardware() -> str:
    fbgemm = metadata.packages_distributions().get("fbgemm_gpu", [])
    line = machine("optax", "torch", *fbgemm) + ("." if fbgemm else "; FBGEMM not installed.")
    if jax.default_backend() == "cpu":
        line += f" Back end: {native.describe()}."
    return line


def select(results: Results, names: tuple[str, ...]) -> Results:
    titles = [WORKLOADS[name].title for name in names]
    return {title: results[title] for title in titles}


def rewrite_sections(page: Path, sections: dict[str, str]) -> None:
    """Replace what stands between `<!-- key -->` and `<!-- /key -->`, for each key."""
    text = page.read_text("utf-8")
    for key, section in sections.items():
        start, end = f"<!-- {key} -->", f"<!-- /{key} -->"
        before, after = text[: text.index(start)], text[text.index(end) :]
        text = f"{before}{start}\n\n{section}\n\n{after}"
    page.write_text(text, "utf-8")


def rewrite_pages(results: Results) -> None:
    ratios = ratio_table(select(results, HEADLINE))
    sections = {
        "machine": hardware(),
        "ratios": ratios,
        "times": time_table(select(results, ON_THE_PAGE), median_ms),
        "scaling": scaling(),
    }
    print(f"\n{sections['scaling']}")
    rewrite_sections(ROOT / "docs/performance.md", sections)
    rewrite_sections(ROOT / "README.md", {"ratios": ratios})
    plot(results, ROOT / "docs/performance.png")


def time_workload(name: str, is_rehearsal: bool) -> Results:
    work = WORKLOADS[name]
    if is_rehearsal:
        work = work.for_rehearsal()
    results = {work.title: measure.compare(work, steps_per_wait(is_rehearsal))}
    if name == "sample":
        if jax.default_backend() == "cpu":
            results["The same, waiting once in 32 calls"] = measure.compare(work, 32)
        results["The same, each sample of a scan over 1,000"] = measure.in_scan(work)
    return results


def main(names: list[str], is_rehearsal: bool) -> None:
    print(hardware())
    print(f"Milliseconds a step. Steps between waits: {steps_per_wait(is_rehearsal)}.")
    if is_rehearsal:
        print("A rehearsal, at a fraction of the sizes in the titles.")

    results: Results = {}
    failed = []
    for name in names or WORKLOADS:
        try:
            latest = time_workload(name, is_rehearsal)
        except Exception:
            # The time on a GPU is scarce, so one failure must not cost the other workloads.
            traceback.print_exc()
            failed.append(name)
        else:
            print(f"\n{time_table(latest)}", flush=True)
            results |= latest
    print(f"\nHow many times as fast joh.jit is:\n\n{ratio_table(results)}")
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")

    # The page holds the figures of one run on a CPU, with the core.
    has_timed_the_page = set(ON_THE_PAGE) <= set(names or WORKLOADS)
    if has_timed_the_page and measure.has_core() and not is_rehearsal:
        rewrite_pages(results)
