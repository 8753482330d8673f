"""Whether two runs of a model agree, although each draws noise of its own."""

from collections.abc import Iterator
from typing import Any

import torch
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution, Transform

from .._util.pyro_compat import is_deterministic
from .sites import Run

# Beside a tensor's range and its largest value: what rounding in float32 can explain.
_SHARE_OF_RANGE, _SHARE_OF_LARGEST = 1e-3, 1e-5

Contents = dict[tuple[str, ...], Tensor]


def contents(run: Run) -> Contents:
    """Each site's value, by ``(name,)``, and the tensors of its distribution, by longer keys."""
    found: Contents = {}
    for name, site in run.sites.items():
        if site["type"] == "sample" and not site_is_subsample(site):
            found |= _tensors(site["value"], (name,))
            if not is_deterministic(site):  # In a plate, its distribution is rows by rows.
                found |= _tensors(site["fn"], (name, "fn"))
    for index, event in enumerate(run.layers.evaluated):
        found |= _tensors(list(event.parts), (event.layer.name, "call", str(index)))
    return found


def check_agreement(a: Contents, b: Contents) -> None:
    for key in a | b:
        # A distribution computes some of its tensors only when asked.
        is_same = agree(a[key], b[key]) if key in a and key in b else key[1:2] == ("fn",)
        if not is_same:
            raise RuntimeError(f"{key[0]!r} differs between the runs.")


def agree(a: Tensor, b: Tensor) -> bool:
    if (is_same := a.equal(b)) or a.shape != b.shape or not a.is_floating_point():
        return is_same
    finite = a[a.isfinite()]
    low, high = map(float, finite.aminmax()) if len(finite) else (0.0, 0.0)
    slack = _SHARE_OF_RANGE * (high - low) + _SHARE_OF_LARGEST * max(high, -low)
    return torch.allclose(a, b.to(a), rtol=0, atol=slack, equal_nan=True)


def _tensors(value: Any, key: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Tensor]]:
    if isinstance(value, Tensor):
        yield key, value
    elif isinstance(value, Distribution | Transform | list):
        for name, item in enumerate(value) if isinstance(value, list) else vars(value).items():
            if not str(name).startswith("_"):  # Caches, and a transform's inverse.
                yield from _tensors(item, (*key, str(name)))
