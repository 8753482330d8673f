"""A potential in its fastest form, with the reason when that is not the fastest there is."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, partial
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from ...compiler.graph import CannotLower, Graph
from ...compiler.tracing import Untraceable, trace
from .engine import Engine, Trajectory, Vector
from .potential import Potential
from .trees import DIVERGENCE

NO_JAX, FAILED = "JAX is not installed", "compiling for XLA raised"
# The chains' threads share their caller's turn, and only one at a time may run the model.
MODEL_LOCK = threading.RLock()
# XLA would take minutes over more, as a long loop in Python makes.
_MOST_NODES = 10_000


class Form(Enum):
    """From the fastest to the surest."""

    XLA = "compiled by XLA"
    GRAPH = "on a flat torch graph"
    EAGER = "run eagerly"


class Disagreement(Exception):
    """A form cannot stand for the model: ``args`` has the next one to try, and the reason."""


class Overflow(Exception):
    """Float32 has no density at a place that a chain has reached, and float64 has one."""


@dataclass(frozen=True)
class Compiled:
    form: Form
    engine: Engine
    eager: Engine
    graph: Graph | None = None
    in_float64: bool = False

    @classmethod
    def checked(
        cls,
        potential: Potential,
        form: Form,
        points: Sequence[Vector],
        max_depth: int,
        in_float64: bool = False,
    ) -> "Compiled":
        eager, reference = Engine(partial(_eagerly, potential)), potential.first_reference.numpy()
        if form is Form.EAGER:
            return cls(form, eager, eager)
        if form is Form.XLA and not has_jax():
            raise Disagreement(Form.GRAPH, NO_JAX)
        graph = _traced(potential.with_gradient, *map(torch.tensor, (points[0], reference)))
        if any(node.is_random for node in graph.nodes):
            raise Disagreement(Form.EAGER, "the model draws random numbers outside pyro.sample")
        graph = graph.in_float64() if in_float64 else graph
        for point in points:
            if place := _run(graph, point, reference)[2]:
                raise _branching(place)
        engine = _lowered(graph, potential.rank, max_depth) if form is Form.XLA else None
        engine = engine or Engine(lambda *at: _run(graph, *at)[:2])
        compiled = cls(form, engine, eager, graph, in_float64)
        for point in points:
            wanted, got = (one.at(point, reference) for one in (eager, engine))
            error, size = map(np.linalg.norm, (wanted.slope - got.slope, wanted.slope))
            if not (agree(wanted.energy, got.energy) and error <= 1e-2 * size + 1e-4):
                raise compiled.disagreement(point, reference)
        return compiled

    @property
    def work(self) -> float:
        """About the multiplications that a step costs, if it is free of Python's overhead."""
        return 8 * sum(self.graph.sizes) if self.graph and self.form is Form.XLA else math.inf

    def disagreement(self, position: Vector, reference: Vector) -> Disagreement:
        """Why it differs from the model here."""
        if self.graph and (place := _run(self.graph, position, reference)[2]):
            return _branching(place)
        if self.form is Form.XLA:
            return Disagreement(Form.GRAPH, "XLA's density differs from the model's")
        return Disagreement(Form.EAGER, "the model's density differs from its trace's")

    def check(self, trajectory: Trajectory, reference: Vector, is_due: bool) -> None:
        """Where the engine has no density the model must have none, and elsewhere the same."""
        point, hamiltonian, *_, is_divergent, end = trajectory
        if self.graph and is_divergent and np.isfinite(end.position).all() and not end.is_finite:
            # The graph is far quicker than the model, and is the model wherever its guards hold.
            energy, slope, place = _run(self.graph, end.position, reference)
            if place or np.isfinite(energy + slope).all():
                wanted = self.eager.at(end.position, reference)
                if wanted.is_finite and wanted.energy < point.energy + DIVERGENCE:
                    raise self.disagreement(end.position, reference)
            if not self.in_float64:
                energy, slope, _ = _run(self._widened, end.position, reference)
                if energy < hamiltonian and np.isfinite(energy + slope).all():
                    raise Overflow
        if self.graph and is_due:
            wanted = self.eager.at(point.position, reference)
            if (wanted.is_finite or not self.in_float64) and not agree(wanted.energy, point.energy):
                raise self.disagreement(point.position, reference)

    def mapped(
        self, function: Callable[[Tensor, Tensor], list[Tensor]], rows: Tensor, reference: Vector
    ) -> list[Tensor]:
        """``function`` of each row, stacked. Its graph takes many rows at once."""
        given = torch.tensor(reference)
        if self.graph is not None:
            with suppress(Disagreement, RuntimeError):  # The loop is only slower.
                results, holds = _traced(function, rows[0].clone(), given).mapped(rows, given)
                if holds and not any(result.isnan().any() for result in results):
                    return results
        with torch.no_grad():
            columns = zip(*(function(row, given) for row in rows), strict=True)
            return [torch.stack(one) for one in columns]

    @cached_property
    def _widened(self) -> Graph:
        assert self.graph is not None
        return self.graph.in_float64()


def has_jax() -> bool:
    return find_spec("jax") is not None


def agree(a: float, b: float) -> bool:
    """Whether two log densities are the same but for rounding."""
    return abs(a - b) <= 0.02 + 2e-5 * abs(a)


@contextmanager
def noting_wild(failures: list[Exception]) -> Iterator[None]:
    """Catches what a far-out value raises. Distributions made outside a model keep their checks."""
    try:
        yield
    except (torch.linalg.LinAlgError, ValueError) as error:
        if isinstance(error, ValueError) and "but found invalid values" not in str(error):
            raise
        failures.append(error)


def _traced(function: Callable[..., list[Tensor]], *examples: Tensor) -> Graph:
    try:
        return trace(function, *examples)
    except Untraceable as error:
        raise Disagreement(Form.EAGER, f"the model {error}") from error
    except Exception as error:  # A real error recurs without the trace.
        raise Disagreement(Form.EAGER, f"tracing the model raised {error!r}") from error


def _lowered(graph: Graph, rank: int, max_depth: int) -> Engine:
    if any(v.constant is not None and not v.constant.is_cpu for v in graph.constants):
        raise Disagreement(Form.GRAPH, "the model's tensors are not on the CPU")
    if len(graph.nodes) > _MOST_NODES:
        raise Disagreement(Form.GRAPH, f"its {len(graph.nodes):,} operations are too many for XLA")
    try:
        from .xla import XlaEngine

        return XlaEngine(graph, rank, max_depth)
    except CannotLower as error:
        raise Disagreement(Form.GRAPH, f"the operation {error} has no form in JAX") from error
    except Exception as error:  # Another version of a library must not cost the user a fit.
        raise Disagreement(Form.GRAPH, f"{FAILED} {error!r}") from error


def _branching(place: str) -> Disagreement:
    return Disagreement(Form.EAGER, f"the model branches on a latent's value ({place})")


def _eagerly(potential: Potential, position: Vector, reference: Vector) -> tuple[float, Vector]:
    with MODEL_LOCK, noting_wild([]):
        energy, slope = potential.with_gradient(torch.tensor(position), torch.tensor(reference))
        return energy.item(), slope.numpy()
    return math.nan, position * math.nan


def _run(graph: Graph, position: Vector, reference: Vector) -> tuple[float, Vector, str | None]:
    """With the place of any guard that fails."""
    with noting_wild([]):
        (energy, slope), place = graph(torch.tensor(position), torch.tensor(reference))
        return math.nan if place else energy.item(), slope.numpy(), place
    return math.nan, position * math.nan, None
