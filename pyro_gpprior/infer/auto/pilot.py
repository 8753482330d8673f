"""The hyperparameters' mode in the wide limit: on cells of rows first, and then on all at once."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..._util import limits
from ...network.wide import WideKernel
from ...nn.tags import Role, role_of
from ...program.sites import is_unconstrained
from . import starts
from .anchoring import Anchors, calls_of, most_weights_of_a_group, networks_of
from .density import Density, Pass
from .evidence import Evidence, Fitted, Likelihood
from .optimise import Search
from .solvers import KernelSolver, Layout, Solver

# The values, which are rows times channels, in a cell at first and in the largest one.
_FIRST_CELL, _LARGEST_CELL = 256, 2500
# In multiplications: an evaluation in weight space, and all those that measure the curvature.
_MOST_WORK, _MOST_WORK_TO_MEASURE = 3e10, 1e9
_MOST_STEPS, _MOST_STEPS_TO_REFINE = 150, 25
# The curvature takes an evaluation for each of theta's values.
MOST_VALUES = 100
# A scan of a period covers its prior down to this many nats, and about this many values in all.
_SCANNED_NATS, _SCANNED_VALUES = 5.0, 200_000


@dataclass
class Pilot:
    """A search on ``likelihood``'s rows. ``here`` is the fit at ``search.theta``."""

    likelihood: Likelihood
    search: Search
    evidence: Evidence
    here: Fitted
    # Whether the evidence is that of all the rows together.
    is_whole: bool

    @classmethod
    def start(cls, likelihood: Likelihood, bar: tqdm) -> "Pilot":
        density = likelihood.density
        periods = _periods(likelihood)
        scales = [i for i in columns_of(density, Role.INPUT_SCALE) if i not in periods]
        search, run = Search(density.start, bar), density(density.start, likelihood.data)
        cells = _cells(run, _FIRST_CELL)
        evidence = Evidence(likelihood, partial(KernelSolver, density, cells=cells))
        here = search.best_of(evidence, starts.with_shorter(density.start, scales))
        if here and (fitting := starts.in_the_inputs_units(likelihood, periods)) is not None:
            here = search.higher_hill(evidence, starts.with_shorter(fitting, scales))
        for column in periods if here else ():
            here = search.best_of(evidence, _scan(likelihood, search.theta, column, run))
        if here is None:
            raise evidence.error or _not_finite()
        return cls(likelihood, search, evidence, here, len(cells) == 1 and _is_separate(run))

    @classmethod
    def at(cls, likelihood: Likelihood, search: Search) -> "Pilot":
        """From a finished search's result alone, so that a resumed fit goes on as the first did."""
        density = likelihood.density
        run = density(search.theta, likelihood.data)
        is_one = not likelihood.is_gaussian and math.prod(run.shape) <= _LARGEST_CELL
        cells = _cells(run, _LARGEST_CELL if is_one else _FIRST_CELL)
        evidence = Evidence(likelihood, partial(KernelSolver, density, cells=cells))
        if (here := evidence(search.theta, with_gradient=False)) is None:
            raise evidence.error or _not_finite()
        return cls(likelihood, search, evidence, here, len(cells) == 1 and _is_separate(run))

    def climb(self, most_steps: int | None = None, *, is_rough: bool = False) -> None:
        """Find the mode, and the curvature there. If it ``is_rough``, small cells will do."""
        search, steps = self.search, min(most_steps or _MOST_STEPS, _MOST_STEPS)
        self.here = search.settle(self.evidence, self.here, steps)
        if self.is_whole:
            return
        if (work := self._in_weight_space(steps)) is None and is_rough:
            return
        self._measure(work or self._in_larger_cells(steps))

    def refine(self) -> None:
        """Finish a rough climb."""
        self._measure(self._in_larger_cells(_MOST_STEPS_TO_REFINE))

    def on_more_rows(self, likelihood: Likelihood, anchors: Anchors) -> None:
        """With few anchors, the search can go on with far more rows."""
        evidence, search = (
            Evidence(likelihood, self.layout(anchors).solver),
            self.search,
        )
        if here := evidence(search.theta):
            search.measure(evidence, here, range(len(search.theta)))
            search.settle(evidence, here, _MOST_STEPS_TO_REFINE)

    def anchors(
        self,
        most: int,
        thetas: Iterable[Tensor] = (),
        repeats: float = 1.0,
        start: Anchors | None = None,
    ) -> Anchors:
        """Enough at the mode, as those of ``start`` are, and at some other values too."""
        calls = calls_of(self.here.run, self.here.sites)
        anchors = start or Anchors().extended(calls, most, repeats)
        for theta in thetas:
            with suppress(ValueError, RuntimeError):  # The model refuses a value this far out.
                with torch.no_grad():
                    run = self.likelihood.density(theta, self.likelihood.data)
                sites = self.likelihood.expect(theta, self.here.moments).sites
                more = anchors.extended(calls_of(run, sites), most, repeats)
                anchors = Anchors(more.rows, anchors.excess)
        return anchors

    def layout(self, anchors: Anchors) -> Layout:
        density = self.likelihood.density
        return Layout(density, networks_of(anchors.bases(), density.layers))

    def most_anchors(self, work: float) -> int:
        """For each block, if a Gram matrix of the features may take this many multiplications."""
        rows, channels = self.here.run.shape
        copies = sum(map(self.copies, self.likelihood.density.layers))
        most = math.sqrt(work / (rows * channels))
        if blocked := (density := self.likelihood.density).blocked:
            count = density.num_groups[blocked[0]]
            # A group's block has at most as many rows as columns, and its draws must fit too.
            own = min(most, most_weights_of_a_group(count) * len(blocked))
            most = min(most, (work / count / own) ** 0.5, limits.ARROW.most / 4 / count / own)
        return max(int(most / copies), 1)

    def copies(self, layer: str) -> int:
        """The functions that share its features, and are solved for together."""
        density = self.likelihood.density
        crossed = 1 if layer in density.blocked else density.num_groups.get(layer, 1)
        outputs = density.layers[layer].network.output_dim or 1
        return crossed * density.groups(layer).numel() * outputs

    def _measure(self, work: float) -> None:
        search, density = self.search, self.likelihood.density
        everything = range(len(search.theta))
        # In cells, each has its own level, so they claim too much of an intercept.
        is_cheap = work * len(everything) < _MOST_WORK_TO_MEASURE
        search.measure(self.evidence, self.here, everything if is_cheap else locations(density))

    def _in_weight_space(self, steps: int) -> float | None:
        """The work of an evaluation, or ``None`` if that takes too many anchors."""
        values, anchors = math.prod(self.here.run.shape), None
        is_needed = not _is_separate(self.here.run)
        most = self.most_anchors((_MOST_WORK if is_needed else min(_MOST_WORK, values**3)) / 8)
        for _ in range(4):
            needed = self.anchors(most)
            if not (needed.are_enough or is_needed):
                return None
            if anchors is not None and needed.count <= 1.1 * anchors.count:
                break
            layout = self.layout(anchors := needed)
            if not self._go_on(layout.solver, steps):
                return None
        self.is_whole = True
        return 8 * layout.work(values)

    def _in_larger_cells(self, steps: int) -> float:
        cells = _cells(self.here.run, _LARGEST_CELL)
        is_moved = self._go_on(partial(KernelSolver, self.likelihood.density, cells=cells), steps)
        self.is_whole = is_moved and len(cells) == 1 and _is_separate(self.here.run)
        return math.prod(self.here.run.shape) ** 3 / len(cells) ** 2

    def _go_on(self, solver: Callable[[Pass], Solver], steps: int) -> bool:
        evidence = Evidence(self.likelihood, solver, self.here)
        if (here := evidence(self.search.theta)) is None:
            return False
        self.evidence, self.here = evidence, here
        self.here = self.search.climb(evidence, here, min(steps, _MOST_STEPS_TO_REFINE))
        return True


