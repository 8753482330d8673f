"""The wide limit as a basis: a block's values at some rows, its anchors, say almost all of it."""

import math
from collections.abc import Callable, Sequence

import scipy
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary

from .._util.limits import MATRIX
from .._util.tracing import is_tracing
from .architecture import Setting
from .blocks import Block
from .chunks import Function
from .cosine_sum import is_transformed
from .wide import WideKernel

# As shares of the largest variance. The second serves where rounding defeats the first.
_JITTER, _SAFE_JITTER = 1e-11, 1e-8
# What the anchors may miss, over the noise's variance: in any row, and in all for each anchor.
# The posterior mean is then off by about a fiftieth of its standard deviation.
_MOST_IN_A_ROW, _MOST_AN_ANCHOR = 0.03, 0.01
_CANDIDATES, _ROWS_A_CODE, _MANY = 192, 64, 1000
# An update can afford to miss less.
MOST_IN_A_NEW_ROW = 1e-3
_MOST_ENTRIES_KEPT = 2**23
_FACTORS = WeakIdKeyDictionary()


class AnchoredBlock:
    r""":math:`f(x) = k(x, Z) L^{-\top} w + g(x) - k(x, Z) K^{-1} g(Z)`, with :math:`K = L L^\top`.

    Inference sees only :math:`w`. What the ``anchors`` :math:`Z` miss comes from a prior network
    :math:`g` (Matheron's rule), so a draw is a function, and far from them a draw of the prior.
    """

    def __init__(self, block: Block, anchors: Tensor) -> None:
        self.block, self.anchors, self.size = block, anchors, anchors.shape[-2]
        self._factor, self._features = _factor_of(block, anchors), _LastResult()
        # A line or a plane has a quadrature, which needs far fewer units than a random draw.
        is_small = sum(factor.size for factor in block.factors) <= 2
        self.prior_width = min(max(16 * self.size, 256), 2048) if is_small else 2048
        if block.has_tasks and len(block.factors) == 1:
            self.prior_width = block.factors[0].size  # That is exact.

    def features(self, x: Tensor, setting: Setting) -> Tensor:
        kernel, z = WideKernel(self.block, setting), self.anchors.to(x.device)

        def features() -> Tensor:
            root = self.root(kernel, z)
            if (index := self._places(x)) is not None:
                return root[..., index, :]
            across = kernel(x.double(), z)
            return torch.linalg.solve_triangular(root.mT, across, upper=True, left=False)

        is_small = x[..., 0].numel() * self.size <= _MOST_ENTRIES_KEPT
        return self._features((x, *setting.values.values()), features) if is_small else features()

    def function(self, setting: Setting, weight: Tensor, prior: Function | None) -> Function:
        if prior is None and not any(value.requires_grad for value in setting.values.values()):
            return lambda x: self.features(x, setting) @ weight.double()  # Likely kept.
        kernel, z = WideKernel(self.block, setting), self.anchors.to(weight.device)
        root, white = self.root(kernel, z), weight.double()
        if prior is not None:
            white = white - torch.linalg.solve_triangular(root, prior(z), upper=False)
        coefficients = torch.linalg.solve_triangular(root.mT, white, upper=True)

        def function(x: Tensor) -> Tensor:
            value = kernel(x := x.double(), z) @ coefficients
            return value if prior is None else value + prior(x)

        return function

    def extended(
        self, x: Tensor, setting: Setting, precision: Tensor, rows: float, most: float
    ) -> tuple["AnchoredBlock", float]:
        """With anchors for ``x`` too, and the most that a row misses, over its noise's variance.

        The old features stay as they are, so their weights keep their meaning. ``precision`` is
        ``(*settings, len(x))``, and the function has seen ``rows`` in all.
        """
        block, worst, size = self, 0.0, _CANDIDATES // 4 if len(precision) > 1 else _CANDIDATES
        for some, own in zip(x.split(size), precision.split(size, -1), strict=True):
            allowed = min(MOST_IN_A_NEW_ROW, _MOST_AN_ANCHOR * block.size / rows)
            block, missed = block._bordered(
                WideKernel(self.block, setting), some, own, allowed, most
            )
            worst = max(worst, missed)
        return block, worst

    def _places(self, x: Tensor) -> Tensor | None:
        """If there is an anchor for each of many rows, their features are rows of the factor."""
        if not (x.ndim == 2 and is_constant(x) and _MANY < self.size <= len(x) < 2 * self.size):
            return None
        distinct, index = x.double().unique(dim=0, return_inverse=True)
        return index if distinct.equal(self.anchors.to(x.device)) else None

    def _bordered(
        self, kernel: WideKernel, x: Tensor, precision: Tensor, allowed: float, most: float
    ) -> tuple["AnchoredBlock", float]:
        root = self.root(kernel, z := self.anchors.to(x.device))
        known, gram = self.features(x, kernel.setting), kernel(x, x)
        largest = torch.maximum(gram.amax((-2, -1)), root[..., 0, 0].square())
        jitter, kept = _JITTER * largest[..., None], list[int]()
        left = first = gram - known @ known.mT + jitter[..., None] * torch.eye(len(x)).to(x)
        while True:
            missed = precision * (left.diagonal(dim1=-2, dim2=-1) - 8 * jitter)
            missed = missed.flatten(0, -2).amax(0)
            if not missed.max() > allowed or self.size + len(kept) >= most:
                break
            kept.append(row := int(missed.argmax()))
            column = left[..., row] / left[..., row, row, None].maximum(jitter).sqrt()
            left = left - column[..., None] * column[..., None, :]
        if not kept:
            return self, float(missed.max())
        MATRIX.check((self.size + len(kept)) ** 2, "The anchors' covariance", "Fit the rows again.")
        block = AnchoredBlock(self.block, torch.cat([z, x[kept]]))
        corner, failed = torch.linalg.cholesky_ex(first[..., kept, :][..., kept])
        if not failed.any():
            bordered = pad(root.mT, (0, len(kept), 0, len(kept))).mT  # A factor lies by columns.
            bordered[..., self.size :, :] = torch.cat([known[..., kept, :], corner], -1)
            block._factor = _LastResult()  # Its rounding must not reach a prediction.
            block._factor((block.anchors, *kernel.setting.values.values()), lambda: bordered)
        return block, float(missed.max())

    def root(self, kernel: WideKernel, z: Tensor) -> Tensor:
        """:math:`L`, for its anchors ``z``."""
        return self._factor((z, *kernel.setting.values.values()), lambda: root_of(kernel, z))


