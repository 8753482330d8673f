"""The basis that is one fixed, low-discrepancy draw of the hidden layer.

Stationary factors are drawn through their spectrum: each frequency gets a cosine and a sine unit,
so the draw is stationary too. Frequencies come from wider than the prior and are weighted back,
because the rare high ones decide how well the data can be fitted. With one or two inputs,
``quadrature.py`` lays them out far more evenly.
"""

import math
from collections.abc import Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from .._util.random import sobol_normal, sobol_uniform
from .architecture import Architecture, Setting
from .backend import backend_of, product, total
from .bases import Basis, Weights, factor_units
from .blocks import Block, Factor
from .quadrature import radial_quadrature
from .units import Unit

_MOST_COMBINATIONS = 10**6
_FEWEST_A_TASK = 8


class FrozenBasis(Basis):
    r"""Fourier features, :math:`\Phi_j(x) = \sqrt{s_j}\, (\cos \omega_j z(x), \sin \omega_j z(x))`.

    It has no weights of its own, so the function is Gaussian. The draw is in standard units, so
    every hyperparameter still rescales it exactly.
    """

    def __init__(self, architecture: Architecture, widths: tuple[int, ...], seed: int = 0) -> None:
        super().__init__(architecture, widths)
        self._blocks = [
            FrozenBlock(architecture, block, widths[index], seed * len(widths) + index)
            for index, block in enumerate(architecture.blocks)
        ]

    def blocks(
        self, x: Tensor, setting: Setting, weights: Weights
    ) -> Iterator[tuple[Tensor, Tensor]]:
        return (block.hidden(x, setting) for block in self._blocks)


