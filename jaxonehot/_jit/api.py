"""The public `jit`."""

import functools
import inspect
import itertools
import types
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxonehot._jaxpr.tracers import is_eager, is_jit_disabled, settings
from jaxonehot._jit.arguments import ArgumentSet, Call, Pattern, taken_apart, type_of
from jaxonehot._jit.deferred_table import ReadFlag, is_deferred
from jaxonehot._jit.explain import Explanation, explanation_of, warnings_of
from jaxonehot._jit.program import CallChoices, Traced
from jaxonehot._optimizers.rounding import checked_key

_READS_BEFORE_A_WARNING = 10


def jit(
    fun: Callable[..., Any] | None = None,
    /,
    *,
    sparse: Any = None,
    stochastic_rounding: Array | None = None,
    **kwargs: Any,
) -> Any:
    """`jax.jit`, under which an ordinary training step costs its batch and not its tables.

    Any sequence of calls gives the values that `jax.jit` would, up to rounding. What cannot go by
    rows runs whole, and a large table that does so gets one `DenseGradientWarning`. The function's
    `explain(*args)` says which is which.

    Where momentum, decay or an average would move the rows outside the batch, the step returns
    deferred tables in place of those arrays. Given back to it, or to another such function that
    only looks them up, they cost the batch. Any other use gets their present values, at the cost
    of the table. `todense` gives plain arrays, as for a checkpoint.

    Leaves that `jax.jit` would refuse are static, as is all but the arrays of an Equinox module.
    NNX arguments change in place. Under another transform, the function runs as under `jax.jit`.

    **Optimizers.** None is known by name. `jit` reads what the step does to a row whose gradient is
    zero. That may be linear in the table and its state, and may also divide one decaying moment by
    the root of another. A leaf with a dense gradient can have any optimizer. These go by rows:

    - `sgd` with momentum, Nesterov and L2; `adam`, `adamw`, `nadam`, `radam`, `yogi`, `rmsprop`,
      `adagrad`, `adadelta`, `novograd` and `rowwise_adagrad`; `contrib.schedule_free_sgd` and
      `schedule_free_adamw`.
    - Any schedule, decoupled decay, `masked`, `partition`, `clip_by_global_norm`, a logged norm of
      the gradient, `apply_if_finite`, `contrib.reduce_on_plateau`, `ema`, an average of the
      weights, frozen rows and `accumulate`.
    - `inject_hyperparams`. Around Adam it needs `static_args=("b1", "b2", "eps_root")`, since the
      decay rates must be known when the step is traced.

    Under these a table runs whole:

    - `lion`, `adamax`, `amsgrad`, `adabelief`, `adan`, `rprop`, `ftrl`, Adam with `eps_root`, a
      `max_norm` rule, and a rate for each row under momentum or decay. Their idle steps have no
      closed form.
    - An L2 term before Adam, RMSProp or Adagrad, for the same reason. The `weight_decay` of
      `adadelta` and `rowwise_adagrad` is such a term. Use decoupled decay.
    - Adam with `b1` well above `b2`, where the error of its idle steps cannot be kept under 1e-3 of
      their movement. Any `b1 <= b2` goes by rows up to `b1 = 0.99`.
    - All that `lazy` refuses, such as `lamb`, `adafactor` and `MultiSteps`. They need every row.

    Adam's `eps` and the scale of its second moment may change during a run. Each time that their
    ratio has moved by over a fifth, all rows are brought up to date, which costs the table.
    Changing Adam's count between calls gives the right values, and costs the table once.

    A NaN or infinite scalar that multiplies the gradient, such as a NaN norm under clipping, spoils
    every row under `jax.jit`. Here it spoils only the rows that the step touches: those of the
    batch, and up to 256 others that it brings up to date.

    **The loss** may take its gradient by `jax.grad`, `nnx.grad` or `eqx.filter_grad`, and may
    compute ids from rows that it looked up. A step that uses `jaxonehot.grad` and `lazy` runs as
    under `jax.jit`, and is still a lazy run.

    **Deferred tables** cost the batch only if they come back in the same places. Swapping or
    replacing leaves, `pickle`, `quantize`, `grow` and another optimizer all cost the table, and a
    loop that does so between most of its steps gets one warning. A deferred table is not a
    `jax.Array`: call `todense` before `flax.serialization`, or before a `jax.tree.map` beside a
    tree of plain arrays. Each step also brings up to 256 more rows up to date, which keeps the
    history of pending steps short. Tables under one optimizer share that history. The extra state
    is about 5 bytes for each row, or for each number of a table that is stored by columns.

    **By default** a table goes by rows if it has at least `2**16 + ids * (40 + 3 * width)` entries,
    for the ids of one step. If its idle rows move, it needs `2**18 + ids * (200 + 6 * width)`.
    These numbers are from a CPU, and take the ids to be distinct. The warning is for a table of
    `2**20` entries or more that runs whole for any other reason.

    Args:
        fun: The step. Without it, the result is a decorator.
        sparse: None takes the cheaper way for each leaf. True goes by rows at any size, and warns
            of any table that cannot. False never does. A pytree of these, a prefix of the
            positional arguments, chooses leaf by leaf.
        stochastic_rounding: A PRNG key. With it, the 16-bit arrays that the step replaces are given
            to it in float32, and their new values are rounded up or down at random. Under
            another transform, a step with a key raises.
        **kwargs: The keywords of `jax.jit`. Donate the tables and their state, or they are copied.

    Returns:
        A function like `fun`, with two methods that take the same arguments, or a
        `jax.ShapeDtypeStruct` for any array. `explain` compiles nothing. It gives a line for each
        large leaf, with the fields `leaf`, `shape`, `by_rows`, `ids` and `reason`, and prints as a
        table. `lower` gives the program that runs from the second call on. That is only for
        inspection, since its arguments are not the step's.

    >>> @joh.jit(donate_argnums=(0, 1), sparse=True)
    ... def step(table, momentum, ids):
    ...     momentum = 0.5 * momentum + jax.grad(lambda table: table[ids].sum())(table)
    ...     return table - momentum, momentum
    >>> table, momentum = jnp.zeros(1000), jnp.zeros(1000)
    >>> for row in (998, 999):
    ...     table, momentum = step(table, momentum, jnp.array([row]))
    >>> table[998:].tolist()
    [-1.5, -1.0]
    """
    if fun is None:
        return functools.partial(
            jit, sparse=sparse, stochastic_rounding=stochastic_rounding, **kwargs
        )
    if not callable(fun):
        raise TypeError(f"jit needs a function, got {fun!r}. Pass its options by keyword.")
    inspect.signature(jax.jit).bind(fun, **kwargs)
    for choice in jax.tree.leaves(sparse):
        if not isinstance(choice, bool | np.bool_):
            raise TypeError(f"sparse takes None, True, False or a pytree of them, got {choice!r}.")
    key = None if stochastic_rounding is None else checked_key(stochastic_rounding)
    return Jitted(fun, sparse, key, kwargs)


