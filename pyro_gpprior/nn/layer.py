"""``GPPriorBNN``."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import pyro
import pyro.distributions as dist
import torch
from pyro.nn import PyroModule, PyroParam, PyroSample, pyro_method
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor

from .._util.checks import as_tensor
from .._util.host import CPU, followed_device, own_turn
from .._util.pyro_compat import claim_parameters, is_predicting_from_draws, site_name
from .._util.tracing import is_tracing
from ..distributions import MarginalNormal
from ..network.bases import HIDDEN_SITES, RESIDUAL
from ..network.frozen import FrozenBasis
from ..network.groups import SEED
from ..network.learned import LearnedBasis
from ..network.network import OUTPUT_SITES, Network
from ..prior.learned import LearnedPrior, Width
from . import events
from . import hyperparameters as forms
from .auto import runners_network
from .design import Design, repeated_site
from .events import Layer
from .function import AnnouncedDraw, SampledFunction
from .plates import Plates
from .tags import Role, Tag, Tagging, traced_name

# Beyond this, float32 takes steps of over 1e-4.
_LARGE = 1024


class GPPriorBNN(PyroModule):
    r"""A one-hidden-layer Bayesian network with a Gaussian process's prior.

    .. math:: f(x) = s_b b + s_w H^{-1/2} \sum_{j=1}^H v_j \phi(s_{w0} w_j x + s_{b0} b_j)

    The weights are standard normal; the scales and the activation are the prior's.
    Its sites are ``<name>.hidden_weight``, ``.hidden_bias``, ``.output_weight``, ``.output_bias``
    (where the prior has one) and ``.<hyperparameter>``. The weights ignore a plate at ``dim=-1``,
    which must be the rows', and are batched over every other: one function for each group.

    Args:
        prior: The result of :func:`~pyro_gpprior.transfer_prior`.
        width: The number of hidden units, split equally among a sum's blocks, or one number each.
            With ``"auto"``, :func:`~pyro_gpprior.run_svi` and :func:`~pyro_gpprior.run_nuts` choose
            the basis and its size from the data, and any other Pyro code sees 256 units. ``None``
            is the same, except that it is also 256 units under a guide of your own, or with
            ``freeze_hidden=False``.
        name: The sites' prefix. A parent module's attribute name replaces it.
        output_dim: The number of independent outputs, which share the hidden units.
        freeze_hidden: ``True`` fixes one low-discrepancy draw of the hidden layer, which makes the
            function linear in its weights. ``False`` samples it. ``None`` samples it too, but lets
            :func:`~pyro_gpprior.run_svi` freeze it when it chooses the guide.
        seed: Chooses the frozen draw.
        num_groups: The number of groups, which have a function each and share the hyperparameters
            and hidden units. Each call then takes ``group=``, and the output weights and biases
            get a first axis for the groups.
        **hyperparameters: Any of ``prior.hyperparameters``, as a number or tensor (fixed), a
            distribution (sampled) or a ``PyroParam`` (optimised). In place of an ``outputscale``,
            which is a variance, ``amplitude`` takes the sd, as does ``<term>_amplitude``.

    >>> from gpytorch.kernels import RBFKernel
    >>> from pyro_gpprior import transfer_prior
    >>> prior = transfer_prior(RBFKernel(), (-3, 3), disable_progbar=True)
    >>> f = GPPriorBNN(prior, 64, name="f", lengthscale=dist.LogNormal(0.0, 1.0))
    >>> with pyro.plate("groups", 3, dim=-2), pyro.plate("data", 10):
    ...     f(torch.linspace(-3, 3, 10)).shape
    torch.Size([3, 10])
    """

    _zero: Tensor

    @own_turn()
    def __init__(
        self,
        prior: LearnedPrior,
        width: Width | Literal["auto"] | None = None,
        *,
        name: str = "bnn",
        output_dim: int | None = None,
        freeze_hidden: bool | None = None,
        seed: int = 0,
        num_groups: int | None = None,
        **hyperparameters: Any,
    ) -> None:
        design = Design(prior, width, name, output_dim, freeze_hidden, seed, num_groups)
        super().__init__(name)
        self.prior, self._design = prior, design
        self._architecture = architecture = design.architecture
        self.register_buffer("_zero", torch.zeros(()), persistent=False)
        self._shapes = design.shapes(design.network())
        for site in self._shapes:
            setattr(self, site, PyroSample(partial(_weight_prior, site=site)))
        # By attribute, the names that the handlers last gave to its sites.
        self._traced: dict[str, list[str]] = {}
        self._priors: dict[str, dist.TorchDistribution] = {}
        self._fixed: list[str] = []
        self._optimised: dict[str, PyroParam] = {}
        # A layer that its model builds anew at each run can only learn through the store.
        self._keeps_own_values = not am_i_wrapped()
        architecture.check_names(hyperparameters)
        for key, value in hyperparameters.items():
            setattr(self, key, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with own_turn():  # Pyro keeps a call's samples on the module.
            return super().__call__(*args, **kwargs)

    def forward(self, x: Any, *, group: Any = None, **hyperparameters: Any) -> Tensor:
        """Draw the weights and return ``(..., rows)``, or ``(..., rows, output_dim)``.

        ``x`` is ``(rows, input_dim)``, or ``(rows,)`` for one input. With ``num_groups``, ``group``
        has an integer for each row, in any order; in prediction, one of ``num_groups`` or more is
        a new group. Other keywords give values of hyperparameters that the model computes.
        """
        with own_turn(x):
            return self.sample_function(**hyperparameters)(x, group=group)

    @own_turn()
    @pyro_method
    def sample_function(self, **hyperparameters: Any) -> SampledFunction:
        """Draw the weights once, and return a function to call on several sets of inputs."""
        return SampledFunction(self._draw(Plates.current(), hyperparameters, self._weight))

    def components(
        self, x: Any, *, group: Any = None, **hyperparameters: Any
    ) -> tuple[Tensor, ...]:
        """Draw the weights and return each term's values, which sum to the function."""
        with own_turn(x):
            return self.sample_function(**hyperparameters).components(x, group=group)

    def marginal(
        self, x: Any, noise_scale: Any, loc: Any = 0.0, **hyperparameters: Any
    ) -> dist.TorchDistribution:
        """The distribution of ``loc + f(x) + noise``, with the output weights integrated out.

        Use it outside the row plate: ``pyro.sample("y", f.marginal(x, noise), obs=y)``. The runners
        then draw the output weights exactly. Given those, it is the plain Normal and records
        ``<name>.value``. ``noise_scale`` and ``loc`` are numbers or have one entry for each row.
        """
        with own_turn(x):
            return self._marginal(x, noise_scale, loc, hyperparameters)

    @pyro_method
    def _marginal(
        self, x: Any, noise_scale: Any, loc: Any, hyperparameters: Mapping[str, Any]
    ) -> dist.TorchDistribution:
        plates, name = Plates.current(), site_name(self)
        with plates.outside_rows() as by_row:
            self._design.check_marginal(plates, bool(by_row))
        draw = self._draw(plates, hyperparameters, self._weight_if_given)
        rows = (x := draw.inputs(x)).shape[-2]
        level = as_tensor(loc, "loc")
        # Any number is a float64, but only a large one needs to be.
        if level.dtype == torch.float64 and (isinstance(loc, Tensor) or level.abs().max() > _LARGE):
            x = x.double()
        scale = plates.by_row(as_tensor(noise_scale, "noise_scale").to(x), "noise_scale", rows)
        loc = plates.by_row(level.to(x), "loc", rows)
        if "output_weight" in draw.weights:
            value = pyro.deterministic(site_name(self, "value"), draw.value(x))
            return dist.Normal(loc + plates.restore_row_slot(value, 1), scale).to_event(1)
        self._design.check_marginal_size(plates, rows)
        call = events.LayerEvaluated(draw.layer, x, draw.setting, draw.weights, is_split=False)
        features = plates.restore_row_slot(events.features_of(call), 2)
        events.announce(events.LayerMarginalised(draw.layer, features, call.coverage))
        if pyro.poutine.get_mask() is False:
            # Predictive takes the names and shapes of what it returns from a run without draws.
            unknown = x.new_full((*plates.batch_shape, rows), torch.nan)
            pyro.deterministic(site_name(self, "value"), unknown)
            if is_predicting_from_draws():
                raise ValueError(
                    f"The draws hold no {name}.output_weight, so predictions would ignore the "
                    "data. Fit a model that uses marginal with run_nuts or run_svi, which add it. "
                    "For draws from the prior, fix values with pyro.condition."
                )
        return MarginalNormal(features, scale, loc)

    @own_turn()
    def covariance(self, x1: Any, x2: Any = None, **hyperparameters: Any) -> Tensor:
        """The covariance of one output: a frozen draw's own, or else the prior's.

        Nothing is sampled: a hyperparameter with a distribution keeps the kernel's value.
        """
        own = {name: getattr(self, name) for name in (*self._fixed, *self._optimised)}
        return self._design.covariance(x1, x2, own | hyperparameters)

    @own_turn()
    def with_inducing_points(self, x: Any, *, relative_noise: float = 0.1) -> "GPPriorBNN":
        """A new layer for stock Pyro, on inducing points that suit ``x`` and the hyperpriors.

        Its sites are the hyperparameters and ``<name>.output_weight``, with one whitened weight
        for each point. A prediction adds what the points miss, so it returns to the prior away
        from them. The runners treat the new layer as one of width ``"auto"``.

        Args:
            x: The rows that it will be fitted to, or rows like them.
            relative_noise: The smallest noise that it should serve, as a share of the function's
                prior sd; of a sum, its smallest term's. A smaller one takes more points.

        Raises:
            ValueError: A term would need over 1,000 points.
        """
        design, fixed = self._design, {name: getattr(self, name) for name in self._fixed}
        starts: Any = {name: param.init_value for name, param in self._optimised.items()}
        samplers = {name: prior.sample for name, prior in self._priors.items()}
        basis = design.choose_points(x, relative_noise, fixed | starts, starts, samplers)
        own: Any = fixed | self._optimised | self._priors
        layer = GPPriorBNN(
            self.prior, "auto", name=design.name, output_dim=design.output_dim, **own
        )
        layer._design.inducing = basis
        layer._shapes = layer._design.network().shapes
        layer._zero = self._zero.clone()
        return layer.to(self._zero.device)

    def extra_repr(self) -> str:
        return str(self._design)

    def __getattr__(self, name: str) -> Any:
        """Whoever reads a sampled attribute, its site says whose it is."""
        if name in self.__dict__.get("_priors", ()) or name in (*HIDDEN_SITES, *OUTPUT_SITES):
            with own_turn(), self._tagging(name):
                return super().__getattr__(name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        """A hyperparameter can be assigned in any form that the constructor takes."""
        architecture = self.__dict__.get("_architecture")
        sets_a_param = name in self.__dict__.get("_optimised", ()) and type(value) is Tensor
        if architecture is None or name not in architecture.shapes or sets_a_param:
            super().__setattr__(name, value)
            return
        architecture.check_names([name, *self._fixed, *self._optimised, *self._priors])
        if self._design.inducing and name in architecture.input_scales:
            raise ValueError(f"Set {name} before with_inducing_points, which chooses them for it.")
        value = forms.read(architecture, name, value)
        architecture.warn_if_rescaled_beyond_fit([name])
        if name in (*self._fixed, *self._optimised, *self._priors):
            delattr(self, name)
        self._priors.pop(name, None)
        self._fixed = [key for key in self._fixed if key != name]
        self._optimised.pop(name, None)
        if isinstance(value, PyroParam):
            self._optimised[name] = value
            super().__setattr__(name, value)
        elif isinstance(value, Tensor):
            self._fixed.append(name)
            self.register_buffer(name, value)
        else:
            self._priors[name] = value
            super().__setattr__(name, PyroSample(partial(_hyperparameter_prior, name=name)))

    def _draw(
        self, plates: Plates, given: Mapping[str, Any], weight: Callable[[str], Tensor | None]
    ) -> AnnouncedDraw:
        architecture, design = self._architecture, self._design
        basis = events.requested_basis(site_name(self)) if design.may_freeze else None
        chosen = runners_network(site_name(self), design) if design.is_open else None
        network = chosen or design.network(basis)
        self.__dict__["_shapes"] = design.shapes(design.network()) | design.shapes(network)
        values = {key: forms.from_call(architecture, key, v, plates) for key, v in given.items()}
        design.check_given(given)
        for key in self._optimised if self._keeps_own_values else ():
            claim_parameters([(site_name(self, key), getattr(self, f"{key}_unconstrained"))])
        with plates.outside_rows():
            values |= {
                k: getattr(self, k) for k in (*self._fixed, *self._optimised) if k not in given
            }
            for key, prior in self._priors.items():
                if key not in given:
                    value = plates.align_draw(
                        site_name(self, key), self._weight(key), prior.event_shape
                    )
                    values[key] = forms.from_draw(architecture, key, value, prior.event_dim)
            drawn = {site: weight(site) for site in network.shapes}
        weights = {site: value for site, value in drawn.items() if value is not None}
        # Draws say by their empty hidden sites that run_svi froze the layer, or learned it.
        if empty := [
            site for site in HIDDEN_SITES if site in weights and not weights[site].numel()
        ]:
            network = design.network(FrozenBasis if "hidden_weight" in empty else LearnedBasis)
        if design.is_open and not chosen:
            design.check_own_weights(weights)
        layer = self._described(network, drawn, given, design.may_freeze and not basis)
        if design.num_groups and (seed := events.held_seed(layer.seed_name)) is not None:
            weights[SEED] = plates.align_draw(layer.seed_name, seed, ())
            count = weights["output_weight"].shape[-len(layer.shapes["output_weight"])]
            layer = replace(layer, num_groups=count)  # An update may have fitted further groups.
        for site, shape in layer.shapes.items():
            if site in weights:
                weights[site] = plates.align_draw(site_name(self, site), weights[site], shape)
        own = None if chosen else weights.get("output_weight")
        if design.inducing and own is not None and not _is_being_fitted(own):
            shape = design.inducing.residual_shape(own, design.output_dim)
            weights[RESIDUAL] = own.new_empty(shape).normal_()
        events.announce(layer)
        setting = architecture.setting(network.basis.held or values)
        dtype = self._zero.dtype
        return AnnouncedDraw(network, setting, weights, plates, layer.num_groups, layer, dtype)

    def _described(
        self, network: Network, drawn: Iterable[str], given: Iterable[str], is_open: bool
    ) -> Layer:
        own, input_scales = site_name(self), self._architecture.input_scales
        used = (*drawn, *(key for key in self._priors if key not in given))
        sites = {key: self._traced[key] for key in used if key in self._traced}
        samples = not input_scales.isdisjoint((*self._priors, *given))
        learns = samples or not input_scales.isdisjoint(self._optimised)
        name = traced_name(own, sites.get("output_weight", ()))
        facts = is_open, learns, samples, self._design.is_open, self._design.num_groups
        return Layer(
            name, own, network, sites, self._fingerprint, *facts, self._design.width is not None
        )

    def _tagging(self, attribute: str) -> Tagging:
        role = Role.HIDDEN_WEIGHTS if attribute in HIDDEN_SITES else Role.OUTPUT_WEIGHTS
        if attribute in self._priors:
            is_input = attribute in self._architecture.input_scales
            role = Role.INPUT_SCALE if is_input else Role.OUTPUT_SCALE
        report = partial(self._traced.__setitem__, attribute)
        return Tagging(site_name(self, attribute), Tag(site_name(self), role), report)

    def _weight(self, site: str) -> Tensor:
        try:
            return getattr(self, site)
        except RuntimeError as error:
            if "Multiple sample sites" not in str(error):
                raise
            raise repeated_site(site_name(self, site)) from error

    def _weight_if_given(self, site: str) -> Tensor | None:
        if site not in OUTPUT_SITES:
            return self._weight(site)
        # An empty site adds nothing to the density, but a handler can put a value in it.
        with self._tagging(site):
            value = pyro.deterministic(site_name(self, site), _followed(self._zero).new_empty(0))
        return value if value.numel() else None

    def _fingerprint(self) -> str:
        fixed = {name: getattr(self, name) for name in self._fixed}
        return self._design.fingerprint([*self._priors, *self._optimised], fixed)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> "GPPriorBNN":
        self._priors = {name: forms.map_tensors(prior, fn) for name, prior in self._priors.items()}
        return super()._apply(fn, *args, **kwargs)


def _is_being_fitted(weight: Tensor) -> bool:
    """If so, the model's density must not be random."""
    return is_tracing() or (weight.requires_grad and torch.is_grad_enabled())


def _weight_prior(layer: GPPriorBNN, site: str) -> dist.TorchDistribution:
    shape, zero = layer._shapes[site], _followed(layer._zero)
    normal = dist.Normal(zero.expand(shape), (zero + 1).expand(shape), validate_args=False)
    return normal.to_event(len(shape))


def _hyperparameter_prior(layer: GPPriorBNN, name: str) -> dist.TorchDistribution:
    return forms.map_tensors(layer._priors[name], _followed)


def _followed(own: Tensor) -> Tensor:
    """On the inputs' device. Inputs on the CPU leave it wherever ``to`` has put it."""
    return own if followed_device() == CPU else own.to(followed_device())
