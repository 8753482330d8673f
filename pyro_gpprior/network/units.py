"""One kind of hidden unit: its learned scales and its activation."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .activations import Periodic
from .backend import backend_of

SCALES = ("hidden_weight", "hidden_bias", "output_weight", "output_bias")
STATE = "activation."


class Points(NamedTuple):
    """Inputs as a unit sees them: ``z``, ``(..., rows, size)``, and ``phase``, ``(..., rows)``."""

    z: Tensor
    phase: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Unit:
    """``s_w phi(phase + w . (s_w0 z) + s_b0 b)`` for standard normal ``w`` and ``b``.

    ``values`` holds the scales (``output_bias`` only if there is one) and the activation's state,
    in float64; ``activation`` gives only the form. A hypernetwork can add batch dimensions.
    """

    activation: nn.Module
    values: Mapping[str, Tensor]
    # Whether the covariance matches the target's everywhere, not only on the fitted domain.
    is_global: bool = False
    batch_shape: tuple[int, ...] = ()
    # Whether a hypernetwork has taken it from the kernel that its factors are labelled with.
    is_reshaped: bool = False

    @classmethod
    def build(
        cls, activation: nn.Module, *, is_global: bool = False, **scales: Tensor | float
    ) -> "Unit":
        values = {"hidden_weight": 1.0, "hidden_bias": 1.0, "output_weight": 1.0, **scales}
        tensors = {name: torch.as_tensor(v, dtype=torch.float64) for name, v in values.items()}
        tensors["hidden_weight"] = tensors["hidden_weight"].reshape(-1)
        for name, value in activation.double().state_dict().items():
            tensors[STATE + name] = value.clone()
        return cls(activation, tensors, is_global)

    @property
    def is_periodic(self) -> bool:
        return type(self.activation) is Periodic

    @property
    def is_spectral(self) -> bool:
        """Whether its covariance is stationary, and so the mixture that :attr:`spectrum` gives."""
        return self.is_periodic and self.is_global

    @property
    def has_bias(self) -> bool:
        return "output_bias" in self.values

    @property
    def scales(self) -> dict[str, Tensor]:
        return {name: self.values[name] for name in SCALES if name in self.values}

    @property
    def state(self) -> dict[str, Tensor]:
        return {k.removeprefix(STATE): v for k, v in self.values.items() if k not in SCALES}

    @property
    def terms(self) -> tuple[Tensor, Tensor, Tensor]:
        """A periodic activation's amplitudes, frequencies and phases."""
        state = self.state
        return state["amplitude"], state["frequency"], state["phase"]

    @property
    def spectrum(self) -> tuple[Tensor, Tensor]:
        """The variance and frequency of each of its terms, ``(..., terms)``."""
        amplitude, frequency, _ = self.terms
        return (self.values["output_weight"][..., None] * amplitude) ** 2 / 2, frequency

    @property
    def magnitudes(self) -> set[str]:
        periodic = (STATE + "amplitude", STATE + "frequency") if self.is_periodic else ()
        return {*SCALES, *periodic}

    def trainable(self, learn: tuple[str, ...]) -> tuple[str, ...]:
        """The names in ``values`` that ``learn`` covers."""
        parameters = [STATE + k for k, v in self.activation.named_parameters() if v.requires_grad]
        scales = self.scales if "scales" in learn else ()
        return (*scales, *(parameters if "activation" in learn else ()))

    def size(self, names: tuple[str, ...]) -> int:
        return sum(self.values[name].numel() for name in names)

    def replace(self, values: Mapping[str, Tensor]) -> "Unit":
        return dataclasses.replace(self, values={**self.values, **values})

    def with_terms(self, amplitude: Tensor, frequency: Tensor, phase: Tensor) -> "Unit":
        terms = {"amplitude": amplitude, "frequency": frequency, "phase": phase}
        return self.replace({STATE + name: value for name, value in terms.items()})

    def moved(self, names: tuple[str, ...], step: Tensor) -> "Unit":
        """Move ``names`` by the flat ``step``: in logarithms where a value is a magnitude."""
        xp, batch, magnitudes = backend_of(step), step.shape[:-1], self.magnitudes
        values = {
            k: xp.broadcast_to(xp.move(v, step), (*batch, *v.shape)) for k, v in self.values.items()
        }
        sizes = [self.values[name].numel() for name in names]
        for name, part in zip(names, xp.split(step, sizes, -1), strict=True):
            value, part = values[name], part.reshape(values[name].shape)
            values[name] = value * xp.exp(part) if name in magnitudes else value + part
        return Unit(self.activation, values, self.is_global, tuple(batch))

    def scale(self, name: str, like: Tensor) -> Tensor:
        """A scale, shaped to multiply ``(..., rows, columns)``."""
        return backend_of(like).cast(self.values[name], like).reshape(*self.batch_shape, 1, -1)

    def activate(self, u: Tensor) -> Tensor:
        xp = backend_of(u)
        if self.is_periodic:
            return xp.cosine_sum(u, *self.terms)
        state = {name: xp.move(value, u) for name, value in self.state.items()}
        if not self.batch_shape:
            return xp.activate(self.activation, state, u)
        batch = xp.broadcast_shapes(self.batch_shape, u.shape[:-2])

        def members(tensor: Tensor, batch_dims: int) -> Tensor:
            event = tensor.shape[batch_dims:]
            return xp.broadcast_to(tensor, batch + event).reshape(math.prod(batch), *event)

        state = {name: members(value, len(self.batch_shape)) for name, value in state.items()}
        results = xp.map(partial(xp.activate, self.activation), state, members(u, u.ndim - 2))
        return results.reshape(batch + u.shape[-2:])

    def hidden(self, points: Points, weight: Tensor, bias: Tensor) -> Tensor:
        """``phi`` for weights ``(..., size, width)`` and biases ``(..., 1, width)``."""
        z = points.z
        weight = weight * self.scale("hidden_weight", z).mT
        bias = bias * self.scale("hidden_bias", z)
        if z.ndim == weight.ndim == bias.ndim == 2:
            u = backend_of(z).addmm(bias, z, weight)
        else:
            u = z @ weight + bias
        return self.activate(u if points.phase is None else u + points.phase[..., None])
