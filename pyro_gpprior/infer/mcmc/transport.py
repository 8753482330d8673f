r"""A cheap map from standard normal noise to nearly the Gaussian latents' conditional.

The precision is factored once, at the other latents' mode. As they move, the design is taken to be
the mode's times a matrix :math:`M`. That is dense for a layer whose features change, and its few
weights are conditioned anew. For each other weight it is a factor, which gives that weight the
partial non-centring of Papaspiliopoulos, Roberts and Sköld (2007), "A general framework for the
parametrization of hierarchical models". No step reads all the rows.
"""

from dataclasses import replace

import scipy
import torch
from torch import Tensor
from torch.linalg import solve_triangular

from ...gaussian.solver import PseudoLikelihood, cholesky
from ...latent.model import Point
from ...latent.terms import Terms
from .. import budget
from ..nested.mode import Mode
from ..nested.plug_in import PlugIn

# The steps that find a centre, and the sds beyond which its path bends no further.
_DESCENTS, _REACH = 4, 4.0


class Transport:
    """The smallest other terms are conditioned anew too, up to ``most`` weights in all.

    It is fitted one sd to either side of the mode along each axis. The change of shape that it
    misses there ties the other latents to the noise, and slows them by about ``slowdown``.
    """

    @torch.no_grad()
    def __init__(self, mode: Mode, terms: Terms, pseudo: PseudoLikelihood, most: float) -> None:
        model, fixed = terms.model, PlugIn.at(mode, terms, pseudo)
        self._terms, self._pseudo, self._factor = terms, pseudo, fixed.factor
        self._mean, self._theta, self._axes = fixed.mean[0], mode.theta, list(mode.search.axes)
        self._sds = mode.search.posterior_covariance(mode.here).diagonal().sqrt()
        self._layers, self.slowdown, point = [], 1.0, model.at(mode.theta[None])
        every = torch.arange(terms.size, device=self._mean.device)
        dense, left = every[:0], {name: terms.own(every, name) for name in terms.shapes}
        for name, call in {one.layer: i for i, one in enumerate(model.calls)}.items():
            is_moving = any(v.constant is None for v in model.structure.inputs[call].values())
            levels, width = terms.shapes[name]
            if is_moving and levels == 1 and (len(dense) + width) ** 3 <= budget.WHITENING:
                basis = self._features(point, call, slice(None))
                pivots = torch.from_numpy(
                    scipy.linalg.qr(basis.T.cpu(), mode="r", pivoting=True)[1][:width]
                )
                rows = torch.cat([pivots, torch.linspace(0, len(basis) - 1, len(pivots)).long()])
                self._layers.append((call, rows, basis[rows], basis[rows].pinverse(1e-6)))
                dense = torch.cat([dense, left.pop(name)])
        is_scaled = ~torch.isin(every, dense)
        for own in sorted(left.values(), key=len):
            dense = torch.cat([dense, own]) if len(dense) + len(own) <= most else dense
        covariance = self._factor.covariance_with(dense)
        self._dense, self._precision = dense, covariance[dense].inverse()
        self._regression = covariance @ self._precision
        self._gram = self._diagonal(point).index_fill(0, dense, 0)
        self._rates, self._slopes, self._bends = self._mean.new_zeros(3, len(self._sds), terms.size)
        for i, axis in enumerate(self._axes):
            step = self._sds[i] * (torch.arange(len(mode.theta)) == axis)
            ends = [model.at(mode.theta[None] + sign * step) for sign in (1, -1)]
            up, down = map(self._diagonal, ends)
            self._rates[i] = is_scaled * (up / down).log().nan_to_num(0, 0, 0) / 4
            up, down = (self._centre(end).nan_to_num(0, 0, 0) for end in ends)
            self._slopes[i], self._bends[i] = (up - down) / 2, (up + down) / 2

    def __call__(self, point: Point, white: Tensor) -> tuple[Tensor, Tensor]:
        """The weights, and the log Jacobian."""
        steps = ((point.theta[0] - self._theta)[self._axes] / self._sds).to(self._mean)
        bends = steps.square() * (_REACH**2 + 1) / (_REACH**2 + steps.square())
        white = white.to(steps) + steps @ self._slopes + bends @ self._bends
        mean, noise = self._mean, self._factor.deviations(white[None, :, None]).flatten()
        dense, precision, ratios = self._dense, self._precision, (steps @ self._rates).exp()
        variances = (1 + self._gram) / (1 + self._gram * ratios.square())
        log_jacobian = variances.log().sum() / 2 - self._factor.half_log_det[0]
        if not len(dense):
            return ratios * variances * mean + variances.sqrt() * noise, log_jacobian
        changes = [to @ (self._features(point, c, rows) - old) for c, rows, old, to in self._layers]
        rest, identity = len(dense) - sum(map(len, changes)), torch.eye(len(dense)).to(mean)
        mixing = ratios[dense].diag() + torch.block_diag(*changes, mean.new_zeros(rest, rest))
        old, new = map(cholesky, (precision, identity + mixing.T @ (precision - identity) @ mixing))
        own = solve_triangular(new, (precision @ mean[dense] @ mixing)[:, None], upper=False)
        own = solve_triangular(new.T, own + (noise[dense] @ old)[:, None], upper=True)[:, 0]
        mean = mean + self._regression @ (mixing @ own - mean[dense])
        noise = noise - self._regression @ noise[dense]
        weights = (ratios * variances * mean + variances.sqrt() * noise).index_put((dense,), own)
        return weights, log_jacobian + (old.diagonal() / new.diagonal()).log().sum()

    def _features(self, point: Point, call: int, rows: Tensor | slice) -> Tensor:
        model = self._terms.model
        network = model.joint.layers[model.calls[call].layer].network
        x, setting, hidden = model.setting(point, call, 0)
        features = network.features(x.flatten(0, -2)[rows], network.basis.setting(setting), hidden)
        return features.flatten(0, -2)

    def _diagonal(self, point: Point) -> Tensor:
        """Of the rows' precision in the weights."""
        design, precision = self._terms.design(point), self._pseudo.precision.diagonal(0, 2, 3)
        squares = replace(design, values=[one.square() for one in design.values])
        return squares.transposed(precision[..., None]).flatten() + 1e-12

    @torch.enable_grad()
    def _centre(self, point: Point) -> Tensor:
        """The noise that gives the conditional's mean there, by steepest descent."""
        design, pseudo = self._terms.design(point), self._pseudo

        def slope_at(white: Tensor) -> Tensor:
            weights = self(point, white := white.detach().requires_grad_())[0]
            predictors = design.predictors(weights[None])
            fit = (predictors * (pseudo.shift + pseudo.gradient(predictors))).sum()
            return torch.autograd.grad((weights @ weights - fit) / 2, white)[0]

        slope = slope_at(white := torch.zeros_like(self._mean))
        error = slope_at(probe := torch.randn_like(white)) - slope - probe
        self.slowdown = max(self.slowdown, 1 + float((error @ error).nan_to_num(torch.inf)) / 2)
        for _ in range(_DESCENTS):
            if slope.norm() > 1e-3:
                change = slope - slope_at(white - slope)
                rate = slope @ slope / (slope @ change)
                white, slope = white - rate * slope, slope - rate * change
        return white
