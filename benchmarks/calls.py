"""The Python that `joh.jit` runs around its compiled program, in microseconds a call.

    python -m benchmarks.calls

The model is tiny: two tables and two dense layers, under AdamW with a schedule. A whole step waits
for its loss. By default such tables run whole, so `sparse=True` makes them deferred. That step's
Python is timed alone, by giving it one result of the program again and again.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxonehot as joh
from benchmarks.timing import interleave, machine

ADAMW = optax.adamw(optax.cosine_decay_schedule(1e-3, 10_000))
IDS = np.arange(8, dtype=np.int32)
Stepper = Callable[[], jax.Array]


class NnxModel(nnx.Module):
    def __init__(self) -> None:
        rngs = nnx.Rngs(0)
        self.users, self.items = (nnx.Embed(300, 4, rngs=rngs) for _ in range(2))
        self.hidden, self.output = (nnx.Linear(4, 4, rngs=rngs) for _ in range(2))

    def __call__(self, ids: jax.Array) -> jax.Array:
        return self.output(jnp.tanh(self.hidden(self.users(ids) * self.items(ids)))).mean()


def functional(jit: Any, params: Any, loss_fn: Callable[..., jax.Array]) -> tuple[Any, Stepper]:
    @jit(donate_argnums=(0, 1))
    def step(params: Any, state: Any, ids: jax.Array) -> Any:
        loss, grads = jax.value_and_grad(loss_fn)(params, ids)
        updates, state = ADAMW.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    state = ADAMW.init(params)

    def run() -> jax.Array:
        nonlocal params, state
        params, state, loss = step(params, state, IDS)
        return loss

    return step, run


def of_dicts(jit: Any) -> tuple[Any, Stepper]:
    graph, state = nnx.split(NnxModel())
    return functional(jit, nnx.to_pure_dict(state), lambda x, ids: nnx.merge(graph, x)(ids))


def of_nnx_states(jit: Any) -> tuple[Any, Stepper]:
    graph, state = nnx.split(NnxModel())
    return functional(jit, state, lambda x, ids: nnx.merge(graph, x)(ids))


def of_equinox_modules(jit: Any) -> tuple[Any, Stepper]:
    key = jax.random.key(0)
    layers = [eqx.nn.Embedding(300, 4, key=key) for _ in range(2)]
    layers += [eqx.nn.Linear(4, 4, key=key) for _ in range(2)]

    def loss_fn(layers: Any, ids: jax.Array) -> jax.Array:
        users, items, hidden, output = map(jax.vmap, layers)
        return output(jnp.tanh(hidden(users(ids) * items(ids)))).mean()

    return functional(jit, layers, loss_fn)


def of_nnx_objects(jit: Any) -> tuple[Any, Stepper]:
    @(nnx.jit if jit is jax.jit else jit)(donate_argnums=(0, 1))
    def step(model: NnxModel, optimizer: nnx.Optimizer, ids: jax.Array) -> jax.Array:
        loss, grads = nnx.value_and_grad(NnxModel.__call__)(model, ids)
        optimizer.update(model, grads)
        return loss

    model = NnxModel()
    optimizer = nnx.Optimizer(model, ADAMW, wrt=nnx.Param)
    return step, lambda: step(model, optimizer, IDS)


MODELS = {
    "Dicts": of_dicts,
    "Equinox modules": of_equinox_modules,
    "`nnx.State`": of_nnx_states,
    "NNX objects, beside `nnx.jit`": of_nnx_objects,
}


def whole_step(step: Any, run: Stepper) -> Stepper:
    return lambda: run().block_until_ready()


def python_alone(step: Any, run: Stepper) -> Stepper:
    run()
    (traced,) = step._traced.values()
    compiled, results = traced._compiled, []

    def replayed(*args: Any) -> tuple[list[Any], Any]:
        if not results:
            results.extend(compiled(*args))
        return list(results[0]), results[1]

    traced._compiled = replayed
    return run


COLUMNS = {
    "A step of `jax.jit`": (whole_step, jax.jit),
    "Of `joh.jit`": (whole_step, joh.jit),
    "Its Python alone, with deferred tables": (
        python_alone,
        functools.partial(joh.jit, sparse=True),
    ),
}


def main() -> None:
    print("| Arguments |", " | ".join(COLUMNS), "|")
    print("|---|--:|--:|--:|")
    for name, make in MODELS.items():
        contenders = {column: timed(*make(jit)) for column, (timed, jit) in COLUMNS.items()}
        times = interleave(contenders, calls=50).values()
        print(f"| {name} |", " | ".join(f"{time.median * 1e6:,.0f}" for time in times), "|")
    print(f"\n{machine('optax', 'flax', 'equinox')}")


if __name__ == "__main__":
    main()