class _LastResult:
    """Spares the work while its inputs stay the same, as fixed hyperparameters do."""

    def __init__(self) -> None:
        self.inputs: Sequence[Tensor] = ()

    def __call__(self, inputs: Sequence[Tensor], compute: Callable[[], Tensor]) -> Tensor:
        if is_tracing() or any(one.requires_grad for one in inputs):
            return compute()
        pairs = zip(inputs, self.inputs, strict=True)
        same = ((a.device, a.dtype) == (b.device, b.dtype) and a.equal(b) for a, b in pairs)
        if not (self.inputs and all(same)):
            self.inputs = ()
            self.result, self.inputs = compute(), [one.clone() for one in inputs]
        return self.result

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _LastResult, ()


def _factor_of(block: Block, anchors: Tensor) -> _LastResult:
    """A fit and each kind of prediction have a block of their own, on the same anchors."""
    if anchors not in _FACTORS or _FACTORS[anchors][0] is not block:
        _FACTORS[anchors] = block, _LastResult()
    return _FACTORS[anchors][1]


@torch.no_grad()
def choose_anchors(
    kernel: WideKernel,
    x: Tensor,
    precision: Tensor,
    most: int,
    start: Tensor | None = None,
    repeats: float = 1.0,
) -> tuple[Tensor, float]:
    """Rows of ``x`` by randomly pivoted Cholesky, and what they miss over what they may.

    ``precision`` is what each row says of the function, as one over a noise variance, and each
    stands for ``repeats`` rows. They are added to the anchors ``start``, up to ``most`` in all.
    """
    if start is not None and len(start) > len(x) / 2 and torch.equal(start, x.unique(dim=0)):
        return start, 0.0
    if repeats > 1:
        x, precision = _with_rare_codes(kernel.block, x, precision)
    variance = kernel.variance(x)
    largest = variance.max().clamp_min(torch.finfo(x.dtype).tiny ** 0.5)
    precision = precision.clamp_min(1 / largest)
    anchors = x[:0] if start is None else start
    factor = x.new_empty(max(min(most, len(x) + len(anchors)), len(anchors)), len(x))
    if len(anchors):
        factor[: len(anchors)] = AnchoredBlock(kernel.block, anchors).features(x, kernel.setting).T
    left = variance - factor[: len(anchors)].square().sum(0)
    generator = torch.Generator().manual_seed(0)
    while True:
        missed, count = precision * (left - 8 * _JITTER * largest).clamp_min(0), len(anchors)
        allowed = min(_MOST_IN_A_ROW, _MOST_AN_ANCHOR * max(count, 1) / (repeats * len(x)))
        in_all = repeats * missed.sum() / (_MOST_AN_ANCHOR * max(count, 1))
        excess = float(torch.maximum(missed.max() / _MOST_IN_A_ROW, in_all))
        if not excess > 1 or count >= len(factor):
            return (anchors if count else x[:1]), excess
        if 0.6 * len(x) < count and len(every := torch.cat([anchors, x]).unique(dim=0)) <= min(
            most, len(x)
        ):
            return every, 0.0  # Finding the few to leave out would cost more.
        odds = missed.cpu() * (missed.cpu() > allowed / 2)
        rows = torch.multinomial(odds, min(_CANDIDATES, int((odds > 0).sum())), generator=generator)
        known, scale = factor[:count], precision[rows].sqrt()
        block = scale[:, None] * (kernel(x[rows], x[rows]) - known[:, rows].T @ known[:, rows])
        block = (block * scale).cpu()
        # Pivots within a few times the largest are nearly as good as greedy ones.
        root, order, rank, _ = scipy.linalg.lapack.dpstrf(
            block, lower=1, tol=float(block.diagonal().max()) / 8
        )
        rank = min(max(rank, 1), len(factor) - count)
        kept = torch.from_numpy(order[:rank] - 1).long()
        root = torch.from_numpy(root[:rank, :rank]).to(x).tril() / scale[kept, None]
        across = kernel(x[rows[kept]], x) - known[:, rows[kept]].T @ known
        new = factor[count : count + rank] = torch.linalg.solve_triangular(
            root, across, upper=False
        )
        left, anchors = left - new.square().sum(0), torch.cat([anchors, x[rows[kept]]])


