"""``GPPriorBNN`` for NumPyro."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import torch
from jax import Array
from jax.core import Tracer
from pyro.nn import PyroParam

from .._util.host import own_turn
from .._util.tables import Column, matched, names_of
from .._util.warnings import InputWarning, warn
from ..network.bases import RESIDUAL
from ..network.groups import by_block, row_by_row, stacked
from ..network.network import OUTPUT_SITES, Network
from ..nn.design import DEFAULT_WIDTH, Design
from ..nn.function import Draw, SampledFunction
from ..nn.group_index import check_index_shape
from ..nn.hyperparameters import from_draw, unwrapped
from ..nn.plates import Plates
from ..prior.learned import LearnedPrior, Width
from . import handlers
from . import hyperparameters as forms
from .arrays import as_array, stand_in
from .backend import check_supported
from .groups import weights_by_row
from .inducing import tabulated
from .marginal import MarginalNormal, by_site, with_output_weights
from .wide import DATA_SITES, ExactNormal, WideLimit, check_size


class GPPriorBNN:
    """:class:`pyro_gpprior.GPPriorBNN` in JAX, with the same arguments, sites and plate rule.

    A hyperparameter is a number or array (fixed), a NumPyro distribution (sampled) or a
    ``PyroParam`` (which becomes a ``numpyro.param``). ``freeze_hidden=None`` samples the hidden
    layer. Equal weights give equal outputs in both layers. With ``width="auto"``,
    :meth:`marginal` is the exact GP.

    >>> from gpytorch.kernels import RBFKernel
    >>> from pyro_gpprior import transfer_prior
    >>> prior = transfer_prior(RBFKernel(), (-3, 3), disable_progbar=True)
    >>> f = GPPriorBNN(prior, 64, name="f", lengthscale=dist.LogNormal(0.0, 1.0))
    >>> with numpyro.handlers.seed(rng_seed=0), numpyro.plate("groups", 3, dim=-2):
    ...     f([-1.0, 1.0]).shape
    (3, 2)
    """

    @own_turn()
    def __init__(
        self,
        prior: LearnedPrior,
        width: Width | Literal["auto"] = 256,
        *,
        name: str = "bnn",
        output_dim: int | None = None,
        freeze_hidden: bool | None = None,
        seed: int = 0,
        num_groups: int | None = None,
        **hyperparameters: Any,
    ) -> None:
        self._design = Design(prior, width, name, output_dim, freeze_hidden, seed, num_groups)
        self.prior, self.name = prior, name
        self._network, self._architecture = self._design.network(), self._design.architecture
        for unit in self._architecture.units:
            check_supported(unit.activation)
        self._wide, self._columns = WideLimit(self._design), list(self._architecture.column_names)
        self._fixed: dict[str, Any] = {}
        self._optimised: dict[str, tuple[Any, Any]] = {}
        self._priors: dict[str, dist.Distribution] = {}
        self._architecture.check_names(hyperparameters)
        for key, value in hyperparameters.items():
            self._add_hyperparameter(key, value)
        self._architecture.warn_if_rescaled_beyond_fit(hyperparameters)

    def __call__(self, x: Any, *, group: Any = None, **hyperparameters: Any) -> Array:
        """Draw the weights and return ``(..., rows)``, or ``(..., rows, output_dim)``.

        ``x`` is ``(rows, input_dim)``, or ``(rows,)`` for one input. With ``num_groups``, ``group``
        has an integer for each row. Other keywords give values of hyperparameters that the model
        computes.
        """
        return self.sample_function(**hyperparameters)(x, group=group)

    @own_turn()
    def sample_function(self, **hyperparameters: Any) -> SampledFunction:
        """Draw the weights once, and return a function to call on several sets of inputs."""
        plates = handlers.current_plates()
        if draw := self._posterior_draw(plates, hyperparameters):
            return SampledFunction(draw)
        draw = self._draw(plates, hyperparameters, self._network.shapes)
        if self._design.is_auto and self._look_up("output_weight")[1] is None:
            self._refuse_if_predicting()
        return SampledFunction(draw)

    def components(self, x: Any, *, group: Any = None, **hyperparameters: Any) -> tuple[Array, ...]:
        """Draw the weights and return each term's values, which sum to the function."""
        return self.sample_function(**hyperparameters).components(x, group=group)

    @own_turn()
    def marginal(
        self, x: Any, noise_scale: Any, loc: Any = 0.0, **hyperparameters: Any
    ) -> dist.Distribution:
        """The distribution of ``loc + f(x) + noise``, with the output weights integrated out.

        Use it outside the row plate: ``numpyro.sample("y", f.marginal(x, noise), obs=y)``. Given
        the draws of :meth:`with_output_weights`, it is the plain Normal and records
        ``<name>.value``. ``noise_scale`` and ``loc`` are numbers or have one entry for each row.
        """
        plates, shapes = handlers.current_plates(), self._network.shapes
        with handlers.outside_rows() as by_row:
            self._design.check_marginal(plates, by_row)
        noise_is_inferred = isinstance(noise_scale, Tracer)
        if not noise_is_inferred and not (stand_in(noise_scale, "noise_scale") > 0).all():
            raise ValueError("noise_scale must be positive. For exact data, use a small one.")
        outputs = {site: self._look_up(site) for site in OUTPUT_SITES if site in shapes}
        given = [value is not None for _, value in outputs.values()]
        if any(given) and not all(given):
            raise ValueError(f"Give both {self.name}.output_weight and .output_bias, or neither.")
        hidden = [] if self._design.is_auto else [site for site in shapes if site not in outputs]
        draw = self._posterior_draw(plates, hyperparameters) or self._draw(
            plates, hyperparameters, shapes if all(given) else hidden
        )
        rows = (x := draw.inputs(x)).shape[-2]
        scale = plates.by_row(as_array(noise_scale, "noise_scale"), "noise_scale", rows)
        loc = plates.by_row(as_array(loc, "loc"), "loc", rows)
        if all(given):
            value = numpyro.deterministic(f"{self.name}.value", draw.value(x))
            return dist.Normal(loc + plates.restore_row_slot(value, 1), scale).to_event(1)
        self._refuse_if_predicting()
        names = {site: name for site, (name, _) in outputs.items()}
        if self._design.is_auto:
            check_size(math.prod(jnp.broadcast_shapes(plates.batch_shape, x.shape[:-2])), rows)
            gram = plates.restore_row_slot(self._wide.gram(x, draw.setting), 2)
            inputs, coefficients = (self._look_up(site)[0] for site in DATA_SITES)
            prior = partial(self._simulate_prior, draw, x, names | {"inputs": inputs})
            return ExactNormal(gram, scale, loc, prior, coefficients, noise_is_inferred)
        self._design.check_marginal_size(plates, rows)
        features = plates.restore_row_slot(draw.network.features(x, draw.setting, draw.weights), 2)
        columns = tuple((name, shapes[site][0]) for site, name in names.items())
        return MarginalNormal(features, scale, loc, columns, noise_is_inferred)

    @staticmethod
    @own_turn()
    def with_output_weights(
        rng_key: Array,
        model: Callable[..., Any],
        samples: Mapping[str, Any],
        /,
        *args: Any,
        num_samples: int | None = None,
        **kwargs: Any,
    ) -> dict[str, Array]:
        """``samples``, and an exact draw of the output weights of every :meth:`marginal` for each.

        ``args`` and ``kwargs`` are those that the sampler ran the model on. ``Predictive`` needs
        only the result, not the training data. Give ``num_samples`` if ``samples`` is empty.
        For a layer of width ``"auto"``, each draw holds a copy of the training inputs.
        """
        return with_output_weights(rng_key, partial(model, *args, **kwargs), samples, num_samples)

    @own_turn()
    def covariance(self, x1: Any, x2: Any = None, **hyperparameters: Any) -> Array:
        """The covariance of one output: a frozen draw's own, or else the prior's.

        Nothing is sampled: a hyperparameter with a distribution keeps the kernel's value.
        """
        values = self._unsampled(hyperparameters) | hyperparameters
        if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves((x1, x2, values))):
            raise TypeError(
                "covariance is computed outside JAX, so it cannot take traced values. Call it "
                "outside jit, grad and inference; in a likelihood, use marginal."
            )
        return as_array(self._design.covariance(stand_in(x1, "x1").double(), x2, values))

    @own_turn()
    def with_inducing_points(self, x: Any, *, relative_noise: float = 0.1) -> "GPPriorBNN":
        """As :meth:`pyro_gpprior.GPPriorBNN.with_inducing_points`. Call it outside the model."""
        if any(
            isinstance(leaf, Tracer) for leaf in jax.tree.leaves((x, self._fixed, self._priors))
        ):
            raise TypeError(
                "with_inducing_points takes no traced values. Call it outside the model."
            )
        layer, keys = copy.copy(self), jax.random.split(jax.random.key(0), len(self._priors))
        samplers = {
            k: partial(p.sample, key)
            for key, (k, p) in zip(keys, self._priors.items(), strict=True)
        }
        starts = {name: start for name, (start, _) in self._optimised.items()}
        layer._columns = self._columns or list(names_of(x))
        if len(names_of(x)) > 1:
            x = matched(x, [Column(name=name) for name in layer._columns], "x")
        basis = self._design.choose_points(
            x, relative_noise, self._fixed | starts, starts, samplers
        )
        layer._design = replace(self._design, width=DEFAULT_WIDTH, inducing=tabulated(basis))
        layer._network = layer._design.network()
        return layer

    def __repr__(self) -> str:
        return f"GPPriorBNN({self._design})"

    def _add_hyperparameter(self, name: str, value: Any) -> None:
        value = unwrapped(value)
        if isinstance(value, dist.Distribution | torch.distributions.Distribution):
            self._priors[name] = forms.as_site_prior(self._architecture, name, value)
        elif isinstance(value, PyroParam):
            self._optimised[name] = forms.as_param(self._architecture, name, value)
        else:
            checked = self._architecture.single_values({name: stand_in(value, name)})[name]
            self._fixed[name] = value if isinstance(value, Tracer) else checked.clone()

    def _unsampled(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return self._fixed | {
            key: numpyro.param(f"{self.name}.{key}", as_array(start), constraint=constraint)
            for key, (start, constraint) in self._optimised.items()
            if key not in given
        }

    def _look_up(self, site: str) -> tuple[str, Any]:
        shape = self._design.shapes(self._network).get(site, ())
        return handlers.look_up(f"{self.name}.{site}", _standard_normal(shape))

    def _refuse_if_predicting(self) -> None:
        if handlers.is_predicting_from_draws():
            raise ValueError(
                f"The draws hold no {self.name}.output_weight, so predictions would ignore the "
                "data. Add it first: f.with_output_weights(rng_key, model, samples, x, y). "
                "For draws from the prior, fix values with numpyro.handlers.condition."
            )

    def _simulate_prior(
        self, draw: Draw, x: Any, names: Mapping[str, str], key: Array, batch: tuple[int, ...]
    ) -> tuple[Array, dict[str, Array]]:
        network, restore = self._wide.network, draw.plates.restore_row_slot
        features = restore(network.features(x, draw.setting, {}), 2)
        flat = jax.random.normal(key, (*batch, features.shape[-1]))
        sites = by_site(flat, ((names[site], shape[0]) for site, shape in network.shapes.items()))
        sites[names["inputs"]] = restore(self._wide.centred(x), 2)
        return jnp.einsum("...nk,...k->...n", features, flat, precision="highest"), sites

    def _posterior_draw(self, plates: Plates, given: Mapping[str, Any]) -> Draw | None:
        """The exact GP's, if a handler holds what :meth:`with_output_weights` adds for one."""
        if not self._design.is_auto or all(self._look_up(s)[1] is None for s in DATA_SITES):
            return None
        network = self._wide.network
        held = {site: self._look_up(site)[1] for site in (*DATA_SITES, *network.shapes)}
        if any(value is None for value in held.values()):
            raise ValueError(
                f"Give all of {', '.join(f'{self.name}.{site}' for site in held)}, or none. "
                "Pass on everything that with_output_weights returns."
            )
        draw = self._draw(plates, given, network.shapes, network)
        rows = jnp.shape(held["coefficients"])[-1:]
        events = (*rows, self._architecture.input_dim), rows
        inputs, coefficients = (
            plates.align_draw(f"{self.name}.{site}", as_array(held[site]), event)
            for site, event in zip(DATA_SITES, events, strict=True)
        )
        corrections = partial(
            self._wide.corrections, setting=draw.setting, inputs=inputs, coefficients=coefficients
        )
        return _CorrectedDraw(
            network, draw.setting, draw.weights, plates, None, self._columns, corrections
        )

    def _draw(
        self,
        plates: Plates,
        given: Mapping[str, Any],
        sites: Iterable[str],
        network: Network | None = None,
    ) -> Draw:
        network = network or self._network
        architecture, shapes = self._architecture, self._design.shapes(network)
        with handlers.outside_rows():
            known = self._unsampled(given) | dict(given)
            values: Any = {k: forms.from_call(architecture, k, v, plates) for k, v in known.items()}
            self._design.check_given(given)
            for key, prior in self._priors.items():
                if key not in given:
                    value = self._sample(key, prior, plates)
                    values[key] = from_draw(architecture, key, value, prior.event_dim)
            weights: Any = {s: self._sample(s, _standard_normal(shapes[s]), plates) for s in sites}
        is_whole = "output_weight" in weights and not handlers.is_fitting()
        if (
            (basis := self._design.inducing)
            and is_whole
            and (key := handlers.random_key()) is not None
        ):
            shape = basis.residual_shape(weights["output_weight"], network.output_dim)
            weights[RESIDUAL] = jax.random.normal(key, shape)
        setting, count = architecture.setting(values), self._design.num_groups
        if count is None:
            return _JaxDraw(network, setting, weights, plates, None, self._columns)
        key = handlers.random_key()
        return _GroupedDraw(network, setting, weights, plates, count, self._columns, self.name, key)

    def _sample(self, site: str, prior: dist.Distribution, plates: Plates) -> Array:
        name = f"{self.name}.{site}"
        return plates.align_draw(
            name, as_array(handlers.sample(name, prior), name), prior.event_shape
        )


@dataclass
class _JaxDraw(Draw):
    # Those of the prior's domain or of the first frame, since no runner keeps them here.
    columns: list[str]

    def inputs(self, x: Any) -> Any:
        """Known inputs stay in float64 until they have been centred."""
        if len(names := names_of(x)) == self.network.architecture.input_dim > 1:
            self.columns[:] = self.columns or names
            x = matched(x, [Column(name=name) for name in self.columns], "x")
            if names_of(x) != names:
                warn(
                    f"The columns {names} are read in the order of this layer's first frame or "
                    f"domain, {self.columns}. An array must have that order too.",
                    InputWarning,
                )
        rows, architecture = super().inputs(stand_in(x, "x")), self.network.architecture
        # They may be traced, so the domain's centre goes through the check of rounding instead.
        for factor in architecture.factors if getattr(x, "dtype", None) == np.float32 else ():
            centre = torch.zeros(1, architecture.input_dim, dtype=torch.float32)
            centre[:, factor.columns] = centre.new_tensor(factor.centre)
            factor.points(centre, architecture.setting({}).values)
        is_traced = isinstance(x, Tracer)
        return as_array(x).reshape(rows.shape) if is_traced else rows.cpu().double().numpy()


@dataclass
class _CorrectedDraw(_JaxDraw):
    """A prior network, and what the data add to each of its blocks."""

    corrections: Callable[[Any], list[Array]]

    def components(self, x: Any, groups: Any = None) -> tuple[Any, ...]:
        return tuple(map(jnp.add, super().components(x), self.corrections(x)))


@dataclass
class _GroupedDraw(_JaxDraw):
    name: str
    # Decides the weights of new groups, if the model has a seed.
    key: Array | None

    def groups(self, group: Any, x: Any) -> Any:
        if not isinstance(group, Tracer):
            return super().groups(group, x).index.numpy()
        check_index_shape(group.shape, x.shape[-2])
        return jnp.broadcast_to(jnp.ravel(group), x.shape[-2])

    def components(self, x: Any, groups: Any = None) -> tuple[Any, ...]:
        network, weights = self.network, self.weights
        matrices: Any = weights_by_row(stacked(network, weights), groups, self.name, self.key)
        features = network.features(x, self.setting, {s: weights[s] for s in network.basis.shapes})
        return tuple(by_block(network, features, matrices, row_by_row))


def _standard_normal(shape: tuple[int, ...]) -> dist.Distribution:
    return dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape))
