"""A step on a grid that is read at a few points, beside dense Adam's."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.scipy.ndimage import map_coordinates

import jaxonehot as joh
from benchmarks.timing import interleave, machine

POINTS = 1024
Read = Callable[[Array, Array], Array]
"""From a grid and points in the unit cube, what the grid holds there."""


def interpolated(grid: Array, points: Array) -> Array:
    coordinates = [points[:, axis] * (size - 1) for axis, size in enumerate(grid.shape)]
    return map_coordinates(grid, coordinates, order=1, mode="nearest")


def tri_planes(planes: Array, points: Array) -> Array:
    of_plane = jax.vmap(interpolated, (2, None))
    pairs = [(0, 1), (0, 2), (1, 2)]
    return sum(of_plane(planes[number], points[:, pair]) for number, pair in enumerate(pairs))


def patches(image: Array, points: Array) -> Array:
    corners = (points[:, :2] * (len(image) - 4)).astype(int)
    return jax.vmap(lambda corner: lax.dynamic_slice(image, (*corner, 0), (4, 4, 3)))(corners)


def action_values(q: Array, points: Array) -> Array:
    return q[tuple((points * jnp.array(q.shape)).astype(int).T)]


GRIDS: dict[str, tuple[tuple[int, ...], Read]] = {
    "`map_coordinates`": ((256, 256, 256), interpolated),
    "The same, with 4 channels": ((160, 160, 160, 4), jax.vmap(interpolated, (3, None))),
    "Tri-planes": ((3, 512, 512, 16), tri_planes),
    "Patches of 4 x 4": ((2048, 2048, 3), patches),
    "`Q[x, y, a]`": ((1024, 1024, 16), action_values),
}


def stepper(shape: tuple[int, ...], read: Read, grad: Any, tx: Any) -> Callable[[], None]:
    """A function that takes one step on new points, in the README's form, and waits for it."""

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(grid: Array, state: Any, points: Array) -> tuple[Array, Any, Array]:
        loss, grads = grad(lambda grid: ((read(grid, points) - 1) ** 2).mean())(grid)
        updates, state = tx.update(grads, state, grid)
        return optax.apply_updates(grid, updates), state, loss

    rng = np.random.default_rng(0)
    batches = [jnp.asarray(rng.random((POINTS, 3), np.float32)) for _ in range(64)]
    grid = jnp.zeros(shape)
    state = tx.init(grid)

    def run() -> None:
        nonlocal grid, state
        batches.append(batches.pop(0))
        grid, state, _ = jax.block_until_ready(step(grid, state, batches[0]))

    return run


def main() -> None:
    adam = optax.adam(1e-2)
    print("| 1,024 points | Grid | Ours, ms | Dense, ms | Times faster |\n|---|---|---|---|---|")
    for name, (shape, read) in GRIDS.items():
        ours = stepper(shape, read, joh.value_and_grad, joh.lazy(adam))
        dense = stepper(shape, read, jax.value_and_grad, adam)
        times = interleave({"ours": ours, "dense": dense})
        ratio = times["dense"].median / times["ours"].median
        size = " x ".join(map(str, shape))
        print(f"| {name} | {size} | {times['ours']} | {times['dense']} | {ratio:.0f} |")
    print(f"\n{machine('optax')}")


if __name__ == "__main__":
    main()
