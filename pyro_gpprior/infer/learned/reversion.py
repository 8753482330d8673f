"""The training rows by which a learned block reverts to the prior away from the data."""

import torch
from torch import Tensor

from ...gaussian.solver import Marginals
from ...network.chosen import Chosen, State
from ...network.neighbours import LocalProcess, Neighbours, unexplained
from ...network.wide import WideKernel
from .held_out import HeldOut

_MOST_ROWS, _ROWS_TRIED = 30_000, 2000
# The share of the held-out rows that are not taken to be away from the data.
_USUAL = 0.95


def with_reversion(
    held_out: HeldOut, bases: dict[str, Chosen], theta: Tensor, own: Marginals, missed: float
) -> dict[str, Chosen]:
    """``own`` is the held-out rows' predictors under the layers alone.

    Even there, those have ``missed`` a share of their prior variance.
    """
    joint, calls, found = held_out.model.joint, held_out.model.calls, {}
    known, new = (
        joint.inputs(theta, data)
        for data in (held_out.training.sample(_MOST_ROWS), held_out.model.data)
    )
    noises = {call.layer: 1 / held_out.precisions(theta, i).mean() for i, call in enumerate(calls)}
    for name, chosen in bases.items():
        architecture, rows = joint.layers[name].network.architecture, (known[name], new[name])
        setting = architecture.setting(chosen.held or {})
        states = [
            _state(WideKernel(block, setting), state, *rows, noises[name], own.covariance.mean())
            if "frequencies" in state
            else state
            for block, state in zip(architecture.blocks, chosen.states, strict=True)
        ]
        states = [{**s, "missed": torch.tensor(missed)} if "rows" in s else s for s in states]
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
    x = new[:: -(-len(new) // _ROWS_TRIED)].double()
    neighbours = Neighbours(kernel.coordinates(rows), state["metric"])
    left = unexplained(kernel, x, rows[neighbours.of(kernel.coordinates(x))].double(), noise)
    usual = left.quantile(_USUAL).clamp(0, 1 - 1e-6)
    return {**state, "low": low.double(), "high": high.double(), "usual": usual}
