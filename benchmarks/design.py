"""`x.T @ y` for two encodings, beside SciPy. Run `python -m benchmarks.design`."""

import jax
import numpy as np

import jaxonehot as joh
from benchmarks.timing import interleave, machine

SIZES = [(100_000, 500), (1_000_000, 2_000)]


def one_factor(rng, rows, classes):
    return joh.OneHot(rng.integers(0, classes, rows), classes)


def three_weighted(rng, rows, classes):
    ids = rng.integers(0, classes, (rows, 3))
    return joh.MultiHot(ids, classes, rng.normal(size=ids.shape))


def ragged(rng, rows, classes):
    """Weighted rows with a Poisson number of entries, 5 on average."""
    offsets = np.append(0, rng.poisson(5, rows).cumsum())
    ids = rng.integers(0, classes, offsets[-1])
    values = rng.normal(size=ids.shape)
    return joh.MultiHot.from_offsets(ids, offsets, classes, values, include_last_offset=True)


DESIGNS = {"One-hot": one_factor, "3 weighted ids": three_weighted, "Ragged, 5 weighted": ragged}


def compare(x, y):
    """Both give a dense result. SciPy's CSR arrays are made beforehand, untimed."""
    left, right = x.to_scipy(), y.to_scipy()
    x, y = jax.device_put((x, y))
    contenders = {
        "ours": lambda: jax.block_until_ready(x.T @ y),
        "SciPy": lambda: (left.T @ right).toarray(),
    }
    np.testing.assert_allclose(*(call() for call in contenders.values()), rtol=1e-4, atol=1e-4)
    return interleave(contenders, rounds=3, calls=3)


def main():
    rng = np.random.default_rng(0)
    print(f"x.T @ y in float32. {machine('scipy')}\n")
    print("| Each row | Shape | Ours, ms | SciPy, ms | Ours over SciPy |\n|---|---|---|---|---|")
    for name, design in DESIGNS.items():
        for rows, classes in SIZES:
            ours, scipy = compare(design(rng, rows, classes), design(rng, rows, classes)).values()
            cells = f"{ours.median * 1e3:.3g} | {scipy.median * 1e3:.3g}"
            ratio = ours.median / scipy.median
            print(f"| {name} | {rows:,} x {classes:,} | {cells} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
