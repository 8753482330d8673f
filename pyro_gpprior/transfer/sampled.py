"""The paper's estimators, which draw whole networks at every step."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .._util import limits
from ..network.expectation import unit_covariance
from ..network.units import Points, Unit
from .free import NUM_POINTS, non_stationary_penalty
from .losses import WassersteinLoss, moment_penalty
from .optimise import Objective, Options
from .targets import Leaf, sample_covariance

NUM_FUNCTIONS = 256
_NUM_STEPS = 300
_ELEMENTS_AT_ONCE = 2**20
_CRITIC_STEPS = 5
_CRITIC_WARMUP = 200

# Draws a measurement set of some size: the points as given, and as the unit sees them.
Measure = Callable[[int], tuple[Tensor, Points]]


def check_size(options: Options, input_dim: int) -> None:
    limits.check_network(options.width, input_dim, 1)
    limits.ARRAY.check(
        (options.num_functions or NUM_FUNCTIONS) * options.width * (input_dim + 2),
        "The number of weights in the networks of one step",
        "Lower width or num_functions: the prior serves every width.",
    )


def network_draws(unit: Unit, points: Points, count: int, width: int) -> Tensor:
    """``(count, rows)``. Each chunk is recomputed on the way back, which bounds the memory."""
    points = Points(points.z.float())
    rows, size = points.z.shape

    def draw(weight: Tensor, bias: Tensor, output: Tensor) -> Tensor:
        return (unit.hidden(points, weight, bias) @ output).squeeze(-1)

    shapes = [(size, width), (1, width), (width, 1)]
    per_chunk = max(1, _ELEMENTS_AT_ONCE // (rows * width))
    noise = [torch.randn(count, *s, dtype=torch.float32).split(per_chunk) for s in shapes]
    if count > per_chunk and torch.is_grad_enabled():
        parts = [checkpoint(draw, *part, use_reentrant=False) for part in zip(*noise, strict=True)]
    else:
        parts = [draw(*part) for part in zip(*noise, strict=True)]
    draws = torch.cat(parts).double() * unit.values["output_weight"] / math.sqrt(width)
    if unit.has_bias:
        draws = draws + unit.values["output_bias"] * torch.randn(count, 1, dtype=torch.float64)
    return draws


def fit_by_sampling(unit: Unit, leaf: Leaf, measure: Measure, options: Options) -> Unit:
    """Adam on a fresh estimate of the loss at each step."""
    names = unit.trainable(options.learn)
    if not names:
        return unit
    step = torch.zeros(unit.size(names), dtype=torch.float64, requires_grad=True)
    num_steps = options.num_steps or _NUM_STEPS
    # The other methods start from a finished fit, which large steps would undo.
    optimiser = torch.optim.Adam([step], lr=0.02 if options.method == "monte_carlo" else 0.004)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, num_steps)
    estimator = _Critic if options.method == "critic" else _gaussian_estimator
    objective = estimator(leaf, measure, options)
    for _ in range(num_steps):
        optimiser.zero_grad()
        moved = unit.moved(names, step)
        loss = objective(moved)
        if unit.is_periodic and leaf.may_be_stationary:
            loss = loss + non_stationary_penalty(moved)
        (step.grad,) = torch.autograd.grad(loss, step)
        if not torch.nn.utils.clip_grad_norm_(step, 1.0).isfinite():
            step.grad.zero_()
        optimiser.step()
        schedule.step()
        options.progress.record(loss.item())
    return unit.moved(names, step.detach())


def _gaussian_estimator(leaf: Leaf, measure: Measure, options: Options) -> Objective:
    count = options.num_functions or NUM_FUNCTIONS

    def objective(unit: Unit) -> Tensor:
        x, points = measure(options.num_points or NUM_POINTS)
        wanted, draws = leaf.draws(x, count), network_draws(unit, points, count, options.width)
        if options.method == "monte_carlo":
            wasserstein = WassersteinLoss(sample_covariance(wanted))
            loss = wasserstein(sample_covariance(draws))
            loss = loss + draws.mean(0).square().mean() / wasserstein.variance
        else:
            exact = leaf.covariance(x) if leaf.sampler is None else sample_covariance(wanted)
            nodes = torch.randn(2048, points.z.shape[-1] + 1, dtype=torch.float64)
            loss = WassersteinLoss(exact)(unit_covariance(unit, points, points, nodes))
        return loss + _penalty(draws, wanted, options)

    return objective


def _penalty(draws: Tensor, wanted: Tensor, options: Options) -> Tensor | float:
    if not options.moment_penalty:
        return 0.0
    return options.moment_penalty * moment_penalty(draws / wanted.std(), wanted / wanted.std())


class _Critic:
    """The 1-Wasserstein dual: a network, kept 1-Lipschitz by a penalty, tells the draws apart."""

    def __init__(self, leaf: Leaf, measure: Measure, options: Options) -> None:
        self.leaf, self.options = leaf, options
        self.x, self.points = measure(options.num_points or NUM_POINTS)
        self.count = options.num_functions or NUM_FUNCTIONS
        pilot = leaf.draws(self.x, 2048)
        self.mean, self.scale = pilot.mean(0), pilot.var(0).mean().sqrt()
        layers = [nn.Linear(len(self.x), 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU()]
        self.network = nn.Sequential(*layers, nn.Linear(128, 1)).float()
        self.optimiser = torch.optim.Adam(self.network.parameters(), lr=2e-3, betas=(0.5, 0.9))
        self.is_warm = False

    def __call__(self, unit: Unit) -> Tensor:
        rounds = 1 if self.is_warm else _CRITIC_WARMUP // _CRITIC_STEPS
        self.is_warm = True
        for _ in range(rounds):
            with torch.no_grad():
                draws, wanted = self._draws(unit)
            for _ in range(_CRITIC_STEPS):
                self._train(draws, wanted)
        draws, wanted = self._draws(unit)
        gap = self.network(wanted).mean() - self.network(draws).mean()
        return gap / math.sqrt(len(self.x)) + _penalty(draws, wanted, self.options)

    def _draws(self, unit: Unit) -> tuple[Tensor, Tensor]:
        draws = network_draws(unit, self.points, self.count, self.options.width)
        wanted = self.leaf.draws(self.x, self.count) - self.mean
        return (draws / self.scale).float(), (wanted / self.scale).float()

    def _train(self, draws: Tensor, wanted: Tensor) -> None:
        between = torch.lerp(draws, wanted, torch.rand_like(draws[:, :1])).requires_grad_()
        (slope,) = torch.autograd.grad(self.network(between).sum(), between, create_graph=True)
        too_steep = (slope.norm(dim=1) - 1).relu().square().mean()
        self.optimiser.zero_grad()
        (self.network(draws).mean() - self.network(wanted).mean() + 10 * too_steep).backward()
        self.optimiser.step()
