"""The results of a search's evaluations, in order, so that a resumed search need not repeat them.

A search is a function of those results. So it resumes by running again from its start, on the
noted ones for as long as they last, and takes exactly the path that it would have taken.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, wraps
from typing import Any, TypeVar, cast
from weakref import WeakSet

import safetensors.torch
import torch
from torch import Tensor

from ...gaussian.solver import PseudoLikelihood
from ...io.container import digest
from ...latent.marginal import Solution

F = TypeVar("F", bound=Callable[..., Any])
Entry = dict[str, Tensor]

_OPEN: ContextVar["Journal | None"] = ContextVar("journal", default=None)


class Journal:
    """``save`` takes it as one tensor, which may come back as ``saved``."""

    def __init__(self, saved: Tensor | None, save: Callable[[Tensor], None], every: int) -> None:
        self.entries: dict[str, Entry] = defaultdict(dict)
        self.count, self.every, self._save = 0, every, save
        self.in_use = WeakSet[_Solution]()
        found = {} if saved is None else safetensors.torch.load(saved.numpy().tobytes())
        for name, value in found.items():
            key, field = name.split("/")
            self.entries[key][field] = value

    @contextmanager
    def open(self) -> Iterator[None]:
        """Whatever ends the block early, the journal is saved."""
        try:
            with _opened(self):
                yield
        except BaseException:
            self.save()
            raise

    def save(self) -> None:
        for solution in self.in_use:
            solution.keep()
        tensors = {
            f"{key}/{field}": value.detach().cpu().clone(memory_format=torch.contiguous_format)
            for key, entry in self.entries.items()
            for field, value in entry.items()
        }
        self._save(torch.frombuffer(bytearray(safetensors.torch.save(tensors)), dtype=torch.uint8))


def noted(evaluate: F) -> F:
    """For an objective's method of theta and a start, that gives tensors or a ``Solution``."""

    @wraps(evaluate)
    def through(objective: Any, theta: Tensor, start: Any = None, **options: Any) -> Any:
        if (journal := _OPEN.get()) is None:
            return evaluate(objective, theta, start, **options)
        journal.count += 1
        # Another release or machine may take another path, and then finds no entries.
        about = [journal.count, evaluate.__name__, objective.work, options]
        key, found = digest(about, {"theta": theta})[:16], None
        if key not in journal.entries:
            with _opened(None):
                near = start.whole if isinstance(start, _Solution) else start
                found = evaluate(objective, theta, near, **options)
            journal.entries[key] = _entry(found)
            if journal.count % journal.every == 0:
                journal.save()
        if "value" not in (entry := journal.entries[key]):
            parts = tuple(entry[index].clone() for index in sorted(entry))
            return parts if parts[1:] else next(iter(parts), None)
        journal.in_use.add(solution := _Solution(objective, theta.clone(), entry, found))
        return solution

    return cast(F, through)


def _entry(found: Solution | Tensor | tuple[Tensor, Tensor] | None) -> Entry:
    if isinstance(found, Solution):
        entry = {"value": found.value, "is_settled": torch.tensor(found.is_settled)}
        return entry if found.gradient is None else entry | {"gradient": found.gradient}
    parts = () if found is None else found if isinstance(found, tuple) else (found,)
    return {str(index): part for index, part in enumerate(parts)}


class _Solution:
    """Stands for one. Most are wanted only for their value and gradient.

    The rest takes one solve, from a pseudo-likelihood that is noted only if it will be needed.
    """

    def __init__(self, objective: Any, theta: Tensor, entry: Entry, found: Solution | None) -> None:
        self.objective, self.theta, self.entry = objective, theta, entry
        self.value, self.gradient = entry["value"].clone(), entry.get("gradient")
        self.is_settled = bool(entry["is_settled"])
        if found:
            self.whole = found

    @cached_property
    def whole(self) -> Solution:
        objective, start = self.objective, None
        if self.entry.keys() >= set(PseudoLikelihood._fields):
            device = objective.marginal.model.structure.device
            start = PseudoLikelihood(*(self.entry[k].to(device) for k in PseudoLikelihood._fields))
            objective = objective.hasty()
        return objective.marginal(self.theta[None], start, with_gradient=self.gradient is not None)

    def keep(self) -> None:
        if "whole" in vars(self) and not self.objective.marginal.model.is_conjugate:
            self.entry |= self.whole.conditional.pseudo._asdict()

    def __getattr__(self, name: str) -> Any:
        found = getattr(object.__getattribute__(self, "whole"), name)
        self.keep()
        return found


@contextmanager
def _opened(journal: Journal | None) -> Iterator[None]:
    token = _OPEN.set(journal)
    try:
        yield
    finally:
        _OPEN.reset(token)
