"""One arithmetic for PyTorch and JAX. In this package ``Tensor`` stands for either's arrays."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce, singledispatch
from typing import Any

import torch
from torch import Tensor, nn

from .._util.heap import chunk_size, join_rows
from .._util.warnings import GPPriorWarning, warn
from .cosine_sum import cos_and_sin, cosine_sum
from .exponential_sum import exponential_sum

_ELEMENTS_AT_ONCE = 2**20

State = Mapping[str, Tensor]


class Backend:
    """An array library, by convention ``xp``: its functions, and those that libraries differ in.

    This one is PyTorch's. ``numpyro/backend.py`` overrides it for JAX.
    """

    library: Any = torch
    more_precision = "Keep x in float64"
    cosine_sum, cos_and_sin = staticmethod(cosine_sum), staticmethod(cos_and_sin)
    exponential_sum, silu = staticmethod(exponential_sum), staticmethod(nn.functional.silu)

    def __getattr__(self, name: str) -> Any:
        vars(self)[name] = found = getattr(self.library, name)  # The next look-up is a plain one.
        return found

    def cast(self, value: Tensor, like: Tensor, *, double: bool = False) -> Tensor:
        """Beside ``like``, and in its precision, or else in the highest."""
        return value.to(like.device, torch.float64 if double else like.dtype)

    def move(self, value: Tensor, like: Tensor) -> Tensor:
        """As :meth:`cast`, but whole numbers stay whole."""
        return value.to(like if value.is_floating_point() else like.device)

    def known(self, x: Tensor, like: Tensor) -> Tensor:
        """Inputs, beside ``like``, with all their digits until they have been centred."""
        return self.cast(x, like, double=True)

    def solve_triangular(self, a: Tensor, b: Tensor, *, upper: bool) -> Tensor:
        return torch.linalg.solve_triangular(a, b, upper=upper)

    def standardise(self, x: Tensor, centre: Sequence[float], spread: Sequence[float]) -> Tensor:
        return (x - x.new_tensor(centre)) / x.new_tensor(spread)

    def split(self, value: Tensor, sizes: Sequence[int], axis: int) -> Sequence[Tensor]:
        return value.split(list(sizes), axis)

    def join_columns(self, parts: Sequence[Tensor]) -> Tensor:
        """Concatenate along the last axis, and broadcast along the others."""
        if len(parts) == 1:
            return parts[0]
        shape = self.broadcast_shapes(*(part.shape[:-1] for part in parts))
        return self.concatenate([self.broadcast_to(p, (*shape, p.shape[-1])) for p in parts], -1)

    def activate(self, module: nn.Module, state: State, u: Tensor) -> Tensor:
        """The module's form, with the values of ``state``."""
        return torch.func.functional_call(module, dict(state), (u,))

    def map(self, function: Callable[[State, Tensor], Tensor], state: State, u: Tensor) -> Tensor:
        """``function`` of each entry along the first axis."""
        members = ({name: value[index] for name, value in state.items()} for index in range(len(u)))
        return torch.stack([function(*pair) for pair in zip(members, u, strict=True)])

    def by_chunks(
        self, function: Callable[[Tensor], list[Tensor]], x: Tensor, per_row: int, count: int
    ) -> list[Tensor]:
        """The ``count`` results of ``function(x)``, rows on axis -2, a cache-full at a time."""
        if len(chunks := x.split(chunk_size(_ELEMENTS_AT_ONCE // per_row, x), -2)) == 1:
            return function(x)
        parts = (dict(enumerate(function(chunk))) for chunk in chunks)
        return list(join_rows(parts, dict.fromkeys(range(count), -2), x.shape[-2]).values())

    def is_trial(self, value: Tensor) -> bool:
        """Whether inference may have chosen the value, as a wild trial that it will reject."""
        return value.requires_grad

    def warn_if(self, flags: Tensor, message: str, category: type[GPPriorWarning]) -> None:
        if flags.any():
            warn(message, category)

    def refuse(self, wrong: Tensor, message: str) -> None:
        """Raises with the first entry that is not zero."""
        if not isinstance(wrong, Tensor):
            return _Refusal.forward(wrong, message)
        _Refusal.apply(wrong.detach(), message)


class _Refusal(torch.autograd.Function):
    """Under ``vmap``, only such a function can read values."""

    @staticmethod
    def forward(wrong: Tensor, message: str) -> None:
        if (wrong != 0).any():
            raise ValueError(f"Got {wrong[wrong != 0][0].item():g}. {message}")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: None) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, wrong: Tensor, message: str) -> tuple[None, None]:
        return _Refusal.apply(wrong, message), None


_TORCH = Backend()


@singledispatch
def backend_of(array: Any) -> Backend:
    """The backend of an array. Importing ``pyro_gpprior.numpyro`` registers JAX's."""
    return _TORCH


def total(parts: Iterable[Tensor]) -> Tensor:
    """Unlike ``sum``, it spends no pass on adding a zero."""
    return reduce(operator.add, parts)


def product(parts: Iterable[Tensor]) -> Tensor:
    return reduce(operator.mul, parts)
