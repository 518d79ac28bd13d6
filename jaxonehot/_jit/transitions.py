"""Many idle steps as one transition: adding a step to it, and applying it to a table's row.

**The linear part.** The variables of a row are the table's own, which is variable 0, and those of
its state. An idle step is a small matrix on them, and a transition is a product of such matrices.
With momentum and an L2 term, a step is

    [table   ]     [1 - rate * l2   -rate * 0.9] [table   ]
    [momentum]  =  [l2               0.9       ] [momentum]

A transition is stored as a row of numbers, for the places of its matrix that can differ from the
identity. Each is kept as its difference from the identity, and the rounding error of that. So a
million decays of 1e-8 add up in float32, a factor of 1e-20 keeps its digits too, and a row of zeros
is the transition of no steps.

**Adam's displacement** is the one part that is not linear. A row that was left with the moments `m`
and `r**2` is moved, by its `k`th idle step,

    weight[k] * m / (r + eps[k])

The scalars hold the rate, the bias corrections and the decay of both moments. These fractions have
no closed sum, since `eps[k]` grows as the second moment shrinks. But the sum is `m` times a smooth
*curve* in `r` alone, which all rows that were last updated at one time share. So each step is
replayed exactly at a few values of `r`, from 0 to infinity, and a row interpolates between those:

    u = (r - centre) / (r + centre)          It runs from -1 to 1, and `centre` is near `eps[0]`.
    sum = m * polynomial(u) / (r + centre)

The samples are Chebyshev points, and the polynomial is kept as a Chebyshev series. It is exact
where `r` is far above or far below `eps`. In between, `_error` bounds the error of each step.

An average of the weights is moved by the same fractions with other weights, and has its own curve.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import chebyshev

TOLERANCE = 1e-3
"""The bound on a curve's error, as a share of all the idle movement at a constant rate. The samples
are chosen to keep well within it, and a rule for which none would is not put off."""

_AIM = 1e-4
"""The error at which more samples are not worth their cost."""

_SAMPLINGS = ((8, 2), (12, 4), (16, 6), (24, 12), (40, 64))
"""Numbers of samples, each with the best ratio of `centre` to `eps[0]` for the curves that need it.
The first serves Adam's defaults, and the last `b1 == b2`."""

_NEGLIGIBLE = 1e-5
"""The share of the movement that may be left when a curve stops taking steps."""

_LONGEST = 2**14
"""The most steps that a curve may have to take. Each step of a run is added to that many curves."""

_TINY = 1e-30
"""It stands in for an `eps` of zero."""


# Adam's displacement.


class Sampling(NamedTuple):
    """How the curves of one optimizer are kept."""

    samples: int
    centre: int
    """The ratio of a curve's centre to its first `eps`."""
    fading: float
    """How much of one idle step's movement the next has, at a constant rate."""

    @property
    def lifetime(self) -> int:
        """For how many steps a momentum goes on moving its row."""
        return math.ceil(math.log(_NEGLIGIBLE) / math.log(max(self.fading, _NEGLIGIBLE)))


def choose_sampling(b1: float, b2: float) -> Sampling | None:
    """The fewest samples for moments that decay by these factors, or None if none will do."""
    if not (0 < b2 <= 1 and abs(b1) < math.sqrt(b2)):
        return None
    fading = abs(b1) / math.sqrt(b2)
    lifetime = Sampling(0, 0, fading).lifetime
    if lifetime > _LONGEST:
        return None

    # `eps[k]` grows fastest at the start of a run, where the bias correction adds to it.
    steps = np.arange(lifetime)
    growth = np.sqrt(np.cumsum(b2 ** -steps.astype(float)))
    shares = (1 - fading) * fading**steps
    for samples, centre in _SAMPLINGS:
        error = np.sum(shares * np.fmin(_error(growth / centre, samples), 1))
        if error <= _AIM:
            break
    return Sampling(samples, centre, fading) if error <= TOLERANCE / 2 else None


def _error(eps: np.ndarray, samples: int) -> np.ndarray:
    """The most relative error in interpolating `1 / (r + eps)`, with `eps` in units of the centre.

    The pole lies at `u = (q + 1 / q) / 2`, and the error is the ratio of the polynomial that
    vanishes at the samples, taken at `u` and at the pole.
    """
    root = eps**0.5
    q = abs(root - 1) / (root + 1)
    return 4 * q**samples / ((1 - q**2) * (1 - q ** (2 * samples - 2)) + _TINY)


class AdamStep(NamedTuple):
    """One idle step, which moves some variables by `weight * m / (slope * sqrt(v) + eps)`."""

    weights: Sequence[Array]
    slope: Array
    eps: Array


