"""Every use of a private Pyro name. tests/test_pyro_compat.py fails clearly if one changes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from itertools import takewhile
from threading import get_ident
from typing import Any

import pyro
import torch
from pyro.distributions import Delta, MaskedDistribution
from pyro.infer.autoguide import AutoContinuous, AutoGuide
from pyro.nn import PyroModule
from pyro.poutine import runtime
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.enum_messenger import EnumMessenger
from pyro.poutine.messenger import block_messengers
from pyro.poutine.plate_messenger import PlateMessenger
from pyro.poutine.subsample_messenger import SubsampleMessenger
from pyro.poutine.trace_messenger import TraceMessenger
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.utils.weak import WeakIdKeyDictionary

from .host import own_turn

PREDICTIVE_PLATE = "_num_predictive_samples"
VECTORISING_PLATES = (PREDICTIVE_PLATE, "num_particles_vectorized")
# In the `infer` of a plate's own site, if it asked for a subsample and was given every row.
SUBSAMPLES = "gpprior_subsamples"

# The parameters of this library's live modules. Weak, and never affects a module's own values.
_CLAIMED = WeakIdKeyDictionary()


def site_name(module: PyroModule, attribute: str = "") -> str:
    return ".".join(filter(None, (module._pyro_name, attribute)))


def is_deterministic(site: Mapping[str, Any]) -> bool:
    """From ``pyro.deterministic``, or left in the same form, unmarked, by a reparameteriser."""
    fn = site["fn"]
    if isinstance(fn, MaskedDistribution) and isinstance(fn.base_dist, Delta):
        return fn._mask is False
    return bool(site["infer"].get("_deterministic"))


def enumerated_sizes() -> dict[int, int]:
    """By dimension, the size of each site that this run has so far enumerated in parallel."""
    stack, sizes = runtime._PYRO_STACK, {}
    if any(isinstance(handler, EnumMessenger) for handler in stack):
        for tracer in (handler for handler in stack if isinstance(handler, TraceMessenger)):
            sites: Iterable[Any] = tracer.trace.nodes.values()
            for site in sites:
                if (dim := site.get("infer", {}).get("_enumerate_dim")) is not None:
                    sizes[dim] = site["value"].shape[dim - site["fn"].event_dim]
    return sizes


def mask_of(fn: Any) -> Tensor | bool:
    """That of a distribution's own ``.mask()``."""
    return getattr(fn, "_mask", True)


def is_predicting_from_draws() -> bool:
    """``Predictive`` conditions on them outside its mask. A model's own conditions are inside."""
    outside = takewhile(lambda h: getattr(h, "mask", None) is not False, runtime._PYRO_STACK)
    return any(isinstance(h, ConditionMessenger) and h.data for h in outside)


@contextmanager
def private_param_store() -> Iterator[None]:
    """As ``ParamStoreDict.scope``, which strips attributes from the parameters it sets aside."""
    store = pyro.get_param_store()
    with own_turn():
        saved = store._params, store._param_to_name, store._constraints
        store.clear()
        try:
            yield
        finally:
            for parameter in store._params.values():  # A weak reference, which stops pickling.
                vars(parameter).pop("unconstrained", None)
            store._params, store._param_to_name, store._constraints = saved


@contextmanager
def validation(is_enabled: bool | None = None) -> Iterator[None]:
    """As ``pyro.validation_enabled``, which does not restore PyTorch's own switch.

    ``None`` only sets that switch to Pyro's: importing Zuko turns it off.
    """
    before = Distribution._validate_args
    try:
        if is_enabled is None:
            Distribution.set_default_validate_args(pyro.distributions.is_validation_enabled())
        with nullcontext() if is_enabled is None else pyro.validation_enabled(is_enabled):
            yield
    finally:
        Distribution.set_default_validate_args(before)


@contextmanager
def outside_plates() -> Iterator[None]:
    """``poutine.block`` hides sites from the enclosing plates, but leaves their dims taken."""
    allocator = runtime._DIM_ALLOCATOR
    taken, allocator._stack = allocator._stack, []
    try:
        with block_messengers(lambda handler: isinstance(handler, PlateMessenger)):
            yield
    finally:
        allocator._stack = taken


@contextmanager
def whole_plates(most: int | None = None) -> Iterator[None]:
    """Plates ignore their ``subsample_size``, and give every row or the ``most``, evenly spaced.

    Pyro lets no handler give them another number of rows. So this replaces one of its methods,
    within a turn, and the plates of any other thread go on as before.
    """
    before, thread = SubsampleMessenger._subsample, get_ident()

    def choose(name: str, size: Any, count: int | None, indices: Any, *rest: Any) -> Any:
        if count is None or indices is not None or get_ident() != thread:
            return before(name, size, count, indices, *rest)
        if most and size > most:
            indices = torch.linspace(0, size - 1, most, dtype=torch.float64).round().long()
        mark: Any = {SUBSAMPLES: True}
        with pyro.poutine.infer_config(config_fn=lambda _: mark):
            return before(name, size, None, indices, *rest)

    SubsampleMessenger._subsample = staticmethod(choose)  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        SubsampleMessenger._subsample = staticmethod(before)  # type: ignore[method-assign]


def claim_parameters(parameters: Iterable[tuple[str, nn.Parameter]]) -> None:
    """Stop another module of the same name from lending these its values through the store.

    Values that the user put there, as ``get_param_store().load`` does, are taken over.
    """
    store = pyro.get_param_store()
    for name, parameter in parameters:
        _CLAIMED[parameter] = True
        stored = store._params.get(name)
        if stored is None or stored is parameter:
            continue
        if stored not in _CLAIMED and stored.shape == parameter.shape:
            parameter.data.copy_(stored)
        del store[name]


def wrapped_model(guide: Any) -> Any:
    """The model that an ``AutoGuide`` takes its sites from."""
    return guide._model[0] if isinstance(guide, AutoGuide) and guide._model else None


def rewrap_model(guide: AutoGuide, wrap: Callable[[Any], Any]) -> None:
    guide._model = (wrap(guide._model[0]),)


class FlatGuide(AutoContinuous):
    """``AutoContinuous`` with hooks of its own, and copies that leave the original whole."""

    def _build(self, start: Tensor) -> None:
        raise NotImplementedError

    def _unpack(self, latent: Tensor) -> dict[str, Tensor]:
        return {
            site["name"]: torch.distributions.biject_to(site["fn"].support)(value)
            for site, value in self._unpack_latent(latent)
        }

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        self._build(self._init_loc())

    def __getstate__(self) -> dict[str, Any]:
        return PyroModule.__getstate__(self) | {"_model": None, "master": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "FlatGuide":
        clone = memo[id(self)] = type(self).__new__(type(self))
        memo[id(self.prototype_trace)] = self.prototype_trace
        clone.__setstate__(deepcopy(self.__getstate__(), memo) | {"_model": self._model})
        return clone
