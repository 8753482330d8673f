"""The layer for a table: its kernel, and the priors of its hyperparameters."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, cast

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from gpytorch import kernels as gk
from sklearn.ensemble import ExtraTreesRegressor
from torch import Tensor

from .._util.users_kernels import set_past_constraint, working_copy
from ..nn.layer import GPPriorBNN
from ..nn.tags import AT_MODE, Role, Tag, Tagging
from ..prior.learned import LearnedPrior
from ..transfer.api import transfer_prior
from .features import Encoding

# The features that always get a lengthscale each, and the rows that pay for one more.
_FEW_FEATURES, _ROWS_A_FEATURE = 16, 5
_ROWS_A_PICK, _MOST_ROWS_SCREENED = 25, 2000
# The sd of a hyperparameter's logarithm. A period that the user gave is known well.
_VAGUE, _OF_A_PERIOD = 1.0, 0.02


class TableFunction:
    """A layer of width ``"auto"``. Its last inputs have the lengthscales that ``ties`` name."""

    def __init__(self, layer: GPPriorBNN, name: str, ties: Sequence[int], typical: Tensor) -> None:
        self.layer, self.name, self.ties, self.typical = layer, name, list(ties), typical
        scales = [key for key in layer.prior.hyperparameters if key.startswith("lengthscale")]
        self.tied = scales[-1] if self.ties else None

    def __call__(self, x: Tensor) -> Tensor:
        if self.tied is None:
            return self.layer(x)
        site, hint = f"{self.name}.lengthscales", cast(Any, {AT_MODE: True})
        prior = dist.LogNormal(self.typical.log().expand(max(self.ties) + 1), _VAGUE)
        # As the layer's own, they get the search's shorter starts.
        with Tagging(site, Tag(self.name, Role.INPUT_SCALE), lambda names: None):
            lengthscales = pyro.sample(site, prior.to_event(1), infer=hint)
        return self.layer(x, **{self.tied: lengthscales[..., self.ties]})


class Functions:
    """Builds the functions of one table, with up to ``most`` lengthscales each."""

    def __init__(
        self, kernel: Any, encoding: Encoding, x: Tensor, y: np.ndarray, most: int
    ) -> None:
        own = 0 if kernel is None else encoding.stand_ins.shape[1]
        owners, self.dtype = encoding.owners[own:] - own, x.dtype
        self.ties = _ties(owners, x[:, own:].numpy(), y, most).tolist()
        self.typical = x.new_tensor(math.sqrt(len(set(owners)) or 1))
        if kernel is None:
            self.prior, self.spreads = _default_prior(len(owners)), {"outputscale": _VAGUE}
        else:
            units = torch.tensor([one.unit for one in encoding.features[:own]], dtype=torch.float64)
            self.prior = _users_prior(kernel, units, x)
            self.spreads = _spreads(kernel, self.prior)

    def build(self, name: str, variance: float = 1.0, outputs: int | None = None) -> TableFunction:
        """``variance`` is a factor on the kernel's."""
        layer = GPPriorBNN(self.prior, "auto", name=name, output_dim=outputs)
        for key, spread in self.spreads.items():
            median = self.prior.hyperparameters[key].clamp_min(1e-3)
            factor = variance if key.startswith("outputscale") else 1
            setattr(layer, key, dist.LogNormal((factor * median).log(), spread))
        return TableFunction(layer.to(self.dtype), name, self.ties, self.typical)


