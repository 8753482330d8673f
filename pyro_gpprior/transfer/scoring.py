"""Score a fitted network against its target, on fresh points."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._util.users_kernels import KernelFailed
from .._util.warnings import PriorWarning, warn
from ..network.architecture import Architecture, Setting
from ..network.blocks import Factor
from ..network.units import Unit
from ..prior.registry import class_name
from ..prior.report import BlockReport, Report
from .domain import Domain
from .losses import kl_per_row, relative_error, squared_wasserstein
from .targets import Target

_NUM_POINTS = 256
_TASKS_SHOWN = 4
_POOR_FIT = 0.05
_SHIFTS = (1, 4, 16)

Case = tuple[Target, Setting]


def score(
    architecture: Architecture, cases: Sequence[Case], domain: Domain, losses: Sequence[float]
) -> Report:
    """The worst of each score over ``cases``. The first gives the labels and variances."""
    first_target, first_setting = cases[0]
    x, floor = domain.sample(max(16, _NUM_POINTS // (architecture.num_tasks or 1))), 0.0
    if first_target.sampler:
        x = domain.sample_with_neighbours(_NUM_POINTS // 2, scale_is_known=False)
    by_case = [[b.covariance(x, x, *setting) for b in architecture.blocks] for _, setting in cases]
    variances = [block.diagonal().mean().item() for block in by_case[0]]
    if not 0 < sum(variances) < math.inf:
        raise ValueError(
            f"The fitted network has variance {sum(variances)}. Check that the target is not "
            "zero on the domain and that the activation is finite and not constant."
        )
    noise_scales = math.sqrt(sum(variances)) * torch.logspace(-5, 3, 81, dtype=torch.float64)
    totals, block_errors, divergences = [], [], []
    for (target, _), blocks in zip(cases, by_case, strict=True):
        wanted, floor = (
            target.leaves[0].estimate(x) if target.sampler else (target.covariance(x), 0.0)
        )
        got = architecture.across_tasks(torch.stack(blocks).sum(0))
        totals.append([relative_error(wanted, got).item(), squared_wasserstein(wanted, got)])
        divergences.append(kl_per_row(wanted, got, noise_scales).clamp_min(1e-300))
        if len(blocks) == 1:
            block_errors.append(totals[-1][:1])
        else:
            pairs = zip(target.terms, blocks, strict=True)
            block_errors.append(
                [relative_error(target.term_covariance(t, x), b).item() for t, b in pairs]
            )
    reports = tuple(
        BlockReport(
            block.label,
            variance,
            error,
            " * ".join(_describe(first_setting.units[f.unit]) for f in block.factors),
        )
        for block, variance, error in zip(
            architecture.blocks, variances, _worst(block_errors), strict=True
        )
    )
    error, wasserstein = _worst(totals)
    stationary = all(_is_stationary(f, architecture.units[f.unit]) for f in architecture.factors)
    shifted = _shifted_error(architecture, cases, x[:64], domain)
    curve = tuple(noise_scales.tolist()), tuple(torch.stack(divergences).amax(0).tolist())
    scores = error, wasserstein, reports, stationary, shifted, floor
    return Report(*scores, tuple(losses), _values_read(architecture), *curve)


def warn_if_poor(report: Report) -> None:
    errors = {f"the block {block.label}": block.relative_error for block in report.blocks}
    errors["the whole kernel"] = report.relative_error
    where = max(errors, key=errors.__getitem__)
    if not errors[where] <= _POOR_FIT + 2 * report.sampling_floor:
        warn(
            f"The fit is poor: the network's covariance is {errors[where]:.1%} off for {where}. "
            "Try activation='auto', a larger activation, more restarts, a smaller domain or "
            "narrower condition_on ranges, or write the target with GPyTorch's own kernels.",
            PriorWarning,
        )


def _worst(rows: list[list[float]]) -> list[float]:
    return [max(column) for column in zip(*rows, strict=True)]


def _is_stationary(factor: Factor, unit: Unit) -> bool:
    return factor.map.is_stationary and (unit.is_global or factor.map.is_bounded)


def _shifted_error(
    architecture: Architecture, cases: Sequence[Case], x: Tensor, domain: Domain
) -> float | None:
    if cases[0][0].sampler is not None:
        return None
    try:
        errors = [
            relative_error(target.term_covariance(term, at), block.covariance(at, at, *setting))
            for at in (domain.shifted(x, shift) for shift in _SHIFTS)
            for target, setting in cases
            for term, block in zip(target.terms, architecture.blocks, strict=True)
        ]
    except KernelFailed:  # It is not defined out there.
        return None
    worst = torch.stack(errors).max().item()
    return worst if math.isfinite(worst) else None


def _describe(unit: Unit) -> str:
    name = class_name(unit.activation)
    return f"{name}({len(unit.terms[0])})" if unit.is_periodic else name


def _values_read(architecture: Architecture) -> str:
    def show(name: str, value: Tensor) -> str:
        if name in architecture.ranges:
            return "{}={:g} to {:g}".format(name, *architecture.ranges[name])
        numbers = ", ".join(f"{number:.4g}" for number in value.flatten().tolist())
        return f"{name}=[{numbers}]" if value.ndim else f"{name}={numbers}"

    shown = [show(name, value) for name, value in architecture.defaults.items()]
    if (root := architecture.task_root) is not None:
        # GPyTorch starts it at random, and no fit changes it.
        corner, rest = (root @ root.T)[:_TASKS_SHOWN, :_TASKS_SHOWN], len(root) > _TASKS_SHOWN
        shown.append(f"fixed task covariance={corner.round(decimals=4).tolist()}" + "..." * rest)
    return ", ".join(shown)
