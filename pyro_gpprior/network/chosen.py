"""The basis that a runner chose for a layer of width ``"auto"``, a part for each block."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import is_
from typing import Protocol, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._util.random import normal_draws, seed_for
from .anchors import AnchoredBlock
from .architecture import Architecture, Setting
from .backend import product
from .bases import Basis, Weights
from .blocks import Block, Values
from .chunks import Function, by_rows
from .frozen import FrozenBlock
from .learned import LearnedBlock
from .local import PRIOR_WIDTH, ROW_STATE, Kriging, LocalBlock
from .matern import fine_unit, smoothness
from .network import Network
from .own_anchors import OwnAnchors, anchored
from .pointwise import PointwiseBlock
from .units import Unit

State = Mapping[str, Tensor]

_ELEMENTS_AT_ONCE = 2**21


class Part(Protocol):
    """Inference fits ``size`` weights. A draw adds ``prior_width`` of a frozen prior network."""

    size: int
    prior_width: int

    def features(self, x: Tensor, setting: Setting) -> Tensor:
        """``(..., rows, size)``."""

    def function(self, setting: Setting, weight: Tensor, prior: Function | None) -> Function:
        """For weights ``(..., size, columns)``, and that network with its own, if there is one."""


@dataclass(frozen=True, eq=False)
class Chosen:
    """Plain tensors, which a file can hold. ``held`` and ``is_short`` are as in :class:`Basis`.

    Once it ``is_complete``, each block's weights are followed by those of its prior network.
    """

    states: Sequence[State]
    held: Values | None = None
    is_complete: bool = False
    is_short: bool = False
    _networks: dict[tuple[Architecture, int | None], Network] = field(
        default_factory=dict, init=False, repr=False
    )

    def network(self, architecture: Architecture, output_dim: int | None) -> Network:
        if (key := (architecture, output_dim)) not in self._networks:
            self._networks.clear()  # A model may build its prior anew at each run.
            self._networks[key] = Network(ChosenBasis(architecture, self), output_dim)
        return self._networks[key]

    def complete(self, network: Network, weight: Tensor, seed: int) -> tuple["Chosen", Tensor]:
        """With the prior networks, and draws of ``output_weight`` with theirs, from the seed."""
        axis, parts = (
            -len(network.shapes["output_weight"]),
            ChosenBasis(network.architecture, self).parts,
        )
        shape, widths = list(weight.shape), [part.size + part.prior_width for part in parts]
        shape[axis] = sum(widths)
        whole = normal_draws(seed, shape).to(weight)
        fitted = weight.split([part.size for part in parts], axis)
        for block, own in zip(whole.split(widths, axis), fitted, strict=True):
            block.narrow(axis, 0, own.shape[axis]).copy_(own)
        return replace(self, is_complete=True), whole

    @cached_property
    def pointwise(self) -> "Chosen":
        """With a :class:`PointwiseBlock` for each block of plain anchors and its prior network."""
        mark = {"is_pointwise": torch.tensor(True)}
        states = [{**one, **mark} if one.keys() == {"anchors"} else one for one in self.states]
        return self if all(map(is_, states, self.states)) else replace(self, states=states)

    def pointwise_weights(self, network: Network, weight: Tensor) -> Tensor:
        """Those for :attr:`pointwise`, from all the draws of this ``network``'s."""
        axis, basis, pieces = -len(network.shapes["output_weight"]), network.basis, []
        # A grouped layer's draws hold no prior networks.
        held = basis.widths if weight.shape[axis] == sum(basis.widths) else basis.fitted
        blocks = zip(
            self.pointwise.states, weight.split(list(held), axis), basis.fitted, strict=True
        )
        for state, own, size in blocks:
            if "is_pointwise" not in state:
                pieces.append(own)
                continue
            noise = normal_draws(cast(int, seed_for(0, own[0])) // 4, own.narrow(axis, 0, 1).shape)
            # All the rows share it, so its first two moments are made exact.
            noise[1::2] = -noise[:-1:2]
            noise /= noise.square().mean(0).sqrt()
            pieces += [own.narrow(axis, 0, size), noise.to(own)]
        return torch.cat(pieces, axis)

    @property
    def description(self) -> str:
        if all(state.keys() == {"anchors"} for state in self.states):
            return " + ".join(map(_count, self.states)) + " anchors"
        return " and ".join(map(_describe, self.states))

    def tensors(self) -> dict[str, Tensor]:
        groups = [*enumerate(self.states), ("held", self.held or {})]
        return {f"{group}/{k}": v for group, one in groups for k, v in one.items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Chosen":
        groups: dict[str, dict[str, Tensor]] = {}
        for key, value in tensors.items():
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = value
        held = groups.pop("held", None)
        return cls([groups[str(index)] for index in range(len(groups))], held, is_complete=True)


class ChosenBasis(Basis):
    def __init__(self, architecture: Architecture, chosen: Chosen) -> None:
        pairs = list(zip(architecture.blocks, chosen.states, strict=True))
        local = _local_blocks(architecture, chosen)
        self.parts = [local.get(i) or _part(architecture, *pair) for i, pair in enumerate(pairs)]
        self.priors = [
            FinitePart(architecture, block, part.prior_width, index)
            if chosen.is_complete and part.prior_width
            else None
            for index, (block, part) in enumerate(zip(architecture.blocks, self.parts, strict=True))
        ]
        widths = tuple(part.size + part.prior_width * chosen.is_complete for part in self.parts)
        super().__init__(architecture, widths)
        self.held, self.fitted = chosen.held, tuple(part.size for part in self.parts)
        self.local, self.is_short = frozenset(local), chosen.is_short and not chosen.is_complete
        anchors = (state["anchors"] for state in chosen.states if "anchors" in state)
        self.own_anchors = sum(z.shape[1] for z in anchors if z.ndim > 2)

    @property
    def factor_entries(self) -> int:
        """What :meth:`functions` keeps for each setting. A held one's factors are kept anyway."""
        keeping = (part for part in self.parts if isinstance(part, PointwiseBlock))
        return 0 if self.held else sum(part.size**2 for part in keeping)

    def blocks(
        self, x: Tensor, setting: Setting, weights: Weights
    ) -> Iterator[tuple[Tensor, Tensor]]:
        for part, prior in zip(self.parts, self.priors, strict=True):
            yield _features(part, prior, x, setting).to(x.dtype), x.new_ones(1, 1)

    def functions(
        self, setting: Setting, weights: Weights, outputs: Sequence[Tensor]
    ) -> Callable[[Tensor], list[Tensor]]:
        functions = []
        for part, prior, output in zip(self.parts, self.priors, outputs, strict=True):
            fitted, others = output.split([part.size, output.shape[-2] - part.size], -2)
            draw = prior.function(setting, others, None) if prior else None
            functions.append(part.function(setting, fitted, draw))
        return lambda x: [function(x).to(x.dtype) for function in functions]


class FinitePart:
    """A frozen draw: a prior network, or the part for inputs that inference itself moves."""

    prior_width = 0

    def __init__(self, architecture: Architecture, block: Block, size: int, seed: int) -> None:
        found = {f.unit: smoothness(f, architecture.units[f.unit]) for f in block.factors}
        self._fine = {
            k: fine_unit(nu) for k, nu in found.items() if nu and k not in architecture.shaped
        }
        architecture = replace(architecture, units=self._units(architecture.units))
        self.size, self._frozen = size, FrozenBlock(architecture, block, size, seed)

    def features(self, x: Tensor, setting: Setting) -> Tensor:
        return product(self._hidden(x, setting))

    def function(self, setting: Setting, weight: Tensor, prior: Function | None) -> Function:
        def of_rows(x: Tensor) -> Tensor:
            units, gain = self._hidden(x, setting)
            return units @ (gain.mT * weight.to(x))

        return partial(by_rows, of_rows, at_once=_ELEMENTS_AT_ONCE // self.size)

    def _hidden(self, x: Tensor, setting: Setting) -> tuple[Tensor, Tensor]:
        return self._frozen.hidden(x, Setting(setting.values, self._units(setting.units)))

    def _units(self, units: Sequence[Unit]) -> tuple[Unit, ...]:
        return tuple(self._fine.get(index, unit) for index, unit in enumerate(units))


def described(bases: Mapping[str, Chosen]) -> str:
    """To follow the name of a method."""
    return "".join(f", with {basis.description} for {name!r}" for name, basis in bases.items())


def _features(part: Part, prior: FinitePart | None, x: Tensor, setting: Setting) -> Tensor:
    """With a prior network, they are the functions that have one weight of one each."""
    if prior is None:
        return part.features(x, setting)
    if isinstance(part, LocalBlock):
        return torch.cat([part.features(x, setting), prior.features(x, setting)], -1)
    if isinstance(part, OwnAnchors):
        return part.features(x, setting, prior.features)
    identity = torch.eye(part.size, part.size + prior.size).to(x)
    return part.function(
        setting, identity, lambda rows: pad(prior.features(rows, setting), (part.size, 0))
    )(x)


def _local_blocks(architecture: Architecture, chosen: Chosen) -> dict[int, Part]:
    """The first of them holds the rows, in order of the ``outputs``, which have so many each."""
    own = {index: state for index, state in enumerate(chosen.states) if "neighbours" in state}
    if not own:
        return {}
    blocks = [AnchoredBlock(architecture.blocks[i], state["anchors"]) for i, state in own.items()]
    priors = [FinitePart(architecture, one.block, PRIOR_WIDTH, 0).features for one in blocks]
    first, setting = own[min(own)], architecture.setting(chosen.held or {})
    sizes = first["outputs"].tolist() if "outputs" in first else len(first["rows"])
    names = [name for name in ROW_STATE if name in first]
    parts = zip(*(first[name].split(sizes) for name in names), strict=True)
    states = ({**first, **dict(zip(names, one, strict=True))} for one in parts)
    outputs = [Kriging(blocks, priors, setting, one, first.get("narrowing")) for one in states]
    count = int(first["neighbours"])
    widths = [one.prior_width * ("is_grouped" in first) for one in blocks]
    return {index: LocalBlock(outputs, k, count, widths[k]) for k, index in enumerate(own)}


def _part(architecture: Architecture, block: Block, state: State) -> Part:
    if "is_pointwise" in state:
        return PointwiseBlock(anchored(block, state["anchors"]))
    if "anchors" in state:
        part = anchored(block, state["anchors"])
        # The fit left what those anchors miss to other terms, so draws omit it.
        part.prior_width *= "is_truncated" not in state
        return part
    if "frequencies" in state:
        return LearnedBlock(block, state)
    return FinitePart(architecture, block, int(state["width"]), 0)


def _count(state: State) -> str:
    return f"{state['anchors'].shape[-2]}{' own' * (state['anchors'].ndim > 2)}"


def _describe(state: State) -> str:
    if "anchors" in state:
        local = f" plus {int(state['neighbours'])} neighbours" if "neighbours" in state else ""
        return f"{_count(state)} anchors{local}"
    if "frequencies" in state:
        local = " with a local correction" * ("residuals" in state)
        return f"{state['frequencies'].shape[-1]} learned frequencies{local}"
    return f"{int(state['width'])} frozen units"
