"""Encoding strings beside pandas, and lists and hashing beside scikit-learn."""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.feature_extraction import FeatureHasher
from sklearn.preprocessing import MultiLabelBinarizer

import jaxonehot as joh
from benchmarks.timing import interleave, machine

CONTAINERS: dict[str, Callable[[np.ndarray], Any]] = {
    "list": np.ndarray.tolist,
    "NumPy": np.asarray,
    "pandas": pd.Series,
}


def words(size: int, distinct: int) -> np.ndarray:
    labels = np.array([f"word{i}" for i in range(distinct)])
    return labels[np.random.default_rng(0).integers(distinct, size=size)]


def report(case: str, ours: Callable[[], object], peer: Callable[[], object]) -> None:
    times = interleave({"ours": ours, "peer": peer}, rounds=3, calls=2)
    ratio = times["ours"].median / times["peer"].median
    print(f"| {case} | {times['ours']} | {times['peer']} | {ratio:.2f} |", flush=True)


def encoding(container: str, size: int, distinct: int, fit: bool = False) -> None:
    values = CONTAINERS[container](words(size, distinct))
    labels = [f"word{i}" for i in range(distinct)]
    report(
        f"{'fit and ' * fit}encode {size:,} of {distinct:,} labels, {container}",
        lambda: joh.onehot(values, joh.Vocabulary.fit(values) if fit else labels),
        lambda: pd.Categorical(values, categories=None if fit else labels),
    )


def lists(size: int) -> None:
    """Rows of 0 to 10 labels. scikit-learn always gets Python lists, which suit it best."""
    ends = np.random.default_rng(1).integers(11, size=size // 5).cumsum()
    rows = [row.tolist() for row in np.split(words(ends[-1], 10_000), ends[:-1])]
    labels = [f"word{i}" for i in range(10_000)]
    for container, column in {"lists": rows, "Arrow": pa.array(rows)}.items():
        report(
            f"multihot of {len(rows):,} rows, {container}",
            lambda column=column: joh.multihot(column, labels),
            lambda: MultiLabelBinarizer(classes=labels, sparse_output=True).fit_transform(rows),
        )
    hasher = FeatureHasher(2**20, input_type="string")
    report(
        f"hash {len(rows):,} rows of lists",
        lambda: joh.hash_features(rows, 2**20, bags=True),
        lambda: hasher.transform(rows),
    )


def hashing(size: int) -> None:
    a, b = words(size, 1000).tolist(), np.arange(size) % 24
    features, hasher = ["a", "b", ("a", "b")], FeatureHasher(2**20, input_type="string")
    strings = [(f"a={x}", f"b={y}", f"a={x},b={y}") for x, y in zip(a, b.tolist(), strict=True)]
    report(
        f"hash {size:,} rows of two columns and their cross",
        lambda: joh.hash_features({"a": a, "b": b}, 2**20, features),
        lambda: hasher.transform(strings),
    )


def growth(size: int) -> None:
    labels = [f"word{i}" for i in range(10_000)]
    small, large = words(size, len(labels)).tolist(), words(10 * size, len(labels)).tolist()
    report(
        f"encode {10 * size:,}, beside our own time for {size:,}",
        lambda: joh.onehot(large, labels),
        lambda: joh.onehot(small, labels),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1_000_000)
    size = parser.parse_args().size
    print(machine("numpy", "pandas", "pyarrow", "scikit-learn"))
    print("| Case | jaxonehot, ms | Peer, ms | Time ratio |\n|---|---|---|---|")
    for container in CONTAINERS:
        encoding(container, size, 10_000)
    encoding("list", size, 100_000)
    for container in ("list", "pandas"):
        encoding(container, size, 10_000, fit=True)
    lists(size)
    hashing(size)
    growth(size)


if __name__ == "__main__":
    main()
