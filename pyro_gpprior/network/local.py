"""A block whose value at a point follows from its anchors and the nearest training rows.

A draw is Matheron's rule with a local solve. The farthest neighbours fade out before others take
their place, so that it is continuous (Rivoirard and Romary 2011, "Continuity for kriging with
moving neighborhood").
"""

from collections.abc import Callable, Mapping
from functools import cached_property

import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.functional import pad

from .._util.random import keyed_normal
from .anchors import AnchoredBlock
from .architecture import Setting
from .blocks import Block
from .chunks import Function, by_rows
from .wide import WideKernel

PRIOR_WIDTH = 256
_VALUES_AT_ONCE, _MOST_VALUES_KEPT = 2**20, 2**24


class LocalBlock:
    r""":math:`f(x) = v(x) w + a(x)^\top (t_N - V_N w - B_N b) + \sqrt{d(x)}\, \psi(x) \epsilon`.

    :math:`v` is the features of the ``anchors``. :math:`a` and :math:`d` are the kriging weights
    and variance of what those leave, from the ``neighbours`` nearest ``rows`` :math:`N`. The rows
    observe ``targets`` :math:`t` with a ``noise`` variance, and ``others`` is the design :math:`B`
    of all else that they read. :math:`\psi` is the kriging error of the ``prior`` network's
    features, at length one. The weights are :math:`w`, :math:`b`, a one and :math:`\epsilon`.
    """

    prior_width = 0

    def __init__(
        self,
        block: Block,
        state: Mapping[str, Tensor],
        setting: Setting,
        prior: Callable[[Tensor, Setting], Tensor],
    ) -> None:
        self.state, self.kernel, self.prior = state, WideKernel(block, setting), prior
        self.anchored = AnchoredBlock(block, state["anchors"])
        self.size = self.anchored.size + state["others"].shape[1] + 1 + PRIOR_WIDTH

    def features(self, x: Tensor, setting: Setting) -> Tensor:
        """The hyperparameters are held, so the ``setting`` is not read."""
        return self.among(x, int(self.state["neighbours"]))

    def among(self, x: Tensor, count: int) -> Tensor:
        """The features for this many neighbours."""
        count = min(count, len(self.state["rows"]) - 1)
        at_once = _VALUES_AT_ONCE // (count * (count + self.size))
        flat = x.double().reshape(-1, x.shape[-1])
        found = by_rows(lambda some: self._features(some, count), flat, at_once)
        return found.view(*x.shape[:-1], self.size)

    def function(self, setting: Setting, weight: Tensor, prior: Function | None) -> Function:
        return lambda x: self.features(x, setting) @ weight.double()

    def _features(self, x: Tensor, count: int) -> Tensor:
        kernel, width, z = self.kernel, self.anchored.size, self.kernel.coordinates(x)
        found = self._tree.query(z.detach().cpu().nan_to_num(0, 0, 0).numpy(), count + 1)[1]
        near = torch.from_numpy(found)
        rows, index = self._stored("rows", near, x), near[:, :-1]
        distances, rows = (kernel.coordinates(rows) - z[:, None]).square().sum(-1), rows[:, :-1]
        start, end = distances[:, 3 * count // 4, None], distances[:, -1:]
        faded = ((distances[:, :-1] - start) / (end - start).clamp_min(1e-300)).clamp(0, 1)
        own, theirs = self._plain(x), self._of_rows(index, x)
        gram, across = kernel(rows, rows), kernel(rows, x[:, None])[..., 0]
        variance, noise = kernel.variance(x), self._stored("noise", index, x)
        gap = (variance[:, None] + gram.diagonal(dim1=1, dim2=2) - 2 * across).clamp_min(0)
        scale = (1 - faded) * (noise * (1 - faded) ** 2 + (noise + gap / 2) * faded**2).rsqrt()
        known = theirs[..., :width]
        system = torch.baddbmm(gram, known, known.mT, alpha=-1) * scale[..., None] * scale[:, None]
        across = scale[..., None] * (across[..., None] - known @ own[:, :width, None])
        solved = torch.cholesky_solve(
            across, torch.linalg.cholesky(system + torch.eye(count).to(x))
        )
        left = variance - own[:, :width].square().sum(1) - (across * solved).sum((1, 2))
        fitted, prior = (own - ((scale[..., None] * solved).mT @ theirs)[:, 0]).split(
            [self.size - PRIOR_WIDTH, PRIOR_WIDTH], 1
        )
        # At an anchor both are only rounding, and the slope of their ratio would be anything.
        floor = 1e-8 * variance + 1e-300
        gain = ((left.clamp_min(0) + floor) / (prior.square().sum(1) + floor)).sqrt()
        return torch.cat([fitted, prior * gain[:, None]], 1)

    def _plain(self, x: Tensor) -> Tensor:
        """The features without any neighbour."""
        known = self.anchored.features(x, self.kernel.setting)
        prior = self.prior(x, self.kernel.setting) - known @ self._prior_at_anchors.to(x)
        return torch.cat([pad(known, (0, self.size - PRIOR_WIDTH - known.shape[1])), prior], 1)

    def _of_rows(self, index: Tensor, like: Tensor) -> Tensor:
        if len(self.state["rows"]) * self.size <= _MOST_VALUES_KEPT:
            return self._table.to(like)[index]
        distinct, places = index.unique(return_inverse=True)
        return self._noisy(distinct, like)[places]

    def _noisy(self, index: Tensor, like: Tensor) -> Tensor:
        """The features of some rows' noisy observations, less their targets."""
        features, start = self._plain(self._stored("rows", index, like)), self.anchored.size
        stored = self._stored("others", index, like), -self._stored("targets", index, like)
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
    def _tree(self) -> KDTree:
        z = self.kernel.coordinates(self.state["rows"]).cpu().numpy()
        return KDTree(z, leafsize=32, balanced_tree=False)

    @cached_property
    def _prior_at_anchors(self) -> Tensor:
        """As weights of their features."""
        z, setting = self.state["anchors"], self.kernel.setting
        root = self.anchored.root(self.kernel, z)
        return torch.linalg.solve_triangular(root, self.prior(z, setting), upper=False)
