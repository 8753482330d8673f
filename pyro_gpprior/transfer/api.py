"""``transfer_prior``."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import nn

from .._util import limits
from .._util.checks import check_choice, check_count, check_list, check_positive
from .._util.host import own_turn
from .._util.progress import progress
from .._util.random import seeded
from .._util.tables import names_of
from ..prior.learned import LearnedPrior
from ..prior.registry import BY_NAME, elementwise_copy
from .conditioning import KernelFamily, fit_conditioned
from .domain import SHARE_OF_ROWS, read_domain
from .fitting import Fitter
from .kernels import as_kernel, implied_input_dim, read_kernel
from .optimise import Options, Progress
from .sampled import check_size
from .scoring import score, warn_if_poor
from .targets import read_draws

_DRAWS_FOR_A_COVARIANCE = 8192


@own_turn()
def transfer_prior(
    target: Kernel | Mapping[str, Kernel] | Callable[..., Any],
    domain: Any,
    *,
    input_dim: int | None = None,
    activation: str | nn.Module = "auto",
    method: str = "auto",
    learn: Collection[str] = ("scales", "activation"),
    condition_on: Mapping[str, tuple[float, float]] | None = None,
    measure_on: str = "mix",
    relative_noise: float = 0.03,
    moment_penalty: float = 0.0,
    num_steps: int | None = None,
    num_points: int | None = None,
    num_functions: int | None = None,
    width: int = 64,
    num_restarts: int = 3,
    seed: int | None = 0,
    disable_progbar: bool = False,
) -> LearnedPrior:
    r"""Learn the weight scales and activation that give a network the target's prior.

    The network is :math:`f(x) = s_b b + s_w H^{-1/2} \sum_j v_j \phi(s_{w0} w_j x + s_{b0} b_j)`
    with standard normal weights. The target and the global random state are left untouched, and a
    poor fit warns.

    Args:
        target: A kernel of GPyTorch or ``pyro.contrib.gp``; or the terms of a sum by name, as in
            ``{"trend": k1, "season": k2}``, whose hyperparameters are then ``trend_lengthscale``
            and so on; or ``target(x, num_samples)``, which returns function draws of shape
            ``(num_samples, rows)`` for ``x`` of shape ``(rows, input_dim)``; or, with
            ``condition_on``, a function from those hyperparameters to a kernel or to named terms.
        domain: Rows of inputs, or a tuple ``(low, high)`` of numbers or per-column sequences, in
            the inputs' own units.
        input_dim: The number of columns, where neither the domain nor the kernel shows it.
        activation: ``"periodic"``, ``"mlp"``, ``"rational"`` or ``"pwl"``, which are trained;
            ``"relu"``, ``"tanh"``, ``"rbf"``, ``"swish"`` or ``"matern"``, which are fixed; or a
            module. ``"auto"`` is periodic, unless a small network fits an unknown target better.
        method: ``"auto"`` fits the network's exact covariance. ``"monte_carlo"`` is the paper's
            estimator, from whole networks. ``"critic"`` refines the default fit under the
            1-Wasserstein dual, for targets that are not Gaussian.
        learn: ``"scales"``, ``"activation"`` or both. Scales that are not learned are one, with no
            output bias.
        condition_on: Names and ``(low, high)`` ranges of hyperparameters for a hypernetwork.
        measure_on: For a domain of rows, whether points come from the ``"rows"``, their
            ``"bounds"``, or a ``"mix"`` with 70% rows.
        relative_noise: The smallest noise that the prior should serve, as a share of the signal's
            standard deviation. A smaller one gives the periodic activation more terms.
        moment_penalty: The weight of the penalty on the draws' variance, skewness and kurtosis.
        num_steps: The most steps in one run of the optimiser.
        num_points: The size of a measurement set.
        num_functions: The draws behind each estimate from functions.
        width: The width of the networks that the sampling methods draw.
        num_restarts: Further starts for a trained activation other than the periodic one.
        seed: Seeds the fit. ``None`` takes a fresh one.
        disable_progbar: Hides the progress bar.

    >>> from gpytorch.kernels import MaternKernel
    >>> prior = transfer_prior(MaternKernel(nu=2.5), (-3, 3), disable_progbar=True)
    >>> prior.report.relative_error < 0.005
    True
    """
    target = as_kernel(target)
    if isinstance(target, type) or not callable(target):
        raise TypeError(
            "target must be a GPyTorch or Pyro kernel, such as RBFKernel(), or a function "
            f"target(x, num_samples); got {target!r}."
        )
    check_choice(measure_on, "measure_on", SHARE_OF_ROWS)
    bar = progress(desc="Transfer", unit=" steps", quiet=disable_progbar, leave=False, delay=0.5)
    options = Options(
        activation=_read_activation(activation),
        method=check_choice(method, "method", ("auto", "monte_carlo", "critic")),
        learn=_read_learn(learn),
        relative_noise=check_positive(relative_noise, "relative_noise"),
        moment_penalty=check_positive(moment_penalty, "moment_penalty", or_zero=True),
        num_steps=_optional_count(num_steps, "num_steps", 1),
        num_points=_optional_count(num_points, "num_points", 2),
        num_functions=_optional_count(num_functions, "num_functions", 4),
        width=check_count(width, "width"),
        num_restarts=check_count(num_restarts, "num_restarts", minimum=0),
        progress=Progress(bar),
    )
    if not 1e-4 <= options.relative_noise <= 1:
        raise ValueError(f"relative_noise must be between 1e-4 and 1, got {relative_noise}.")
    usual = "The default serves a domain of any number of rows."
    limits.POINTS.check(options.num_points or 0, "num_points", usual)
    limits.FUNCTIONS.check(options.num_functions or 0, "num_functions", usual)
    if condition_on is not None and (method != "auto" or moment_penalty):
        raise ValueError("condition_on works with method='auto' and no moment_penalty.")
    family = None if condition_on is None else KernelFamily(target, condition_on)

    with seeded(seed), bar, torch.inference_mode(False), torch.enable_grad():
        example = target if family is None else family.kernel(family.middle)
        implied_dim = implied_input_dim(example) if isinstance(example, Kernel) else 1
        to_fit, to_score = read_domain(domain, input_dim, implied_dim, measure_on).split()
        if method != "auto" or moment_penalty:
            check_size(options, to_fit.input_dim)
        if isinstance(example, Kernel):
            read = read_kernel(example, to_fit)
        else:
            count = num_functions if method == "auto" and not moment_penalty else None
            read = read_draws(target, to_fit, count or _DRAWS_FOR_A_COVARIANCE)
        to_fit, to_score = to_fit.with_codes(read.codes), to_score.with_codes(read.codes)
        fitter = Fitter(to_fit, options)
        if family is not None:
            architecture, cases = fit_conditioned(family, fitter), []
            for position in (family.middle, *family.scattered(6)):
                values = architecture.single_values(family.values(position))
                cases.append((family.target(position, to_score), architecture.setting(values)))
        else:
            architecture = fitter.fit(read)
            cases = [(read, architecture.setting({}))]
        report = score(architecture, cases, to_score, options.progress.losses)
    warn_if_poor(report)
    return LearnedPrior(replace(architecture, column_names=tuple(names_of(domain))), report)


def _read_activation(activation: Any) -> str | nn.Module:
    if isinstance(activation, nn.Module):
        return elementwise_copy(activation)
    if not isinstance(activation, str):
        raise TypeError(f"activation must be a name or a module instance, got {activation!r}.")
    return check_choice(activation, "activation", ("auto", *BY_NAME))


def _read_learn(learn: Collection[str]) -> tuple[str, ...]:
    parts = [learn] if isinstance(learn, str) else check_list(learn, "learn")
    return tuple(
        sorted({check_choice(p, "Each of learn", ("scales", "activation")) for p in parts})
    )


def _optional_count(value: int | None, name: str, minimum: int) -> int | None:
    return None if value is None else check_count(value, name, minimum)