class _NotPlain(Exception):
    """A call needs more than `jax.jit` does with its arguments."""


class Jitted:
    """What `jit` returns."""

    def __init__(
        self, fun: Callable[..., Any], sparse: Any, key: Array | None, options: dict[str, Any]
    ) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._fun = fun
        self._sparse = sparse
        self._key = key
        as_traced = lambda *args, **kwargs: self._as_traced(*args, **kwargs)
        self._plainly = jax.jit(functools.update_wrapper(as_traced, fun, updated=()), **options)
        taken = lambda *names: [options.pop(name, None) for name in names]
        self._static = ArgumentSet.of(fun, *taken("static_argnums", "static_argnames"))
        self._donated = ArgumentSet.of(fun, *taken("donate_argnums", "donate_argnames"))
        self._in_shardings, self._out_shardings = taken("in_shardings", "out_shardings")
        self._options = options
        has_settings = any(x is not None for x in (key, self._in_shardings, self._out_shardings))
        self._is_plain = not (has_settings or options)
        """Whether every call so far has run whole, on arrays alone, as under `jax.jit`."""
        self._patterns: dict[Hashable, Pattern] = {}
        self._traced: dict[Hashable, Traced] = {}
        self._by_signature: dict[Hashable, Traced] = {}
        self._calls = itertools.count(1)
        self._read_flag = ReadFlag()
        self._num_reads = 0
        self._warned: set[str] = set()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_plain and self._traced and is_eager() and not is_jit_disabled():
            # JAX's dispatch is in C++, and so much quicker than ours.
            try:
                return self._plainly(*args, **kwargs)
            except (_NotPlain, TypeError):  # JAX refuses a leaf that we take to be static.
                self._is_plain = False
        with self._call(args, kwargs) as call:
            if not is_eager() or (is_jit_disabled() and self._key is None):
                return self._under_a_transform(call)
            number = next(self._calls)
            traced = self._trace(call)
            if not traced.has_run:
                traced.has_run = True
                self._warn_of_costs(traced)
            if self._is_plain:
                return self._plainly(*args, **kwargs)
            self._count_reads(number)
            return traced(call, self._seed(number), self._read_flag)

    def _as_traced(self, *args: Any, **kwargs: Any) -> Any:
        """What `_plainly` traces, which is the program that `__call__` would run."""
        with self._call(args, kwargs) as call:
            # By now a Python number is a tracer, so we cannot tell if it should have been static.
            may_be_static = lambda x: not x.shape and (x.weak_type or x.dtype == bool)
            if _types_of(call) not in self._traced and any(map(may_be_static, call.arrays)):
                raise _NotPlain
            # The result is kept, so nothing in it may belong to the trace that is running.
            with jax.core.eval_context():
                traced = self._trace_by_types(call)
            if not self._is_plain:
                raise _NotPlain
            self._warn_of_costs(traced)
            return traced(call, None, self._read_flag)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The program that steps on from what it returned, to inspect or to compile."""
        with self._call(args, kwargs) as call:
            return self._trace(call).lower(call, self._seed(0))

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """A table to print: which large leaves go by rows, and why the others do not.

        It compiles nothing, and takes a `jax.ShapeDtypeStruct` for any array.
        """
        with self._call(args, kwargs) as call:
            return explanation_of(self._trace(call))

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        call = Call(args, kwargs, self._static, self._patterns)
        if self._in_shardings is not None:
            shardings = self._in_shardings
            if isinstance(shardings, tuple | list):
                is_static, _ = self._static.flags(len(args), ())
                remaining = iter(shardings)
                shardings = tuple(None if flag else next(remaining) for flag in is_static)
            pairs = zip(call.arrays, call.skeleton.broadcast((shardings, None)), strict=True)
            call.arrays = [_placed(array, sharding) for array, sharding in pairs]
        return call

    def _trace(self, call: Call) -> Traced:
        signature = call.signature, settings()
        try:
            return self._by_signature[signature]
        except (KeyError, TypeError):  # The skeleton will name what cannot be hashed.
            pass
        traced = self._by_signature[signature] = self._trace_by_types(call)
        return traced

    def _trace_by_types(self, call: Call) -> Traced:
        key = _types_of(call)
        traced = self._traced.get(key)
        if traced is None:
            donated = call.skeleton.broadcast(self._donated.flags(call.num_args, call.keywords))
            choices = CallChoices(
                self._requests(call),
                donated,
                self._key is not None,
                self._out_shardings,
                self._options,
            )
            traced = self._traced[key] = Traced(self._fun, call, choices)
            self._is_plain &= traced.is_plain
        return traced

    def _requests(self, call: Call) -> list[bool | None]:
        prefix = self._sparse
        if isinstance(prefix, tuple | list):
            prefix = (*prefix, *[None] * (call.num_args - len(prefix))), None
        try:
            return [None if x is None else bool(x) for x in call.skeleton.broadcast(prefix)]
        except ValueError as error:
            raise ValueError(
                f"sparse must be a prefix of the tuple of positional arguments. {error}"
            ) from None

    def _seed(self, number: int) -> Array | None:
        return None if self._key is None else _seed_of_call(self._key, np.uint32(number))

    def _under_a_transform(self, call: Call) -> Any:
        if self._key is not None:
            raise ValueError(
                "stochastic_rounding needs a new seed for each call, which another transform would "
                "trace only once. Put jaxonehot.jit outermost, around the loop."
            )
        skeletons = []

        def on_arrays(arrays: list[Array]) -> list[Array]:
            results, skeleton = taken_apart(call.run(self._fun, arrays))
            skeletons.append(skeleton)
            return results

        results = jax.jit(on_arrays)(call.arrays)
        return call.finished(*skeletons[0].filled(results))

    def _warn_of_costs(self, traced: Traced) -> None:
        for name, warning in warnings_of(traced):
            self._warn_once(name, warning)
        if copied := [traced.names[position] for position in traced.copied]:
            message = (
                f"{copied[0]} is not donated, so each step copies all of it. Pass donate_argnums "
                "for the parameters and their state, and use only the arrays that the step returns."
            )
            self._warn_once("the copy", UserWarning(message))

    def _count_reads(self, number: int) -> None:
        """Warn of a loop that brings a table up to date at most of its steps."""
        if not self._read_flag.has_seen_a_read:
            return
        self._read_flag.has_seen_a_read = False
        self._num_reads += 1
        if self._num_reads >= _READS_BEFORE_A_WARNING and 2 * self._num_reads > number:
            message = (
                "What this step returns is brought up to date between most steps, which costs the "
                "whole table each time. jax.block_until_ready, jax.tree.map and jax.jit all do "
                "that, and so does changing the optimizer's count. "
                "Wait for the loss instead, and evaluate under jaxonehot.jit."
            )
            self._warn_once("the reads", UserWarning(message))

    def _warn_once(self, subject: str, warning: Warning) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            warnings.warn(warning, stacklevel=4)


def _types_of(call: Call) -> Hashable:
    """Unlike a signature, this does not tell a deferred table or NumPy's array from JAX's."""
    return call.skeleton, call.graph, tuple(map(type_of, call.arrays)), settings()


@jax.jit
def _seed_of_call(key: Array, number: Array) -> Array:
    return jax.random.bits(jax.random.fold_in(key, number), dtype=jnp.uint32).view(jnp.int32)


def _placed(array: Any, sharding: Any) -> Any:
    if sharding is None or is_deferred(array):
        return array
    if isinstance(array, jax.ShapeDtypeStruct):
        return array.update(sharding=sharding)
    return jax.device_put(array, sharding)