def is_any_nonzero(numbers: Sequence[Array]) -> Array:
    """Unlike a reduction, this fuses with what uses it, and so launches no kernel on a GPU."""
    return functools.reduce(jnp.logical_or, [number != 0 for number in numbers])


def curve_terms(
    centre: Array, sampling: Sampling, step: AdamStep, m_left: Array, v_left: Array
) -> tuple[Array, Array]:
    """The centre of each transition's curves, and the series that a step of weight 1 adds.

    Args:
        centre: One for each transition. It is 0 until the transition has moved its rows.
        sampling: How the curves are kept.
        step: The step, which is the same for all.
        m_left: The share of the momentum that each transition's earlier steps have left.
        v_left: The same for the second moment.
    """
    dtype = centre.dtype
    moves = is_any_nonzero(step.weights)
    eps = jnp.maximum(step.eps / step.slope, _TINY)
    centre = jnp.where(moves & (centre == 0), sampling.centre * eps, centre)

    # By the time that `v_left` underflows, `m_left` has long been negligible.
    root_left = jnp.sqrt(jnp.maximum(v_left, jnp.finfo(dtype).tiny))
    pole = eps / centre / root_left

    points = chebyshev.chebpts2(sampling.samples)
    to_series = np.linalg.inv(chebyshev.chebvander(points, sampling.samples - 1)).T
    fractions = 2 / ((1 + points).astype(dtype) + pole[:, None] * (1 - points).astype(dtype))
    # As a product of matrices, this would be a call into a library, which fuses with nothing.
    terms = (fractions[:, :, None] * to_series.astype(dtype)).sum(1)
    return centre, jnp.where(moves, terms * (m_left / root_left / step.slope)[:, None], 0)


def displacement(centre: Array, series: Sequence[Array], m: Array, v: Array) -> Array:
    """How far a curve moves the row whose moments were `m` and `v` when its transition began."""
    centre = jnp.maximum(centre, _TINY)
    inverse = 1 / (jnp.sqrt(v) + centre)
    twice_u = 2 - (4 * centre) * inverse

    # This is Clenshaw's recurrence.
    later = series[-1]
    current = series[-2] + twice_u * later
    for coefficient in series[-3:0:-1]:
        current, later = coefficient - later + twice_u * current, current
    polynomial = series[0] - later + 0.5 * twice_u * current
    return m * (polynomial * inverse)


# Transitions.

TABLE = 0
"""The number of the table among the variables."""

WIDTH = 63
"""How many numbers a transition may have."""

Place = tuple[int, int]
"""A place of a matrix: the variable that changes, and the one that it takes a share of."""

Matrix = Mapping[Place, Array]

Reader = Callable[[int], Array]
"""Gives the number in a column of a transition, in a shape that broadcasts against the rows."""


class AdamCurves(NamedTuple):
    """Which variables are Adam's moments, and how the curves for them are kept."""

    momentum: int
    second_moment: int
    sampling: Sampling
    targets: tuple[int, ...] = (TABLE,)
    """The variables that Adam moves: the table, and any that take a share of it."""


class TransitionLayout(NamedTuple):
    """What each of a table's transitions holds. In order of their columns:

    - the difference from the identity at each of `places`;
    - the rounding error of each of those;
    - with `adam`, the centre of its curves, a spare column, and the series of each target.
    """

    places: tuple[Place, ...]
    """A product of matrices with these places has no others."""
    adam: AdamCurves | None

    @property
    def first_of_curve(self) -> int:
        return 2 * len(self.places)

    @property
    def width(self) -> int:
        if self.adam is None:
            return self.first_of_curve
        return self.first_of_curve + 2 + len(self.adam.targets) * self.adam.sampling.samples

    def series_columns(self, target: int) -> range:
        assert self.adam is not None
        samples = self.adam.sampling.samples
        first = self.first_of_curve + 2 + self.adam.targets.index(target) * samples
        return range(first, first + samples)


class IdleNumbers(NamedTuple):
    """The numbers of one idle step."""

    changes: Matrix
    """Its difference from the identity."""
    adam: AdamStep | None

    @property
    def does_anything(self) -> Array:
        numbers = list(self.changes.values())
        if self.adam is not None:
            numbers += self.adam.weights
        return is_any_nonzero(numbers)


