"""What a model's modules hold besides their fitted parameters: buffers, other weights and modes."""

import threading
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import pyro
import torch
from pyro.nn import PyroModule
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from .._util.pyro_compat import site_name
from ..nn.events import Layer
from ..nn.layer import GPPriorBNN
from .arguments import Model
from .sites import Site

# By module, its tensors and those below, whose names no attribute can have.
States = dict[str, dict[str, Tensor]]
_EVAL, _MEAN, _VARIANCE = ".eval", ".mean", ".variance"
_BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm


class LendStates(Messenger):
    """Gives each module that ``model`` calls or registers its ``states``, until ``undo`` closes.

    A module may be anywhere, so it is found when that happens. Its name is its class, the name
    that Pyro knows it by, its place among others like it, and its path within that module.
    """

    def __init__(self, model: Model, states: States, undo: ExitStack) -> None:
        super().__init__()
        self.model, self.states, self.undo = model, states, undo
        self.names: dict[nn.Module, str | None] = {}
        self.counts: Counter[str] = Counter()
        self.params: dict[nn.Parameter, str] = {}
        # The modules' own tensors, and what each call of a BatchNorm took from its rows.
        self.own: dict[str, dict[str, Tensor]] = {}
        self.batches: dict[str, list[Tensor]] = {}
        self._plain: dict[nn.Parameter, tuple[str, str]] = {}
        self._called: set[nn.Module] = set()

    def __enter__(self) -> Any:
        self._thread = threading.get_ident()
        if isinstance(owner := getattr(self.model, "__self__", None), nn.Module):
            self._on_call(owner, ())
        # It sends the handlers no message about buffers or frozen parameters.
        self._register, pyro.module = pyro.module, self._on_register
        self._hook = register_module_forward_pre_hook(self._on_call)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._hook.remove()
        pyro.module = self._register
        super().__exit__(*exception)

    def found(self, fitted: Mapping[str, Tensor]) -> States:
        """The states that the modules had, without the ``fitted`` parameters."""
        states = {name: dict(own) for name, own in self.own.items()}
        for parameter, (name, key) in self._plain.items():
            if self.params.get(parameter) not in fitted:
                states[name][key] = parameter.detach()
        for name, batches in self.batches.items():
            if batches and all(batch.equal(batches[0]) for batch in batches):
                states[name] |= {_MEAN: batches[0][0], _VARIANCE: batches[0][1]}
        return {name: {k: v.clone() for k, v in own.items()} for name, own in states.items() if own}

    def complaints(self, fitted: Mapping[str, Tensor]) -> set[str]:
        found = {
            f"The module {name} normalises by the rows that it is given, so each prediction "
            "depends on the other rows. Call .eval() on it, with track_running_stats=True."
            for name in self.batches
        }
        unmet = sorted(self.states.keys() - self.names.values())
        own = self.found(fitted) if unmet else {}
        if new := [
            k for k, state in own.items() if k not in self.states and state.keys() - {_EVAL}
        ]:
            found.add(
                f"The fit had the modules {unmet}, but the model calls {new}, which keep their own "
                "buffers and weights. Give them the classes and names of the fit."
            )
        for name in unmet:
            label, _, place = name.partition("#")
            if 0 < self.counts[label] <= int(place.partition(".")[0]):
                found.add(
                    f"The model calls fewer modules {label} than in the fit, so they may get each "
                    "other's buffers. Make them attributes of one module that the model calls."
                )
        return found

    def _pyro_param(self, msg: Site) -> None:
        for parameter in msg["args"][1:2]:
            if isinstance(parameter, nn.Parameter):
                self.params[parameter] = msg["name"]

    def _pyro_gpprior(self, msg: Site) -> None:
        if isinstance(layer := msg["args"][0], Layer):  # Its activations are the prior's.
            for unit in layer.network.architecture.units:
                self.names |= dict.fromkeys(unit.activation.modules())

    def _on_register(self, name: str, nn_module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        self._register(name, nn_module, *args, **kwargs)
        if threading.get_ident() == self._thread:
            self._meet(nn_module, name)
        return nn_module

    def _on_call(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if threading.get_ident() != self._thread:
            return
        self._meet(module)
        for child in () if module in self._called else module.modules():
            self._called.add(child)
            if _reads_its_rows(child) and (name := self.names.get(child)):
                self.batches.setdefault(name, [])  # Within compiled code, its calls go unseen.
        if inputs and _reads_its_rows(module) and (name := self.names[module]):
            rows = inputs[0].detach().transpose(0, 1).flatten(1)
            moments = torch.stack([rows.mean(1), rows.var(1, correction=0)])
            self.batches[name] = [*self.batches.get(name, [])[-8:], moments]

    def _meet(self, root: nn.Module, known: str = "") -> None:
        if root in self.names:
            return
        known = next((self.params[p] for p in root.parameters() if p in self.params), known)
        known = site_name(root) if isinstance(root, PyroModule) else known.partition("$$$")[0]
        label, stored = f"{type(root).__name__}({known.replace('#', '')})", root.state_dict()
        for path, module in root.named_modules():
            if module in self.names:
                continue
            self.names[module] = name = f"{label}#{self.counts[label]}.{path}".rstrip(".")
            if not isinstance(module, GPPriorBNN):  # Its fingerprint covers it.
                buffers = module.named_buffers(recurse=False)
                lasting = {k: v for k, v in buffers if f"{path}.{k}".lstrip(".") in stored}
                self._lend(module, name, lasting)
        self.counts[label] += 1

    def _lend(self, module: nn.Module, name: str, buffers: dict[str, Tensor]) -> None:
        state, own = self.states.get(name, {}), {k: v for k, v in buffers.items() if _is_plain(v)}
        lent = own | {k: v for k, v in state.items() if getattr(module, k, 0) is None or k in own}
        self.own[name] = own if module.training else own | {_EVAL: torch.tensor(True)}
        self.undo.callback(setattr, module, "training", module.training)
        module.training &= _EVAL not in state
        if _MEAN in state:
            # The fitted function is the one that normalised by the training rows.
            lent |= {"running_mean": state[_MEAN], "running_var": state[_VARIANCE]}
            module.training = False
        for key, value in lent.items():
            self.undo.callback(setattr, module, key, before := getattr(module, key))
            setattr(module, key, (value if before is None else value.to(before)).clone())
        for key, parameter in module.named_parameters(recurse=False):
            is_own = isinstance(parameter, nn.Parameter) and not isinstance(module, PyroModule)
            if is_own and _is_plain(parameter):
                self._plain[parameter] = name, key
                if key in state:
                    self.undo.callback(setattr, parameter, "data", parameter.data)
                    parameter.data = state[key].to(parameter).clone()


class SpareModules(LendStates):
    """Lets a fit work on copies of what the modules that it meets hold, until ``undo`` closes."""

    def __init__(self, model: Model, undo: ExitStack) -> None:
        super().__init__(model, {}, undo)

    def _lend(self, module: nn.Module, name: str, buffers: dict[str, Tensor]) -> None:
        self.undo.callback(_empty_later_buffers, module, set(module.state_dict()))
        super()._lend(module, name, buffers)
        for parameter in filter(self._plain.__contains__, module.parameters(recurse=False)):
            self.undo.callback(setattr, parameter, "grad", parameter.grad)
            self.undo.callback(setattr, parameter, "data", parameter.data)
            parameter.data, parameter.grad = parameter.data.clone(), None


def _empty_later_buffers(module: nn.Module, before: set[str]) -> None:
    """Those that a first run filled, and that a posterior keeps."""
    later = module.state_dict().keys() - before
    for key in later & dict(module.named_buffers(recurse=False)).keys():
        setattr(module, key, None)


def settled(first: States, second: States, is_whole: bool) -> States:
    """What two draws agree on. The rest is the model's to set, as it does in each run.

    Unless the runs saw all the rows, a BatchNorm's running statistics are the better ones.
    """
    states = {
        name: {key: v for key, v in own.items() if _same(v, second.get(name, {}).get(key))}
        for name, own in first.items()
    }
    for own in states.values():
        if not {_MEAN, _VARIANCE} <= own.keys():
            own.pop(_MEAN, None)
        elif not is_whole and "running_mean" in own:
            own |= {_MEAN: own["running_mean"], _VARIANCE: own["running_var"]}
    return {name: own for name, own in states.items() if own}


def _same(a: Tensor, b: Tensor | None) -> bool:
    return b is not None and a.shape == b.shape and a.allclose(b, 0, 0, equal_nan=True)


def _is_plain(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided


def _reads_its_rows(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm) and (module.training or module.running_mean is None)
