"""The training rows by which a learned block tells how far from the data it is."""

import torch
from torch import Tensor

from ...network.chosen import Chosen, State
from ...network.neighbours import LocalProcess, Neighbours, unexplained
from ...network.wide import WideKernel
from .held_out import HeldOut
from .solvers import Moments

_MOST_ROWS, _ROWS_TRIED = 30_000, 2000
# The share of the held-out rows that are not taken to be away from the data.
_USUAL = 0.95


def with_reach(
    held_out: HeldOut, bases: dict[str, Chosen], theta: Tensor, own: Moments
) -> dict[str, Chosen]:
    """``own`` is the held-out rows' channels under the layers alone."""
    density, found = held_out.likelihood.density, {}
    known = density(theta, held_out.training.sample(_MOST_ROWS))
    new = density(theta, held_out.likelihood.data)
    precisions = held_out.precisions(theta).mean(0).split([r.size for r in known.results])
    noises = {
        r.event.layer.name: 1 / p.max() for r, p in zip(known.results, precisions, strict=True)
    }
    for name, chosen in bases.items():
        architecture, rows = (
            density.layers[name].network.architecture,
            (known.inputs(name), new.inputs(name)),
        )
        setting = architecture.setting(chosen.held or {})
        states = [
            _state(WideKernel(block, setting), state, *rows, noises[name], own.covariance.mean())
            if "frequencies" in state
            else state
            for block, state in zip(architecture.blocks, chosen.states, strict=True)
        ]
        found[name] = Chosen(states, chosen.held)
    return found


def _state(
    kernel: WideKernel, state: State, known: Tensor, new: Tensor, noise: Tensor, spread: Tensor
) -> State:
    if "local" in state:  # Its variance is the whole error's, of which the weights give some.
        noise = noise + LocalProcess(state["metric"], state["local"]).trust ** 2 * spread
    identity = torch.eye(len(state["frequencies"])).to(known)
    state = {"rows": known, "metric": identity, **state, "noise": noise}
    low, high = state["rows"].aminmax(dim=0)
    # A local correction has rows of its own, which end with the held-out ones.
    rows = state["rows"][: -len(new)] if "residuals" in state else known
    x, neighbours = (
        new[:: -(-len(new) // _ROWS_TRIED)].double(),
        Neighbours(kernel.coordinates(rows), state["metric"]),
    )
    left = unexplained(kernel, x, rows[neighbours.of(kernel.coordinates(x))].double(), noise)
    usual = left.quantile(_USUAL).clamp(0, 1 - 1e-6)
    return {**state, "low": low.double(), "high": high.double(), "usual": usual}