def _with_rare_codes(block: Block, x: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
    """A category that a sample has few rows of, or none, may be anywhere in the other rows."""
    for column, count in block.codes.items():
        wanted = min(_ROWS_A_CODE, len(x) // count + 1)
        lacking = (wanted - x[:, column].round().long().bincount(minlength=count)).clamp_min(0)
        codes = torch.repeat_interleave(lacking)
        rows = torch.randint(len(x), codes.shape, generator=torch.Generator().manual_seed(0))
        copies = x[rows]
        copies[:, column] = codes
        x, precision = torch.cat([x, copies]), torch.cat([precision, precision[rows]])
    return x, precision


def is_constant(x: Tensor) -> bool:
    """Whether only the values at these inputs are wanted, and no derivative or graph."""
    return not (x.requires_grad or is_transformed(x) or is_tracing())


def root_of(kernel: WideKernel, z: Tensor) -> Tensor:
    gram = kernel(z, z)
    diagonal = gram.diagonal(dim1=-2, dim2=-1)

    def jittered(share: Tensor | float) -> Tensor:
        # A block with no variance at all has no features, and must still factor.
        jitter = share * diagonal.amax(-1, keepdim=True) + math.sqrt(torch.finfo(z.dtype).tiny)
        return gram.diagonal_scatter(diagonal + jitter, dim1=-2, dim2=-1)

    root, failed = torch.linalg.cholesky_ex(jittered(_JITTER))
    if is_tracing():  # A graph has no branches.
        share = torch.where(failed[..., None] > 0, gram.new_tensor(_SAFE_JITTER), _JITTER)
        return torch.linalg.cholesky(jittered(share))
    return torch.linalg.cholesky(jittered(_SAFE_JITTER)) if failed.any() else root
