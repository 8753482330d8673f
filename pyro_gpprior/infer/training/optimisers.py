"""The default optimiser and a user's, behind one interface whose state a checkpoint can hold."""

import json
from collections.abc import Mapping
from itertools import groupby
from typing import Any

import torch
from pyro.optim import PyroLRScheduler, PyroOptim
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ...io.checkpoint import DEFAULT_OPTIMISER

Leaves = Mapping[str, Tensor]


class FusedAdam:
    """One Adam over all the parameters, where Pyro would make one for each."""

    name = DEFAULT_OPTIMISER

    def __init__(self, learning_rate: float, slow: Mapping[Tensor, float]) -> None:
        self.learning_rate, self.slow = learning_rate, slow
        self.known: set[Tensor] = set()
        self.adam: torch.optim.Adam | None = None

    def step(self, leaves: Leaves, rate: float, loss: float) -> None:
        """``rate`` is the schedule's fraction of the full learning rate."""
        if adam := self._covering(leaves):
            for group in adam.param_groups:
                group["lr"] = self.learning_rate * rate * group["share"]
            adam.step()

    def state(self, leaves: Leaves) -> dict[str, Any]:
        states = self.adam.state if self.adam else {}
        return {name: dict(states[leaf]) for name, leaf in leaves.items() if leaf in states}

    def load(self, leaves: Leaves, state: Mapping[str, Any]) -> None:
        if adam := self._covering(leaves):
            for name, values in state.items():
                leaf = leaves[name]
                adam.state[leaf] = {key: value.to(leaf.device) for key, value in values.items()}

    def _covering(self, leaves: Leaves) -> torch.optim.Adam | None:
        new = [leaf for leaf in dict.fromkeys(leaves.values()) if leaf not in self.known]
        self.known.update(new)
        for share, members in groupby(new, lambda leaf: self.slow.get(leaf, 1)):
            group = {"params": list(members), "share": share}
            if self.adam is None:
                # A short memory, since gradients fall by orders of magnitude as a fit settles.
                self.adam = torch.optim.Adam([group], betas=(0.9, 0.99), fused=True)
            else:
                self.adam.add_param_group(group)
        return self.adam


class UsersOptimiser:
    """It keeps its own learning rate. A scheduler advances once a step."""

    def __init__(self, optim: PyroOptim) -> None:
        self.optim = optim
        made_from = [optim.pt_optim_constructor, optim.pt_optim_args, optim.pt_clip_args]
        if isinstance(optim, PyroLRScheduler):
            made_from += [optim.pt_scheduler_constructor, optim.kwargs]
        self.name = json.dumps(made_from, sort_keys=True, default=_plain_name)
        # An earlier fit of the same parameters must not lend this one its momentum.
        optim.optim_objs.clear()

    def step(self, leaves: Leaves, rate: float, loss: float) -> None:
        self.optim(list(dict.fromkeys(leaves.values())))
        if isinstance(self.optim, PyroLRScheduler):
            wants_loss = self.optim.pt_scheduler_constructor is ReduceLROnPlateau
            self.optim.step(*[loss] * wants_loss)

    def state(self, leaves: Leaves) -> dict[str, Any]:
        known = {name: leaf for name, leaf in leaves.items() if leaf in self.optim.optim_objs}
        return {name: [p.state_dict() for p in self._parts(leaf)] for name, leaf in known.items()}

    def load(self, leaves: Leaves, state: Mapping[str, Any]) -> None:
        for leaf in leaves.values():
            leaf.grad = None
        self.optim([leaves[name] for name in state])  # Without gradients, this only builds them.
        for name, values in state.items():
            for part, value in zip(self._parts(leaves[name]), values, strict=True):
                part.load_state_dict(value)

    def _parts(self, leaf: Tensor) -> list[Any]:
        part = self.optim.optim_objs[leaf]
        return [part.optimizer, part] if isinstance(self.optim, PyroLRScheduler) else [part]


def _plain_name(value: Any) -> str:
    """Unlike ``repr``, the same in every process."""
    return getattr(value, "__name__", type(value).__name__)