class FrozenBlock:
    """One block of :class:`FrozenBasis`."""

    def __init__(self, architecture: Architecture, block: Block, width: int, seed: int) -> None:
        units = architecture.units
        changes_shape = any(f.unit in architecture.shaped for f in block.factors)
        self.block, self.width = block, width
        self.spectral = [f for f in block.factors if units[f.unit].is_spectral]
        self.direct = [f for f in block.factors if not units[f.unit].is_spectral]
        self.folded = len(block.factors) > 1
        if self.spectral and width < 2:
            raise ValueError("A frozen hidden layer pairs its units: give each block width >= 2.")
        count = width // 2 if self.spectral else width
        self.bias_sizes = [block.num_biases(factor, units) for factor in self.direct]
        direct_dim = sum(f.size for f in self.direct) + sum(self.bias_sizes)
        copies = self._copies(count)
        if not changes_shape and self._is_radial_in_a_plane(units, copies):
            self.terms, normal, self.importance = self._lay_out_spectrum(
                units, count // copies, seed
            )
        elif self.spectral:
            self.terms, normal, self.importance = self._draw_spectrum(
                units, count // copies, direct_dim, seed
            )
        else:
            normal = sobol_normal(count, direct_dim, seed)
        self.normal = normal.T.contiguous()
        if copies > 1:
            self._repeat_for_tasks(copies, count)
            return
        # A linear unit needs only unit variance. Signs have it, without the heavy tails that
        # products of Gaussians have, and Sobol points make them all but orthogonal.
        factors = (*self.spectral, *self.direct)
        parts = self.normal[: sum(f.size for f in factors)].split([f.size for f in factors])
        for factor, part in zip(factors, parts, strict=True):
            if type(units[factor.unit].activation) is nn.Identity:
                part.copy_(torch.where(part < 0, -1.0, 1.0))
        if block.has_tasks and not self.folded and count >= len(parts[0]):
            parts[0].copy_(_orthogonal(len(parts[0]), count, count))

    def hidden(self, x: Tensor, setting: Setting) -> tuple[Tensor, Tensor]:
        xp, (values, units), count = backend_of(x), setting, len(self.block.factors)
        sizes = [f.size for f in (*self.spectral, *self.direct)] + self.bias_sizes
        draws = xp.split(xp.cast(self.normal, x), sizes, 0)
        weights, biases = draws[len(self.spectral) : count], draws[count:]
        gain = self.block.amplitude(values, x)
        parts, gain = factor_units(self.direct, x, setting, weights, biases, gain)
        if not self.spectral:
            return product(parts), gain / math.sqrt(self.width)

        angles, share, totals = [], xp.cast(self.importance, x), []
        for factor, weight, term in zip(self.spectral, draws, self.terms, strict=False):
            unit, points, term = units[factor.unit], factor.points(x, values), xp.move(term, x)
            variances, rates = (xp.cast(v, x)[..., None, :] for v in self._spectrum(factor, unit))
            angles.append(
                points.z @ (weight * unit.scale("hidden_weight", x).mT * rates[..., term])
            )
            if points.phase is not None:
                angles.append(points.phase[..., None] * rates[..., term])
            share = share * variances[..., term]
            totals.append(variances.sum(-1)[..., None])
        share = product(totals) * share / share.sum(-1)[..., None]
        # A share that underflows would make the gradient of its root NaN.
        gain = gain * xp.sqrt(xp.clip(share, xp.finfo(share.dtype).tiny))
        waves = [product([wave, *parts]) for wave in xp.cos_and_sin(total(angles))]
        idle = self.width % 2
        hidden = xp.concatenate([*waves, waves[0][..., :idle]], -1)
        return hidden, xp.concatenate([gain, gain, xp.zeros_like(gain[..., :idle])], -1)

    def _spectrum(self, factor: Factor, unit: Unit) -> tuple[Tensor, Tensor]:
        """The variance and frequency of each of a factor's terms, ``(..., terms)``."""
        variance, frequency = unit.spectrum
        join = backend_of(frequency).join_columns
        if self.folded and factor.map.has_phase:
            # A product of waves has their difference in its spectrum as well as their sum.
            return join([variance, variance]) / 2, join([frequency, -frequency])
        if self.folded and unit.has_bias:
            constant = unit.values["output_bias"][..., None] ** 2
            return join([variance, constant]), join([frequency, 0 * constant])
        return variance, frequency

    def _copies(self, count: int) -> int:
        """Of each frequency: one for each weight of a factor of tasks, if that leaves enough."""
        if not (self.spectral and self.block.has_tasks and len(self.direct) == 1):
            return 1
        return size if count >= _FEWEST_A_TASK * (size := self.direct[0].size) else 1

    def _repeat_for_tasks(self, copies: int, count: int) -> None:
        drawn = len(self.importance)
        source = torch.arange(count) // copies
        is_used, source = source < drawn, source % drawn
        self.terms = tuple(term[source] for term in self.terms)
        self.importance = self.importance[source] * is_used
        frequencies = self.normal[: sum(f.size for f in self.spectral), source]
        bias = frequencies.new_zeros(1, count)
        self.normal = torch.cat([frequencies, _orthogonal(copies, count, copies), bias])

    def _is_radial_in_a_plane(self, units: Sequence[Unit], copies: int) -> bool:
        if len(self.spectral) != 1:
            return False
        if self.folded and (copies == 1 or units[self.spectral[0].unit].has_bias):
            return False
        return not self.spectral[0].map.has_phase and self.spectral[0].size <= 2

    def _lay_out_spectrum(
        self, units: Sequence[Unit], count: int, seed: int
    ) -> tuple[tuple[Tensor, ...], Tensor, Tensor]:
        """As :meth:`_draw_spectrum`, with every pair stated in the largest term's units."""
        (factor,) = self.spectral
        variances, frequencies = self._spectrum(factor, units[factor.unit])
        points, weights = radial_quadrature(variances, frequencies.abs(), factor.size, count, seed)
        term = variances.argmax()
        return (term.expand(count).clone(),), points / frequencies[term], weights

    def _draw_spectrum(
        self, units: Sequence[Unit], count: int, direct_dim: int, seed: int
    ) -> tuple[tuple[Tensor, ...], Tensor, Tensor]:
        """Each pair's term in every factor, its standard weights, and its importance weight."""
        spectra = [self._spectrum(factor, units[factor.unit]) for factor in self.spectral]
        shape = [len(variance) for variance, _ in spectra]
        if math.prod(shape) > _MOST_COMBINATIONS:
            raise ValueError(
                f"{self.block.label} multiplies too many kernels to freeze. "
                "Use freeze_hidden=False, or fewer factors."
            )
        # A term needs more units the larger and the rougher it is.
        need = reduce(torch.kron, [(v * (1 + o.abs())).sqrt() for v, o in spectra])
        edges = need.cumsum(0) / need.sum()
        chosen = torch.searchsorted(edges, (torch.arange(count).double() + 0.5) / count)

        dim = sum(factor.size for factor in self.spectral)
        widening = 1 + 0.75 / math.sqrt(max(dim / 2, 1)) if dim < 8 else 1 + 1.5 / dim
        normal, importance = [], []
        for stream, size in enumerate(chosen.unique(return_counts=True)[1].tolist()):
            uniform = sobol_uniform(size, dim + direct_dim, seed * 2**20 + stream)
            # An even grid on one axis is a far better quadrature. A shift near a quarter keeps a
            # frequency from meeting its negative, which would repeat its pair of units.
            uniform[:, 0] = (torch.arange(size) + 0.24 + 0.02 * uniform[0, 0]) / size
            draw = torch.special.ndtri(uniform)
            spread = widening if size >= 8 else 1.0
            importance.append(((1 - spread**2) / 2 * draw[:, :dim].square().sum(1)).softmax(0))
            draw[:, :dim] *= spread
            normal.append(draw)
        return torch.unravel_index(chosen, shape), torch.cat(normal), torch.cat(importance)


def _orthogonal(rows: int, count: int, period: int) -> Tensor:
    """Weights that make the covariance between tasks exact over each ``period`` of units."""
    turns = torch.arange(rows).outer(torch.arange(count)).double() / period
    return 2**0.5 * torch.cos(math.tau * turns - math.pi / 4)
