"""Blocks whose value at a point follows from their anchors and the nearest training rows.

A draw is Matheron's rule with a local solve. The farthest neighbours fade out before others take
their place, so that it is continuous (Rivoirard and Romary 2011, "Continuity for kriging with
moving neighborhood").
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import scipy
import torch
from torch import Tensor
from torch.nn.functional import pad

from .._util.random import keyed_normal
from .anchors import AnchoredBlock
from .architecture import Setting
from .chunks import Function, by_rows
from .wide import WideKernel, WideSum

PRIOR_WIDTH = 256
ROW_STATE = "rows", "others", "targets", "noise", "spans"
_VALUES_AT_ONCE, _MOST_VALUES_KEPT = 2**20, 2**24


class LocalBlock:
    """The share of one ``member`` of the blocks. Each output has features of its own in turn.

    So has each group. A group that was not fitted has only a prior network, of ``prior_width``.
    """

    def __init__(
        self, outputs: Sequence["Kriging"], member: int, count: int, prior_width: int
    ) -> None:
        self.outputs, self.member, self.count, self.prior_width = (
            outputs,
            member,
            count,
            prior_width,
        )
        self.size = sum(output.size for output in outputs)

    def features(self, x: Tensor, setting: Setting) -> Tensor:
        """The hyperparameters are held, so the ``setting`` is not read."""
        return torch.cat([one.among(x, self.count)[self.member] for one in self.outputs], -1)

    def function(self, setting: Setting, weight: Tensor, prior: Function | None) -> Function:
        return lambda x: self.features(x, setting) @ weight.double() + (prior(x) if prior else 0)


class Kriging:
    r""":math:`f(x) = v(x) w + a(x)^\top (t_N - V_N w - B_N b) + \sqrt{d(x)}\, \psi(x) \epsilon`.

    :math:`v` is the features of the ``anchored`` blocks. :math:`a` and :math:`d` are the kriging
    weights and variance of what those leave, from the nearest ``rows`` :math:`N` of the ``state``.
    Those observe ``targets`` :math:`t` with a ``noise`` variance, and ``others`` is the design
    :math:`B` of all else that they read. :math:`\psi` is the kriging error of the features of the
    ``priors``, at length one. The weights are :math:`w`, :math:`b`, a one and :math:`\epsilon`.

    Effects of many levels add a sparse part to :math:`B`, whose weights come first. A row has the
    ``entries`` within its ``spans``, at those ``levels``.

    With a ``narrowing``, it ``is_dual``. The mean is then :math:`k(x, X) t` over all the rows, and
    :math:`w` and :math:`b` are about their own means. All the rows leave less than a few do, so
    :math:`d`, as a share of the prior's variance, is taken to that power.
    """

    def __init__(
        self,
        anchored: Sequence[AnchoredBlock],
        priors: Sequence[Callable[[Tensor, Setting], Tensor]],
        setting: Setting,
        state: Mapping[str, Tensor],
        narrowing: Tensor | None,
    ) -> None:
        self.narrowing, self.is_dual = narrowing, narrowing is not None
        self.anchored, self.priors, self.setting, self.state = anchored, priors, setting, state
        self.kernel = WideSum([WideKernel(one.block, setting) for one in anchored])
        self.width = sum(one.size for one in anchored)
        self._dense = self.width + state["others"].shape[1] + 1 + PRIOR_WIDTH
        self.size = self._dense + int(state.get("level_count", 0))

    def among(self, x: Tensor, count: int) -> Tensor:
        """``(blocks, ..., rows, size)``: the features for this many neighbours."""
        flat, count = x.double().reshape(-1, x.shape[-1]), min(count, len(self.state["rows"]) - 1)
        if count < 1:
            return pad(self._plain(flat), (self.size - self._dense, 0)).unflatten(1, x.shape[:-1])
        at_once = _VALUES_AT_ONCE // (count * (count + self._dense))
        found = by_rows(lambda some: self._features(some, count), flat, at_once)
        if self.is_dual:
            place = torch.arange(self.size, device=x.device) == self.size - PRIOR_WIDTH - 1
            found = found + place * by_rows(
                self._mean, flat, _VALUES_AT_ONCE // len(self.state["rows"])
            )
        return found.unflatten(1, x.shape[:-1])

    def _mean(self, x: Tensor) -> Tensor:
        rows, dual = (self.state[name].to(x) for name in ("rows", "targets"))
        return torch.stack([kernel(x, rows) @ dual[:, None] for kernel in self.kernel.parts])

    def _features(self, x: Tensor, count: int) -> Tensor:
        kernel, width, z = self.kernel, self.width, self.kernel.coordinates(x)
        found = self._tree.query(z.detach().cpu().nan_to_num(0, 0, 0).numpy(), count + 1)[1]
        near = torch.from_numpy(found)
        rows, index = self._stored("rows", near, x), near[:, :-1]
        distances, rows = (kernel.coordinates(rows) - z[:, None]).square().sum(-1), rows[:, :-1]
        start, end = distances[:, 3 * count // 4, None], distances[:, -1:]
        faded = ((distances[:, :-1] - start) / (end - start).clamp_min(1e-300)).clamp(0, 1)
        own, theirs = self._plain(x), self._of_rows(index, x)
        gram, across = kernel(rows, rows), torch.cat([k(rows, x[:, None]) for k in kernel.parts], 2)
        variance, noise = kernel.variance(x), self._stored("noise", index, x)
        gap = (variance[:, None] + gram.diagonal(dim1=1, dim2=2) - 2 * across.sum(2)).clamp_min(0)
        scale = (1 - faded) * (noise * (1 - faded) ** 2 + (noise + gap / 2) * faded**2).rsqrt()
        known = theirs[..., :width]
        system = torch.baddbmm(gram, known, known.mT, alpha=-1) * scale[..., None] * scale[:, None]
        across = scale[..., None] * (across - known @ own[..., :width].permute(1, 2, 0))
        solved = torch.cholesky_solve(
            across, torch.linalg.cholesky(system + torch.eye(count).to(x))
        )
        left = variance - own[..., :width].square().sum((0, 2))
        left = left - (across.sum(2) * solved.sum(2)).sum(1)
        if self.narrowing is not None:
            left = variance * (left / variance).clamp_min(1e-300) ** float(self.narrowing)
        features = own - ((weights := scale[..., None] * solved).mT @ theirs).transpose(0, 1)
        fitted, prior = features.split([self._dense - PRIOR_WIDTH, PRIOR_WIDTH], 2)
        # At an anchor both are only rounding, and the slope of their ratio would be anything.
        floor = 1e-8 * variance + 1e-300
        gain = ((left.clamp_min(0) + floor) / (prior.sum(0).square().sum(1) + floor)).sqrt()
        levels = [-self._of_levels(index, weights)] if "levels" in self.state else []
        return torch.cat([*levels, fitted, prior * gain[:, None]], 2)

    def _of_levels(self, index: Tensor, weights: Tensor) -> Tensor:
        """``(blocks, rows, levels)``, from the neighbours' ``(rows, count, blocks)`` weights."""
        starts, ends = self.state["spans"][index.flatten()].cpu().T
        owners, size = torch.repeat_interleave(ends - starts), self.size - self._dense
        own = torch.arange(len(owners)) + (ends - (ends - starts).cumsum(0))[owners]
        places = owners // index.shape[1] * size + self.state["levels"][own].cpu()
        terms = weights.flatten(0, 1)[owners] * self._stored("entries", own, weights)[:, None]
        total = weights.new_zeros(len(index) * size, weights.shape[2])
        return total.index_add(0, places.to(weights.device), terms).T.unflatten(1, (-1, size))

    def _plain(self, x: Tensor) -> Tensor:
        """Each block's features without any neighbour."""
        parts, start = [], 0
        for index, anchored in enumerate(self.anchored):
            known = anchored.features(x, self.setting)
            prior = self._prior(index, x) - known @ self._prior_at_anchors[index].to(x)
            before, start = start, start + anchored.size
            parts.append(
                torch.cat([pad(known, (before, self._dense - PRIOR_WIDTH - start)), prior], 1)
            )
        return torch.stack(parts)

    def _prior(self, index: int, x: Tensor) -> Tensor:
        """Random signs make the blocks' priors all but independent, on the same weights."""
        features = self.priors[index](x, self.setting)
        signs = keyed_normal(torch.tensor(index), torch.zeros(1).long(), PRIOR_WIDTH).sign()
        return features * signs.to(x) if index else features

    def _of_rows(self, index: Tensor, like: Tensor) -> Tensor:
        if len(self.state["rows"]) * self._dense <= _MOST_VALUES_KEPT:
            return self._table.to(like)[index]
        distinct, places = index.unique(return_inverse=True)
        return self._noisy(distinct, like)[places]

    def _noisy(self, index: Tensor, like: Tensor) -> Tensor:
        """The features of some rows' noisy observations, less their targets."""
        features, start = self._plain(self._stored("rows", index, like)).sum(0), self.width
        targets = self._stored("targets", index, like) * (not self.is_dual)
        stored = self._stored("others", index, like), -targets
        features[:, start:-PRIOR_WIDTH] = torch.column_stack(stored)
        noise = keyed_normal(torch.tensor(0), index, PRIOR_WIDTH).to(like)
        scale = (self._stored("noise", index, like) / PRIOR_WIDTH).sqrt()
        features[:, -PRIOR_WIDTH:].addcmul_(noise, scale[:, None])
        return features

    def _stored(self, name: str, index: Tensor, like: Tensor) -> Tensor:
        return self.state[name][index].to(like)

    @cached_property
    def _table(self) -> Tensor:
        rows = self.state["rows"]
        return torch.cat([self._noisy(some, rows) for some in torch.arange(len(rows)).split(2048)])

    @cached_property
    def _tree(self) -> "scipy.spatial.KDTree":
        z = self.kernel.coordinates(self.state["rows"]).cpu().numpy()
        return scipy.spatial.KDTree(z, leafsize=32, balanced_tree=False)

    @cached_property
    def _prior_at_anchors(self) -> list[Tensor]:
        """As weights of their features."""
        pairs = zip(self.anchored, self.kernel.parts, strict=True)
        return [
            torch.linalg.solve_triangular(
                one.root(kernel, one.anchors), self._prior(index, one.anchors), upper=False
            )
            for index, (one, kernel) in enumerate(pairs)
        ]