def columns_of(density: Density, *roles: Role | None) -> list[int]:
    """The entries of theta that belong to latents of these roles. The user's own have none."""
    chosen = [k for k in density.latents if role_of(density.run.sites[k]) in roles]
    return [i for name in chosen for i in range(density.num_latents)[density.slices[name]]]


def locations(density: Density) -> list[int]:
    """The entries of the user's unconstrained latents, which a function can stand in for."""
    own, sites = set(columns_of(density, None)), density.run.sites
    real = [k for k in density.latents if is_unconstrained(sites[k])]
    return [i for k in real for i in range(density.num_latents)[density.slices[k]] if i in own]


@torch.enable_grad()
def feature_columns(likelihood: Likelihood, theta: Tensor, *, but_held: bool = False) -> Tensor:
    """Which entries of theta change a layer's features, but for those that a basis can hold."""
    run = likelihood.density(theta := theta.detach().requires_grad_(), likelihood.data)
    events = [result.event for result in run.results]
    unheld = [event for event in events if not (but_held and event.layer.is_auto)]
    parts = [e.x for e in events] + [v for e in unheld for v in e.setting.values.values()]
    return _moving(likelihood.density, theta, parts)


def _moving(density: Density, theta: Tensor, parts: Sequence[Tensor]) -> Tensor:
    """Which entries of theta these depend on. Unequal factors keep a simplex's from cancelling."""
    sums = [(p.flatten() * torch.arange(1, p.numel() + 1).to(p).sin()).sum().cpu() for p in parts]
    return density.gradient(sum(sums, torch.zeros(()).double()), theta)[0] != 0


