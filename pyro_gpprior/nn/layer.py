"""``GPPriorBNN``."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.nn import PyroModule, PyroParam, PyroSample, pyro_method
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor

from .._util.checks import as_rows, as_tensor, broadcasts_to, check_count, warn
from .._util.pyro_compat import claim_parameters, is_conditioned, site_name
from ..distributions import MarginalNormal
from ..io import container
from ..network.network import HIDDEN_SITES, OUTPUT_SITES, Network, split_width
from ..prior import file
from ..prior.learned import LearnedPrior, Width
from . import hyperparameters as forms
from . import refusals
from .events import LayerMarginalised, LayerUsed, announce
from .function import SampledFunction
from .plates import Plates, warn_ambiguous


class GPPriorBNN(PyroModule):
    """A one-hidden-layer Bayesian network with a Gaussian process's prior.

    Its sites are ``<name>.hidden_weight``, ``.hidden_bias``, ``.output_weight``, ``.output_bias``
    (where the prior has one) and ``.<hyperparameter>``. The weights ignore a plate at ``dim=-1``,
    which must be the rows', and are batched over every other: one function for each group.

    Args:
        prior: The result of :func:`~pyro_gpprior.transfer_prior`.
        width: The number of hidden units, split equally among a sum's blocks, or one number each.
        name: The sites' prefix. A parent module's attribute name replaces it.
        output_dim: The number of independent outputs, which share the hidden units.
        freeze_hidden: ``True`` fixes one low-discrepancy draw of the hidden layer, which makes the
            function linear in its weights. ``False`` samples it. ``None`` samples it too, but lets
            :func:`~pyro_gpprior.run_svi` freeze it when it chooses the guide.
        seed: Chooses the frozen draw.
        **hyperparameters: Any of ``prior.hyperparameters``, as a number or tensor (fixed), a
            distribution (sampled) or a ``PyroParam`` (optimised).

    >>> from gpytorch.kernels import RBFKernel
    >>> from pyro_gpprior import transfer_prior
    >>> prior = transfer_prior(RBFKernel(), (-3, 3), disable_progbar=True)
    >>> f = GPPriorBNN(prior, 64, name="f", lengthscale=dist.LogNormal(0.0, 1.0))
    >>> with pyro.plate("groups", 3, dim=-2), pyro.plate("data", 10):
    ...     f(torch.linspace(-3, 3, 10)).shape
    torch.Size([3, 10])
    """

    _zero: Tensor

    def __init__(
        self,
        prior: LearnedPrior,
        width: Width = 256,
        *,
        name: str = "bnn",
        output_dim: int | None = None,
        freeze_hidden: bool | None = None,
        seed: int = 0,
        **hyperparameters: Any,
    ) -> None:
        if not isinstance(prior, LearnedPrior):
            raise TypeError(
                f"prior must be a LearnedPrior, got {type(prior).__name__}. "
                "Make one with transfer_prior(kernel, domain)."
            )
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, got {name!r}.")
        if freeze_hidden is not None and not isinstance(freeze_hidden, bool):
            raise TypeError(f"freeze_hidden must be True, False or None, got {freeze_hidden!r}.")
        super().__init__(name)
        self.prior = prior
        self._architecture = architecture = prior._architecture
        if output_dim is not None:
            output_dim = check_count(output_dim, "output_dim")
            if architecture.num_tasks not in (None, output_dim):
                raise ValueError(
                    f"The prior has {architecture.num_tasks} tasks, so output_dim cannot be "
                    f"{output_dim}. Leave it out."
                )
        widths = split_width(width, len(architecture.blocks))
        self._network = Network(architecture, widths, output_dim)
        self._freeze_hidden, self._seed = freeze_hidden, check_count(seed, "seed", minimum=0)
        if freeze_hidden:
            self._network = self._frozen_network
        self.register_buffer("_zero", torch.zeros(()), persistent=False)
        for site in self._network.shapes:
            setattr(self, site, PyroSample(partial(_weight_prior, site=site)))
        self._priors: dict[str, dist.TorchDistribution] = {}
        self._fixed: list[str] = []
        self._optimised: list[str] = []
        # A layer that its model builds anew at each run can only learn through the store.
        self._keeps_own_values = not am_i_wrapped()
        architecture.check_names(hyperparameters)
        for key, value in hyperparameters.items():
            setattr(self, key, value)

    def forward(self, x: Any, **hyperparameters: Any) -> Tensor:
        """Draw the weights and return ``(..., rows)``, or ``(..., rows, output_dim)``.

        ``x`` is ``(rows, input_dim)``, or ``(rows,)`` for one input. Keywords give values of
        hyperparameters that the model computes.
        """
        return self.sample_function(**hyperparameters)(x)

    @pyro_method
    def sample_function(self, **hyperparameters: Any) -> SampledFunction:
        """Draw the weights once, and return a function to call on several sets of inputs."""
        return self._draw(Plates.current(), hyperparameters, self._weight)

    def components(self, x: Any, **hyperparameters: Any) -> tuple[Tensor, ...]:
        """Draw the weights and return each block's values, which sum to the function."""
        return self.sample_function(**hyperparameters).components(x)

    @pyro_method
    def marginal(
        self, x: Any, noise_scale: Any, loc: Any = 0.0, **hyperparameters: Any
    ) -> dist.TorchDistribution:
        """The distribution of ``loc + f(x) + noise``, with the output weights integrated out.

        Use it outside the row plate: ``pyro.sample("y", f.marginal(x, noise), obs=y)``. The runners
        then draw the output weights exactly. Given those, it is the plain Normal and records
        ``<name>.value``. ``noise_scale`` and ``loc`` are numbers or have one entry for each row.
        """
        plates, name = Plates.current(), site_name(self)
        with plates.outside_rows() as by_row:
            refusals.check_marginal(plates.row_plate, bool(by_row), self._network)
        function = self._draw(plates, hyperparameters, self._weight_if_given)
        x = function._inputs(x)
        noise_scale = _by_row(noise_scale, "noise_scale", x, plates)
        loc = _by_row(loc, "loc", x, plates)
        if "output_weight" in function._weights:
            value = pyro.deterministic(site_name(self, "value"), function(x))
            mean, scale = (plates.restore_row_slot(v, 1) for v in (loc + value, noise_scale))
            return dist.Normal(mean, scale).to_event(1)
        refusals.check_marginal_size(plates.shape, x.shape[-2], self._network)
        features = plates.restore_row_slot(function._features(x), 2)
        announce(LayerMarginalised(name, function._network, features, function._coverage(x)))
        if pyro.poutine.get_mask() is False:
            # Predictive takes the names and shapes of what it returns from a run without draws.
            unknown = x.new_full((*plates.batch_shape, x.shape[-2]), torch.nan)
            pyro.deterministic(site_name(self, "value"), unknown)
            if is_conditioned():
                warn(
                    f"The draws hold no {name}.output_weight, so these predictions ignore the "
                    "data. Fit a model that uses marginal with run_nuts or run_svi, which add it."
                )
        noise_scale, loc = (plates.restore_row_slot(v, 1) for v in (noise_scale, loc))
        return MarginalNormal(features, noise_scale, loc)

    def covariance(self, x1: Any, x2: Any = None, **hyperparameters: Any) -> Tensor:
        """The covariance of one output: a frozen draw's own, or else the prior's.

        Nothing is sampled: a hyperparameter with a distribution keeps the kernel's value.
        """
        own = {name: getattr(self, name) for name in (*self._fixed, *self._optimised)}
        architecture = self._architecture
        setting = architecture.setting(architecture.single_values(own | hyperparameters))
        x1 = as_rows(x1, architecture.input_dim, "x1")
        a = x1.double()
        b = a if x2 is None else as_rows(x2, architecture.input_dim, "x2").to(a)
        if self._freeze_hidden:
            architecture.check_covariance_size(a, b)
            left, right = (self._network.features(x, setting, {}) for x in (a, b))
            covariance = left @ right.mT
        else:
            covariance = architecture.covariance(a, b, setting)
        return architecture.across_tasks(covariance).to(x1.dtype)

    def extra_repr(self) -> str:
        widths = self._network.widths
        width = widths[0] if len(widths) == 1 else list(widths)
        return f"{self.prior!r}, width={width}, freeze_hidden={self._freeze_hidden}"

    @cached_property
    def _frozen_network(self) -> Network:
        network = self._network
        return Network(network.architecture, network.widths, network.output_dim, self._seed)

    def __setattr__(self, name: str, value: Any) -> None:
        """A hyperparameter can be assigned in any form that the constructor takes."""
        architecture = self.__dict__.get("_architecture")
        sets_a_param = name in self.__dict__.get("_optimised", ()) and type(value) is Tensor
        if architecture is None or name not in architecture.defaults or sets_a_param:
            super().__setattr__(name, value)
            return
        value = forms.read(architecture, name, value)
        architecture.warn_if_rescaled_beyond_fit([name])
        if name in (*self._fixed, *self._optimised, *self._priors):
            delattr(self, name)
        self._priors.pop(name, None)
        self._fixed = [key for key in self._fixed if key != name]
        self._optimised = [key for key in self._optimised if key != name]
        if isinstance(value, PyroParam):
            self._optimised.append(name)
            super().__setattr__(name, value)
        elif isinstance(value, Tensor):
            self._fixed.append(name)
            self.register_buffer(name, value)
        else:
            self._priors[name] = value
            super().__setattr__(name, PyroSample(partial(_hyperparameter_prior, name=name)))

    def _draw(
        self, plates: Plates, given: Mapping[str, Any], weight: Callable[[str], Tensor | None]
    ) -> SampledFunction:
        architecture, name = self._architecture, site_name(self)
        samples, optimises = (
            any(not key.startswith("outputscale") for key in keys)
            for keys in ((*self._priors, *given), self._optimised)
        )
        layer = name, self._fingerprint, self._network, self._freeze_hidden
        announce(LayerUsed(*layer, learns_inputs=samples or optimises, samples_inputs=samples))
        values = {key: forms.from_call(architecture, key, v, plates) for key, v in given.items()}
        architecture.warn_if_rescaled_beyond_fit(given)
        for key in self._optimised if self._keeps_own_values else ():
            claim_parameters([(site_name(self, key), getattr(self, f"{key}_unconstrained"))])
        with plates.outside_rows():
            for key in (*self._fixed, *self._optimised, *self._priors):
                if key not in values:
                    values[key] = self._hyperparameter(key, plates)
            drawn = {site: weight(site) for site in self._network.shapes}
        weights = {site: value for site, value in drawn.items() if value is not None}
        network = self._network
        # run_svi freezes a layer by emptying its hidden sites, so its draws carry the choice.
        if any(weights[site].numel() == 0 for site in HIDDEN_SITES if site in weights):
            network = self._frozen_network
        weights = {
            site: self._aligned(site, value, network.shapes[site], plates)
            for site, value in weights.items()
            if site in network.shapes
        }
        setting, bounds = architecture.setting(values), self.prior.report._bounds
        return SampledFunction(name, network, setting, weights, plates, self._zero.dtype, bounds)

    def _hyperparameter(self, name: str, plates: Plates) -> Tensor:
        if name not in self._priors:
            return getattr(self, name)
        event = self._priors[name].event_shape
        value = self._aligned(name, self._weight(name), event, plates)
        batch = value.shape[: value.ndim - len(event)]
        return value.reshape(batch + self._architecture.defaults[name].shape)

    def _weight(self, site: str) -> Tensor:
        try:
            return getattr(self, site)
        except RuntimeError as error:
            if "Multiple sample sites" not in str(error):
                raise
            raise refusals.repeated_site(site_name(self, site)) from error

    def _weight_if_given(self, site: str) -> Tensor | None:
        if site not in OUTPUT_SITES:
            return self._weight(site)
        # An empty site adds nothing to the density, but a handler can put a value in it.
        value = pyro.deterministic(site_name(self, site), self._zero.new_empty(0))
        return value if value.numel() else None

    def _aligned(self, site: str, value: Tensor, event: Iterable[int], plates: Plates) -> Tensor:
        event = tuple(event)
        fits = value.shape[max(value.ndim - len(event), 0) :] == event
        aligned = plates.align(value, len(event)) if fits else None
        if aligned is None:
            raise refusals.wrong_draw(site_name(self, site), value.shape, event, plates.shape)
        return aligned

    def _fingerprint(self) -> str:
        """Changes with anything that changes which function a draw of the sites stands for."""
        description, tensors = file.encode(self._architecture)
        description["layer"] = [self._network.widths, self._network.output_dim, self._seed]
        description["frozen"] = bool(self._freeze_hidden)
        description["varied"] = sorted((*self._priors, *self._optimised))
        tensors |= {f"fixed/{name}": getattr(self, name).float() for name in self._fixed}
        return container.digest(description, tensors)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> "GPPriorBNN":
        self._priors = {name: forms.map_tensors(prior, fn) for name, prior in self._priors.items()}
        return super()._apply(fn, *args, **kwargs)


def _weight_prior(layer: GPPriorBNN, site: str) -> dist.TorchDistribution:
    shape = layer._network.shapes[site]
    return dist.Normal(layer._zero, layer._zero + 1).expand(shape).to_event(len(shape))


def _hyperparameter_prior(layer: GPPriorBNN, name: str) -> dist.TorchDistribution:
    return layer._priors[name]


def _by_row(value: Any, name: str, x: Tensor, plates: Plates) -> Tensor:
    """A noise scale or location as ``(..., 1)`` or ``(..., rows)``."""
    value, rows = as_tensor(value, name).to(x), x.shape[-2]
    if value.ndim == 0 or (not plates.has_row_slot and value.shape == plates.shape):
        if value.numel() == rows > 1 and name == "loc":
            warn_ambiguous(name, rows, "one value a draw")
        return value.unsqueeze(-1)
    expected = (*plates.batch_shape, rows)
    if not broadcasts_to(value.shape, expected) or value.shape[: -len(expected)].numel() > 1:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, but must broadcast to {expected}."
        )
    return value.reshape(value.shape[-len(expected) :])
