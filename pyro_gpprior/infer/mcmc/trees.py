"""One transition of the No-U-Turn sampler, written once for NumPy and for JAX.

The choice of a point and the checks for a U-turn are Stan's (Betancourt 2017, "A conceptual
introduction to Hamiltonian Monte Carlo"). A stack takes the place of the recursion, as in NumPyro.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

Array = Any  # NumPy's or JAX's.

# A trajectory whose energy has grown by this much has diverged.
DIVERGENCE = 1000.0


class Library(NamedTuple):
    """``loop`` is as ``jax.lax.while_loop``, and ``put`` gives an array with one row replaced."""

    xp: Any
    loop: Callable[..., Any]
    put: Callable[[Array, Array, Array], Array]


class Metric(NamedTuple):
    r"""The root :math:`\mathrm{diag}(s) (I + U^\top \mathrm{diag}(g) U)` of an inverse mass matrix.

    :math:`s` is ``scales`` and :math:`g` is ``gains``. The rows of :math:`U` are the ``axes``.
    """

    scales: Array
    axes: Array
    gains: Array

    @classmethod
    def diagonal(cls, scales: Array, rank: int) -> "Metric":
        return cls(scales, np.zeros((rank, len(scales))), np.zeros(rank))

    def stretched(self, rows: Array) -> Array:
        return rows + (rows @ self.axes.T * self.gains) @ self.axes


class _Tree(NamedTuple):
    """It grows at its ``far`` leaf. ``drawn`` and ``log_weight`` are of the part being added."""

    far: Array
    drawn: Array
    log_weight: Array
    num_leaves: Array
    acceptance: Array
    # At each height, a subtree that awaits its sibling: its first, last and total momentum.
    stack: Array
    # Of the last subtree that was joined.
    height: Array
    is_over: Array


def transition(
    library: Library, potential: Callable[[Array], Any], metric: Metric, start: Array, limit: int
) -> Array:
    """``start`` has a position, slope and momentum, then the potential, step, depth and a seed.

    A leaf has a position and slope, the potential and Hamiltonian, and then a momentum and force in
    the metric's units. The result has the first four of the leaf drawn and of the last one, then
    the steps, their total acceptance, and whether the last diverged. No depth passes ``limit``.
    """
    (xp, loop, put), size = library, len(metric.scales)
    step, depth, seed = start[-3:]
    kept = 2 * size + 2
    moving = slice(kept, kept + size)

    def leaf(position: Array, energy: Array, slope: Array, momentum: Array, kick: Array) -> Array:
        force = -metric.stretched(metric.scales * slope)
        momentum = momentum + kick * force
        energies = xp.stack([energy, energy + (momentum * momentum).sum() / 2])
        return xp.concatenate([position, slope, energies, momentum, force])

    def grow(step: Array, tree: _Tree) -> _Tree:
        momentum = tree.far[moving] + step / 2 * tree.far[-size:]
        position = tree.far[:size] + step * metric.scales * metric.stretched(momentum)
        energy, slope = potential(position)
        far, index = leaf(position, energy, slope, momentum, step / 2), tree.num_leaves
        gain = first[kept - 1] - far[kept - 1]
        is_sound = (gain > -DIVERGENCE) & (gain < np.inf)
        log_weight = xp.logaddexp(tree.log_weight, gain)
        drawn = xp.where(is_chosen(3 * index, gain - log_weight), far[:kept], tree.drawn)
        acceptance = tree.acceptance + xp.where(is_sound, xp.exp(xp.minimum(gain, 0)), 0)
        # As in counting in binary, each trailing one of the index joins two subtrees.
        height, joined, is_over = loop(
            lambda state: ((index >> state[0]) % 2 == 1) & ~state[2],
            lambda state: (state[0] + 1, *_joined(xp, tree.stack[state[0]], state[1])),
            (0, xp.broadcast_to(far[moving], (3, size)), ~is_sound),
        )
        stack = put(tree.stack, height, joined)
        return _Tree(far, drawn, log_weight, index + 1, acceptance, stack, height, is_over)

    def double(state: tuple[_Tree, Array, Array]) -> tuple[_Tree, Array, Array]:
        old, near, step = state
        flips = is_chosen(3 * old.num_leaves + 1, np.log(0.5))
        near, far = xp.where(flips, old.far, near), xp.where(flips, near, old.far)
        step = xp.where(flips, -step, step)
        whole = xp.stack([near[moving], far[moving], old.stack[old.height, 2]])
        stack = put(old.stack, old.height, whole)
        new = loop(
            lambda tree: (tree.height <= old.height) & ~tree.is_over,
            lambda tree: grow(step, tree),
            old._replace(far=far, log_weight=-np.inf, stack=stack),
        )
        moves = is_chosen(3 * old.num_leaves + 2, new.log_weight - old.log_weight)
        drawn = xp.where(moves & (new.height > old.height), new.drawn, old.drawn)
        log_weight = xp.logaddexp(old.log_weight, new.log_weight)
        return new._replace(drawn=drawn, log_weight=log_weight), near, step

    def is_chosen(counter: Array, log_probability: Array) -> Array:
        return _uniform(seed.astype(np.uint64) + xp.uint64(counter)) < xp.exp(log_probability)

    position, slope, momentum = start[:-4].reshape(3, -1)
    first = leaf(position, start[-4], slope, momentum, 0.0)
    stack = xp.zeros((limit + 1, 3, size)) + momentum
    tree, *_ = loop(
        lambda state: (state[0].height < depth) & ~state[0].is_over,
        double,
        (_Tree(first, first[:kept], 0.0, 1, 0.0, stack, 0, np.False_), first, step),
    )
    counts = xp.asarray([tree.num_leaves - 1, tree.acceptance, tree.height == 0], dtype=float)
    return xp.concatenate([tree.drawn, tree.far[:kept], counts])


def _joined(xp: Any, old: Array, new: Array) -> tuple[Array, Array]:
    """Two neighbours as one subtree, and whether that turns back."""
    total = old[2] + new[2]
    # On a sphere the ends alone can meet again after whole orbits, so test across the seam too.
    seams = (old[0], new[0], old[2] + new[0]), (old[1], new[1], new[2] + old[1])
    spans = (old[0], new[1], total), *seams
    turns = reduce(xp.minimum, (end @ span for *ends, span in spans for end in ends)) <= 0
    return xp.stack([old[0], new[1], total]), turns


def _uniform(counter: Array) -> Array:
    """SplitMix64 (Steele, Lea and Flood 2014). JAX's own generator is slow to compile."""
    bits = counter * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return (bits >> np.uint64(11)) * 2.0**-53
