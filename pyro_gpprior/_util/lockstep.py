"""Run code that was written for one draw on many at once, under ``torch.vmap``."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_EMPTY = (torch.empty, torch.empty_like, Tensor.new_empty)
_FROM_VMAP = "There is a performance drop|An output with one or more elements was resized"
# Smaller tensors are not worth measuring.
_SMALL = 256


class Lockstep(TorchFunctionMode):
    """What ``vmap`` lacks for a model: branches on which all the draws agree, and random fills.

    ``largest`` is the size of one draw's largest tensor so far.
    """

    def __init__(self, position: Tensor) -> None:
        super().__init__()
        self._position, self._is_outside, self.largest = position, False, _SMALL
        self.error: Exception | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if self._is_outside:
            return func(*args, **kwargs or {})
        try:
            return self._call(func, args, kwargs)
        except (RuntimeError, IndexError) as error:
            self.error = error
            raise

    def _call(self, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if func is Tensor.__bool__:
            return self._agreed(args[0])
        if func is Tensor.new and isinstance(args[-1], torch.Size):
            func = Tensor.new_empty
        result = func(*args, **kwargs or {})
        if func in _EMPTY and result.numel():  # A sampler fills it in place, anew for each draw.
            result = self._position.new_empty(
                result.shape, dtype=result.dtype, device=result.device
            )
        if isinstance(result, Tensor):
            # A solve copies its matrix for each draw, even if they share it.
            is_solve = "solve" in getattr(func, "__name__", "")
            size = max(map(_stored_size, (result, *args[: 2 * is_solve])))
            if size > self.largest and len(self._of_all_draws(result)) > 1:
                self.largest = size
        return result

    def outside(self, function: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> list[Tensor]:
        """Call ``function`` once, on plain tensors.

        They and its results have a first axis of draws, of size one where the draws share a value.
        """
        self._is_outside = True
        try:
            return list(_Outside.apply(function, self._position, *tensors))
        finally:
            self._is_outside = False

    def _of_all_draws(self, value: Tensor) -> Tensor:
        found: list[Tensor] = []

        def keep(plain: Tensor) -> list[Tensor]:
            found.append(plain)
            return [plain]

        self.outside(keep, value)
        return found[0]

    def _agreed(self, flag: Tensor) -> bool:
        try:
            return bool(flag)
        except RuntimeError:
            flags = self._of_all_draws(flag)
            if flag.numel() != 1 or flags.any() != flags.all():
                raise
            return bool(flags.all())


class _Outside(torch.autograd.Function):
    """PyTorch calls a function's own ``vmap`` rule with the transform switched off."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, dims: Any, function: Any, position: Tensor, *tensors: Tensor) -> Any:
        if dims[1] is None:
            raise RuntimeError("The model has a vmap of its own.")
        pairs = zip(tensors, dims[2:], strict=True)
        results = function(*(t[None] if dim is None else t.movedim(dim, 0) for t, dim in pairs))
        return (
            tuple(one if len(one) > 1 else one[0] for one in results),
            tuple(0 if len(one) > 1 else None for one in results),
        )


def _stored_size(value: Tensor) -> int:
    if value.numel() <= _SMALL:
        return 0
    return math.prod(size for size, step in zip(value.shape, value.stride(), strict=True) if step)


def in_lockstep(
    function: Callable[[dict[str, Tensor], Lockstep], Any], values: Mapping[str, Tensor], count: int
) -> Any:
    """The tensors that ``function`` gives for each of ``count`` draws of ``values``, stacked."""

    def one(position: Tensor, own: dict[str, Tensor]) -> Any:
        with Lockstep(position) as lockstep:
            result = function(own, lockstep)
        if lockstep.error:  # The code caught it, for all the draws, though one may have caused it.
            raise lockstep.error
        return result

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _FROM_VMAP)
        return torch.vmap(one, randomness="different")(torch.arange(count), dict(values))