def _ties(owners: np.ndarray, x: np.ndarray, y: np.ndarray, most: int) -> np.ndarray:
    """Each input's lengthscale. Of too many features, those that trees use little share one."""
    if len(set(owners)) <= min(most, max(_FEW_FEATURES, len(x) // _ROWS_A_FEATURE)):
        return owners
    size = min(len(x), _MOST_ROWS_SCREENED)
    trees = ExtraTreesRegressor(
        30, min_samples_leaf=3, bootstrap=True, max_samples=size, random_state=0
    )
    use, by_chance = (
        np.bincount(owners, trees.fit(x, targets).feature_importances_)
        for targets in (y, np.random.default_rng(0).permutation(y))
    )
    # A feature that was picked for its luck would keep it, and narrow the intervals.
    count = max((use > by_chance.max()).sum(), len(x) // _ROWS_A_PICK)
    return (-use).argsort(kind="stable").argsort().clip(max=min(count, most - 1))[owners]


def _matern(size: int, **options: Any) -> gk.Kernel:
    kernel = gk.MaternKernel(nu=1.5, ard_num_dims=size, **options).double()
    kernel.lengthscale = math.sqrt(size)
    return kernel


@lru_cache(32)
def _default_prior(size: int) -> LearnedPrior:
    """It is stationary, so one transfer serves every table with that many inputs."""
    return transfer_prior(_matern(size), (-2, 2), input_dim=size, disable_progbar=True)


def _users_prior(kernel: Any, units: Tensor, x: Tensor) -> LearnedPrior:
    """Their kernel on the columns, times the default one on the inputs that follow those."""
    kernel, own, size = working_copy(kernel), len(units), x.shape[1]
    _convert_periods(kernel, units)
    if size > own:
        kernel = gk.AdditiveKernel(kernel)
        kernel.active_dims = torch.arange(own)
        kernel = gk.ProductKernel(kernel, _matern(size - own, active_dims=range(own, size)))
    domain = x.amin(0).clamp_max(-1), x.amax(0).clamp_min(1)
    return transfer_prior(kernel, domain, disable_progbar=True)


def _convert_periods(kernel: Any, units: Tensor) -> None:
    """From the columns' own units, in place. A kernel that is used twice is converted once."""
    for part, own in dict(_parts(kernel, units)).items():
        if isinstance(part, gk.IndexKernel | gk.MultitaskKernel):
            raise ValueError(
                f"The estimator takes no {type(part).__name__}. Give that column a categorical "
                "dtype, and it is added to your kernel."
            )
        if not (hasattr(part, "raw_period_length") and part.raw_period_length.any()):
            continue
        if part.period_length.numel() != len(own):
            raise ValueError(
                f"{type(part).__name__} needs a period_length for each of the {len(own)} columns "
                "that it reads. Set active_dims or ard_num_dims."
            )
        set_past_constraint(part, "period_length", part.period_length / own)


def _parts(kernel: Any, units: Tensor, *, selects: bool = True) -> Iterator[tuple[Any, Tensor]]:
    """Each with the units of the columns that it reads."""
    if selects and kernel.active_dims is not None:
        if kernel.active_dims.max() >= len(units):
            raise ValueError(
                f"The kernel has active_dims={kernel.active_dims.tolist()}, but X has only "
                f"{len(units)} column(s)."
            )
        units = units[kernel.active_dims.reshape(-1)]
    yield kernel, units
    for part in getattr(kernel, "kernels", ()):
        yield from _parts(part, units)
    if isinstance(kernel, gk.ScaleKernel):
        yield from _parts(kernel.base_kernel, units, selects=False)


def _spreads(kernel: Any, prior: LearnedPrior) -> dict[str, float]:
    """By the hyperparameters to infer. Repeats of a name are numbered in the modules' order."""
    raw = defaultdict(list)
    for name, value in kernel.named_parameters():
        raw[name.rpartition("raw_")[2]].append(value)
    raw["outputscale"] = raw["outputscale"] or [torch.zeros((), requires_grad=True)]
    spreads = {}
    for key in prior.hyperparameters:
        name = key.rstrip("0123456789").removesuffix("_")
        if raw[name] and (value := raw[name].pop(0)).requires_grad:
            spreads[key] = _OF_A_PERIOD if name == "period_length" and value.any() else _VAGUE
    return spreads
