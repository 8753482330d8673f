"""Optimised values: kept out of the user's modules and store, and put back for prediction."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import get_plates
from torch import Tensor, nn

from .._util.pyro_compat import claim_parameters, private_param_store
from .arguments import Model
from .sites import Site


def leaf_of(site: Site) -> Tensor:
    """The unconstrained tensor that an optimiser moves."""
    store = pyro.get_param_store()
    value = store[site["name"]] if site["name"] in store else site["value"]
    return value.unconstrained() if hasattr(value, "unconstrained") else value


def whole_value(site: Site) -> Tensor:
    """A copy of a parameter's value, of which a subsampling plate shows the site only a part."""
    store = pyro.get_param_store()
    return (store[site["name"]] if site["name"] in store else site["value"]).detach().clone()


def give_own_memory(leaves: Iterable[Tensor]) -> None:
    """A leaf may be a view of the user's data, and fused optimisers ignore its strides."""
    for leaf in leaves:
        leaf.data = leaf.data.clone(memory_format=torch.contiguous_format)
        leaf.grad = None if leaf.grad is None else leaf.grad.contiguous()


@contextmanager
def restored(leaves: Iterable[Tensor]) -> Iterator[None]:
    """Train ``leaves`` in memory of their own, and then give them the user's back, untouched."""
    saved = [(leaf, leaf.data, leaf.grad) for leaf in leaves]
    try:
        give_own_memory(leaf for leaf, *_ in saved)
        yield
    finally:
        for leaf, data, grad in saved:
            leaf.data, leaf.grad = data, grad


class CollectLeaves(Messenger):
    def __init__(self) -> None:
        super().__init__()
        self.leaves: dict[str, Tensor] = {}

    def _pyro_post_param(self, msg: Site) -> None:
        if self.leaves.setdefault(msg["name"], leaf := leaf_of(msg)) is not leaf:
            raise ValueError(
                f"Two parameters are named {msg['name']!r}, so only one would be fitted. Make "
                "their modules attributes of one PyroModule, or give each its own name."
            )


class ReplayParams(Messenger):
    def __init__(self, params: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.params = params
        self._swapped: dict[nn.Parameter, Tensor] = {}

    def __exit__(self, *exception: Any) -> None:
        while self._swapped:
            parameter, data = self._swapped.popitem()
            parameter.data = data
        super().__exit__(*exception)

    def _pyro_param(self, msg: Site) -> None:
        value = self.params.get(msg["name"])
        if value is None:
            return
        msg["value"] = value
        # A module uses its plain parameters directly, whatever pyro.param returns.
        for parameter in msg["args"][1:2]:
            if isinstance(parameter, nn.Parameter):
                self._swapped.setdefault(parameter, parameter.data)
                parameter.data = value.to(parameter)


class KeepOwnValues:
    """A hook that stops a guide from taking the values of another of its name from the store."""

    def __init__(self, leaves: Mapping[str, Any]) -> None:
        self.leaves = leaves

    def __call__(self, guide: nn.Module, args: Any) -> None:
        claim_parameters(self.leaves.items())


class InheritParams(Messenger):
    """Gives plain ``pyro.param`` statements the values that the store holds now."""

    def __init__(self) -> None:
        super().__init__()
        self.values = {k: v.detach().clone() for k, v in pyro.get_param_store().items()}

    def _pyro_param(self, msg: Site) -> None:
        # A module brings its own values, which another of the same name must not replace.
        is_modules = msg["name"] in pyro.get_param_store() or pyro.settings.get(
            "module_local_params"
        )
        if not is_modules and not any(isinstance(arg, nn.Parameter) for arg in msg["args"]):
            msg["value"] = self.values.get(msg["name"])


class FittedGuide:
    """A guide that runs on a snapshot of the parameters, and passes on which layers are frozen."""

    def __init__(
        self, guide: Model, params: Mapping[str, Tensor], empty: Sequence[str], description: str
    ) -> None:
        self._guide, self._params = guide, params
        self._empty, self._description = empty, description

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for name in self._empty:
            pyro.sample(name, dist.Delta(torch.empty(0), event_dim=1))
        with private_param_store(), ReplayParams(self._params):
            return self._guide(*args, **kwargs)

    def __repr__(self) -> str:
        return f"FittedGuide({self._description})"


class OneOfTheDraws:
    """The guide of a fit that has draws but no density."""

    def __init__(self, samples: Mapping[str, Tensor]) -> None:
        self._samples = samples

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        if get_plates():
            raise ValueError(
                "This guide draws one sample at a time. Use Predictive(parallel=False), or pass "
                "posterior.samples to it instead of the guide."
            )
        index = int(torch.randint(len(next(iter(self._samples.values()))), ()))
        values = {name: value[index] for name, value in self._samples.items()}
        return {k: pyro.sample(k, dist.Delta(v, event_dim=v.ndim)) for k, v in values.items()}
