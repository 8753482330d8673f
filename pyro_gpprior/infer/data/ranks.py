"""The processes that share one fit, each with its own shard of the rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
import torch.distributed as distributed
from torch import Tensor

T = TypeVar("T")


class RankLost(RuntimeError):
    """Another process has died or timed out."""


@dataclass(frozen=True)
class Ranks:
    """With one process, every method leaves its input as it is."""

    index: int = 0
    count: int = 1
    # This rank's fraction of all the rows.
    share: float = 1.0
    # Whether the user asked for ranks, or a running process group implied them.
    is_explicit: bool = False

    @classmethod
    def join(cls, wanted: bool | None) -> "Ranks":
        is_ready = distributed.is_available() and distributed.is_initialized()
        if wanted and not is_ready:
            raise ValueError(
                "distributed=True needs a process group. Start the script with torchrun, and call "
                "torch.distributed.init_process_group() first."
            )
        if wanted is False or not is_ready:
            return cls()
        return cls(distributed.get_rank(), distributed.get_world_size(), is_explicit=bool(wanted))

    def gather(self, value: T) -> list[T]:
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        with _noticing_losses():
            distributed.all_gather_object(values, value)
        return values

    def mean(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Each tensor's mean over the ranks, weighted by their rows, in one exchange."""
        if self.count == 1:
            return list(tensors)
        device = "cpu" if "cpu:" in distributed.get_backend_config() else "cuda"
        flat = torch.cat([t.detach().to(device, torch.float64).flatten() for t in tensors])
        flat *= self.share
        with _noticing_losses():
            distributed.all_reduce(flat)
        parts = flat.split([tensor.numel() for tensor in tensors])
        return [part.view(t.shape).to(t) for part, t in zip(parts, tensors, strict=True)]

    def total(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Each tensor's sum over the ranks."""
        return replace(self, share=1.0).mean(tensors)

    def agree_on(self, tensors: Sequence[Tensor]) -> None:
        """Give every rank the first one's values, in place."""
        if self.count == 1:
            return
        first, *others = self.gather([tensor.detach().cpu() for tensor in tensors])
        if any([t.shape for t in other] != [t.shape for t in first] for other in others):
            raise ValueError("The ranks have different parameters. Give each the same model.")
        for tensor, value in zip(tensors, first, strict=True):
            tensor.data.copy_(value)


@contextmanager
def _noticing_losses() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLost(
            "Another rank has died or timed out. With checkpoint=, run the script again to resume."
        ) from error