def extended(layout: TransitionLayout, composed: Array, step: IdleNumbers) -> Array:
    """The `composed` transitions, one on each row, each with one more step."""
    changes, errors, whole = _matrices(layout, lambda column: composed[:, column])
    increments = _product(step.changes, whole)
    sums = [_two_sum(changes[place], errors[place] + increments[place]) for place in layout.places]
    columns = [total for total, _ in sums] + [error for _, error in sums]
    if layout.adam is None:
        return jnp.stack(columns, axis=1)

    assert step.adam is not None
    m, v, sampling, targets = layout.adam
    centre = composed[:, layout.first_of_curve]
    v_left = whole.get((v, v), jnp.ones_like(centre))
    centre, terms = curve_terms(centre, sampling, step.adam, whole[m, m], v_left)

    # This step's matrix also acts on the displacement so far, which decays or enters an average.
    columns_of = {target: layout.series_columns(target) for target in targets}
    old = {target: composed[:, each.start : each.stop] for target, each in columns_of.items()}
    shares = _times_vector(step.changes, old)
    pairs = zip(targets, step.adam.weights, strict=True)
    series = [_total([old[target], *shares[target], weight * terms]) for target, weight in pairs]
    columns += [centre, jnp.zeros_like(centre)]
    return jnp.concatenate([jnp.stack(columns, axis=1), *series], axis=1)


def applied(
    layout: TransitionLayout, composed: Sequence[Reader], old: Mapping[int, Array]
) -> dict[int, Array]:
    """What some transitions do in turn to the `old` rows. Only the curves of the first count.

    The result has the new row of each variable that changes, but for the table it has what is to be
    added. A decay of 1e-7 is then rounded once with the row, and not first as a factor near 1.
    """
    changes, _, whole = _matrices(layout, composed[0])
    moved = _displacements(layout, composed[0], old)
    for transition in composed[1:]:
        later_changes, _, later_whole = _matrices(layout, transition)
        increments = _product(later_changes, whole)
        changes = {place: changes[place] + increments[place] for place in layout.places}
        whole = _product(later_whole, whole, has_identity=True)
        # The later matrix acts on the displacement too.
        shares = _times_vector(later_whole, moved)
        for target in moved:
            if (target, target) not in layout.places:
                shares[target].append(moved[target])
        moved = {target: _total(shares[target]) for target in moved}

    terms: dict[int, list[Array]] = {}
    for target, source in layout.places:
        if target not in terms:
            stays = target != TABLE and (target, target) not in layout.places
            terms[target] = [old[target]] if stays else []
        matrix = changes if target == TABLE else whole
        terms[target].append(matrix[target, source] * old[source])

    for target, distance in moved.items():
        terms.setdefault(target, [] if target == TABLE else [old[target]]).append(distance)
    return {variable: _total(its_terms) for variable, its_terms in terms.items()}


def _displacements(
    layout: TransitionLayout, transition: Reader, old: Mapping[int, Array]
) -> dict[int, Array]:
    """How far the curves of a transition move each of their targets."""
    if layout.adam is None:
        return {}
    m, v, _, targets = layout.adam
    centre = transition(layout.first_of_curve)
    series = {target: list(map(transition, layout.series_columns(target))) for target in targets}
    return {target: displacement(centre, series[target], old[m], old[v]) for target in targets}


def _times_vector(matrix: Matrix, vector: Mapping[int, Array]) -> dict[int, list[Array]]:
    """The terms of each entry of `matrix @ vector`, among the variables that `vector` has."""
    return {
        target: [
            matrix[target, source] * vector[source]
            for source in vector
            if (target, source) in matrix
        ]
        for target in vector
    }


def _matrices(layout: TransitionLayout, transition: Reader) -> tuple[Matrix, Matrix, Matrix]:
    """A transition's difference from the identity, the rounding error of that, and its matrix."""
    changes = {}
    errors = {}
    whole = {}
    for column, place in enumerate(layout.places):
        changes[place] = transition(column)
        errors[place] = transition(len(layout.places) + column)
        if place[0] == place[1]:
            whole[place] = (1 + changes[place]) + errors[place]
        else:
            whole[place] = changes[place]
    return changes, errors, whole


def _product(left: Matrix, right: Matrix, has_identity: bool = False) -> Matrix:
    """`left @ right`, at the places of `right`.

    Where `right` lacks a place it is the identity. `left` is zero there, unless it `has_identity`.
    """
    product = {}
    for target, source in right:
        terms = []
        if has_identity and (target, target) not in left:
            terms.append(right[target, source])
        for (its_target, middle), factor in left.items():
            if its_target == target and (middle, source) in right:
                terms.append(factor * right[middle, source])
            elif its_target == target and middle == source:
                terms.append(factor)
        product[target, source] = _total(terms)
    return product


def _total(terms: Sequence[Array]) -> Array:
    return sum(terms[1:], terms[0])


def _two_sum(one: Array, other: Array) -> tuple[Array, Array]:
    """Knuth's exact addition: the rounded sum, and what the rounding lost."""
    total = one + other
    from_other = total - one
    from_one = total - from_other
    return total, (one - from_one) + (other - from_other)