def _periods(likelihood: Likelihood) -> list[int]:
    """The latents' entries that set a wave's length, along which the evidence has many peaks."""
    density, theta = likelihood.density, likelihood.density.start.clone().requires_grad_()
    parts = [
        result.event.setting.values[factor.roles[role].name]
        for result in density(theta, likelihood.data).results
        for factor in result.event.layer.network.architecture.factors
        for role in factor.map.periods
        if role in factor.roles
    ]
    return _moving(density, theta, parts)[: density.num_latents].nonzero().flatten().tolist()


@torch.no_grad()
def _scan(likelihood: Likelihood, theta: Tensor, column: int, run: Pass) -> list[Tensor]:
    """Evenly along one entry, over what its prior allows."""
    axis = torch.eye(len(theta), dtype=theta.dtype)[column]
    steps = torch.logspace(-3, 0.5, 15, dtype=theta.dtype)
    steps = torch.cat([-steps, 0 * steps[:1], steps])
    priors = torch.stack(
        [likelihood.density(theta + s * axis, likelihood.data).log_prior for s in steps]
    )
    low, high = steps[priors > priors.max() - _SCANNED_NATS].aminmax()
    count = min(max(_SCANNED_VALUES // math.prod(run.shape), 100), 400)
    return [theta, *(theta + step * axis for step in torch.linspace(low, high, count))]


def _not_finite() -> FloatingPointError:
    return FloatingPointError(
        "The model's density is zero or NaN where the fit starts. Standardise the data, and check "
        "that it is in the likelihood's support."
    )


def _is_separate(run: Pass) -> bool:
    """Whether no two channels share weights, as they do if a draw is called on several inputs."""
    uses = Counter((r.event.layer.name, block) for r in run.results for block in r.blocks)
    return max(uses.values()) == 1 and all(r.batch.numel() == r.groups.numel() for r in run.results)


@torch.no_grad()
def _cells(run: Pass, most_values: int) -> list[Tensor]:
    """Equal sets of neighbouring rows, from splits along the longest side in lengthscales."""
    rows, channels = run.shape
    event = next(r.event for r in run.results if r.rows == rows)
    kernels = [WideKernel(b, event.setting) for b in event.layer.network.architecture.blocks]
    parts = [kernel.coordinates(event.x.double()) for kernel in kernels]
    z = torch.cat([part.reshape(-1, *part.shape[-2:])[0] for part in parts], -1)
    grouped = [r.event.groups for r in run.results if r.event.groups and r.rows == rows]
    if grouped:  # A group stays in one cell for as long as it can.
        index = max(grouped, key=lambda groups: groups.count).index
        z = torch.column_stack([z, index * (1 + z.abs().max()) * rows])

    def split(members: Tensor, count: int) -> list[Tensor]:
        if count == 1:
            return [members]
        ordered = members[z[members, z[members].var(0).argmax()].argsort(stable=True)]
        middle = len(members) * (count // 2) // count
        return split(ordered[:middle], count // 2) + split(ordered[middle:], count - count // 2)

    count = math.ceil(rows / max(most_values // channels, 8))
    return split(torch.arange(rows, device=z.device), count)
