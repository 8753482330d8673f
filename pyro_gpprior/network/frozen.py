"""One fixed, low-discrepancy draw of a block's hidden layer.

Stationary factors are drawn through their spectrum: each frequency gets a cosine and a sine unit,
so the draw is stationary too. Frequencies come from wider than the prior and are weighted back,
because the rare high ones decide how well the data can be fitted. With one or two inputs,
``quadrature.py`` lays them out far more evenly.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._util.random import sobol_normal, sobol_uniform
from .blocks import Block, Factor, Values, factor_hidden
from .cosine_sum import cos_and_sin
from .quadrature import radial_quadrature
from .units import Unit

_MOST_COMBINATIONS = 10**6


class FrozenBlock:
    """The draw is in standard units, so every hyperparameter still rescales it exactly."""

    def __init__(
        self, block: Block, units: Sequence[Unit], width: int, seed: int, *, has_fixed_shape: bool
    ) -> None:
        self.block, self.width = block, width
        self.spectral = [f for f in block.factors if _is_spectral(units[f.unit])]
        self.direct = [f for f in block.factors if not _is_spectral(units[f.unit])]
        self.folded = len(block.factors) > 1
        if self.spectral and width < 2:
            raise ValueError("A frozen hidden layer pairs its units: give each block width >= 2.")
        count = width // 2 if self.spectral else width
        self.bias_sizes = [1 + (self.folded and units[f.unit].has_bias) for f in self.direct]
        direct_dim = sum(f.size for f in self.direct) + sum(self.bias_sizes)
        if has_fixed_shape and self._is_radial_in_a_plane():
            self.terms, normal, self.importance = self._lay_out_spectrum(units, count, seed)
        elif self.spectral:
            self.terms, normal, self.importance = self._draw_spectrum(
                units, count, direct_dim, seed
            )
        else:
            normal = sobol_normal(count, direct_dim, seed)
        self.normal = normal.T.contiguous()
        # A linear unit needs only unit variance. Signs have it, without the heavy tails that
        # products of Gaussians have, and Sobol points make them all but orthogonal.
        factors = (*self.spectral, *self.direct)
        parts = self.normal[: sum(f.size for f in factors)].split([f.size for f in factors])
        for factor, part in zip(factors, parts, strict=True):
            if type(units[factor.unit].activation) is nn.Identity:
                part.copy_(torch.where(part < 0, -1.0, 1.0))

    def hidden(self, x: Tensor, values: Values, units: Sequence[Unit]) -> tuple[Tensor, Tensor]:
        """As :meth:`Block.hidden`."""
        sizes = [f.size for f in (*self.spectral, *self.direct)] + self.bias_sizes
        draws = self.normal.to(x).split(sizes)
        weights, biases = draws[: len(self.block.factors)], draws[len(self.block.factors) :]
        gain, parts = self.block.amplitude(values, x), []
        for factor, w, b in zip(self.direct, weights[len(self.spectral) :], biases, strict=True):
            part, scale = factor_hidden(units[factor.unit], factor.points(x, values), w, b)
            parts.append(part)
            gain = gain * scale
        if not self.spectral:
            return math.prod(parts[1:], start=parts[0]), gain / math.sqrt(self.width)

        angle, share, variance = x.new_zeros(()), self.importance.to(x), x.new_ones(())
        for factor, weight, term in zip(self.spectral, weights, self.terms, strict=False):
            unit, points = units[factor.unit], factor.points(x, values)
            variances, frequencies = (v.to(x).unsqueeze(-2) for v in self._spectrum(factor, unit))
            term = term.to(x.device)
            scaled = weight * unit.scale("hidden_weight", x).mT * frequencies[..., term]
            angle = angle + points.z @ scaled
            if points.mean is not None:
                angle = angle + points.mean.unsqueeze(-1) * frequencies[..., term]
            share = share * variances[..., term]
            variance = variance * variances.sum(-1, keepdim=True)
        gain = gain * (variance * share / share.sum(-1, keepdim=True)).sqrt()
        waves = [math.prod(parts, start=wave) for wave in cos_and_sin(angle)]
        idle = self.width % 2
        hidden = torch.cat([*waves, waves[0][..., :idle]], -1)
        return hidden, torch.cat([gain, gain, torch.zeros_like(gain[..., :idle])], -1)

    def _spectrum(self, factor: Factor, unit: Unit) -> tuple[Tensor, Tensor]:
        """The variance and frequency of each of a factor's terms, ``(..., terms)``."""
        amplitude, frequency, _ = unit.terms
        variance = (unit.values["output_weight"].unsqueeze(-1) * amplitude).square() / 2
        if self.folded and factor.kind in ("cosine", "spectral"):
            # A product of waves has their difference in its spectrum as well as their sum.
            return torch.cat([variance, variance], -1) / 2, torch.cat([frequency, -frequency], -1)
        if self.folded and unit.has_bias:
            constant = unit.values["output_bias"].unsqueeze(-1).square()
            return torch.cat([variance, constant], -1), torch.cat([frequency, 0 * constant], -1)
        return variance, frequency

    def _is_radial_in_a_plane(self) -> bool:
        if self.folded or not self.spectral:
            return False
        return self.spectral[0].kind in ("scaled", "circle") and self.spectral[0].size <= 2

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
        needs = [(v * (1 + o.abs())).sqrt() for v, o in spectra]
        need = needs[0]
        for other in needs[1:]:
            need = torch.kron(need, other)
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


def _is_spectral(unit: Unit) -> bool:
    return unit.is_periodic and unit.is_global
