"""``GPPriorBNN`` for NumPyro."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import jax
import numpyro
import numpyro.distributions as dist
import torch
from jax import Array
from jax.core import Tracer
from pyro.nn import PyroParam, PyroSample

from .._util.checks import broadcasts_to
from .._util.warnings import PosteriorWarning, warn
from ..network.network import OUTPUT_SITES
from ..nn import refusals
from ..nn.design import Design
from ..nn.function import SampledFunction
from ..prior.learned import LearnedPrior, Width
from . import handlers
from . import hyperparameters as forms
from .arrays import as_array, stand_in
from .backend import check_supported
from .function import Draw
from .handlers import Plates
from .marginal import MarginalNormal, with_output_weights


class GPPriorBNN:
    """:class:`pyro_gpprior.GPPriorBNN` in JAX, with the same arguments, sites and plate rule.

    A hyperparameter is a number or array (fixed), a NumPyro distribution (sampled) or a
    ``PyroParam`` (which becomes a ``numpyro.param``). ``freeze_hidden=None`` samples the hidden
    layer. Equal weights give equal outputs in both layers.

    >>> from gpytorch.kernels import RBFKernel
    >>> from pyro_gpprior import transfer_prior
    >>> prior = transfer_prior(RBFKernel(), (-3, 3), disable_progbar=True)
    >>> f = GPPriorBNN(prior, 64, name="f", lengthscale=dist.LogNormal(0.0, 1.0))
    >>> with numpyro.handlers.seed(rng_seed=0), numpyro.plate("groups", 3, dim=-2):
    ...     f([-1.0, 1.0]).shape
    (3, 2)
    """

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
        self._design = Design(prior, width, name, output_dim, freeze_hidden, seed)
        self.prior, self.name = prior, name
        self._network, self._architecture = self._design.network(), self._design.architecture
        for unit in self._architecture.units:
            check_supported(unit.activation)
        self._fixed: dict[str, Any] = {}
        self._optimised: dict[str, tuple[Any, Any]] = {}
        self._priors: dict[str, dist.Distribution] = {}
        self._architecture.check_names(hyperparameters)
        for key, value in hyperparameters.items():
            self._add_hyperparameter(key, value)
        self._architecture.warn_if_rescaled_beyond_fit(hyperparameters)

    def __call__(self, x: Any, **hyperparameters: Any) -> Array:
        """Draw the weights and return ``(..., rows)``, or ``(..., rows, output_dim)``.

        ``x`` is ``(rows, input_dim)``, or ``(rows,)`` for one input. Keywords give values of
        hyperparameters that the model computes.
        """
        return self.sample_function(**hyperparameters)(x)

    def sample_function(self, **hyperparameters: Any) -> SampledFunction:
        """Draw the weights once, and return a function to call on several sets of inputs."""
        return SampledFunction(self._draw(Plates.current(), hyperparameters, self._network.shapes))

    def components(self, x: Any, **hyperparameters: Any) -> tuple[Array, ...]:
        """Draw the weights and return each block's values, which sum to the function."""
        return self.sample_function(**hyperparameters).components(x)

    def marginal(
        self, x: Any, noise_scale: Any, loc: Any = 0.0, **hyperparameters: Any
    ) -> dist.Distribution:
        """The distribution of ``loc + f(x) + noise``, with the output weights integrated out.

        Use it outside the row plate: ``numpyro.sample("y", f.marginal(x, noise), obs=y)``. Given
        the draws of :meth:`with_output_weights`, it is the plain Normal and records
        ``<name>.value``. ``noise_scale`` and ``loc`` are numbers or have one entry for each row.
        """
        plates, shapes = Plates.current(), self._network.shapes
        with handlers.outside_rows() as by_row:
            refusals.check_marginal(plates.row_plate, by_row, self._network)
        noise_is_inferred = isinstance(noise_scale, Tracer)
        if not noise_is_inferred and not (stand_in(noise_scale, "noise_scale") > 0).all():
            raise ValueError("noise_scale must be positive. For exact data, use a small one.")
        outputs = {
            site: handlers.look_up(f"{self.name}.{site}", _standard_normal(shapes[site]))
            for site in OUTPUT_SITES
            if site in shapes
        }
        given = [is_given for _, is_given in outputs.values()]
        if any(given) and not all(given):
            raise ValueError(f"Give both {self.name}.output_weight and .output_bias, or neither.")
        sites = [site for site in shapes if all(given) or site not in outputs]
        draw = self._draw(plates, hyperparameters, sites)
        x = draw.inputs(x)

        if all(given):
            value = numpyro.deterministic(f"{self.name}.value", draw.value(x))
            scale, loc = _by_row(value.shape[-1], plates, noise_scale=noise_scale, loc=loc)
            return dist.Normal(loc + _with_row_slot(value, 1), scale).to_event(1)
        if handlers.is_predicting_from_draws():
            warn(
                f"The draws hold no {self.name}.output_weight, so these predictions ignore the "
                "data. Add it first: f.with_output_weights(rng_key, model, samples, x, y).",
                PosteriorWarning,
            )
        refusals.check_marginal_size(plates.shape, x.shape[-2], self._network)
        features = _with_row_slot(draw.features(x), 2)
        scale, loc = _by_row(features.shape[-2], plates, noise_scale=noise_scale, loc=loc)
        columns = tuple((name, shapes[site][0]) for site, (name, _) in outputs.items())
        return MarginalNormal(features, scale, loc, columns, noise_is_inferred)

    @staticmethod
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
        """
        return with_output_weights(rng_key, partial(model, *args, **kwargs), samples, num_samples)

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

    def __repr__(self) -> str:
        return f"GPPriorBNN({self._design})"

    def _add_hyperparameter(self, name: str, value: Any) -> None:
        if isinstance(value, PyroSample):
            value = value.prior
        elif isinstance(value, torch.nn.Parameter) and value.requires_grad:
            value = PyroParam(value)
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

    def _draw(self, plates: Plates, given: Mapping[str, Any], sites: Iterable[str]) -> Draw:
        architecture, shapes = self._architecture, self._network.shapes
        with handlers.outside_rows():
            known = self._unsampled(given) | dict(given)
            values: Any = {k: forms.from_call(architecture, k, v, plates) for k, v in known.items()}
            architecture.warn_if_rescaled_beyond_fit(given)
            for key, prior in self._priors.items():
                if key not in given:
                    value = self._sample(key, prior, plates)
                    batch = value.shape[: value.ndim - prior.event_dim]
                    values[key] = value.reshape(batch + tuple(architecture.defaults[key].shape))
            weights = {s: self._sample(s, _standard_normal(shapes[s]), plates) for s in sites}
        return Draw(self._network, architecture.setting(values), weights, plates)

    def _sample(self, site: str, prior: dist.Distribution, plates: Plates) -> Array:
        name, event = f"{self.name}.{site}", prior.event_shape
        value = as_array(handlers.sample(name, prior), name)
        fits = value.shape[max(value.ndim - len(event), 0) :] == event
        aligned = plates.align(value, len(event)) if fits else None
        if aligned is None:
            raise refusals.wrong_draw(name, value.shape, event, plates.shape)
        return aligned


def _standard_normal(shape: tuple[int, ...]) -> dist.Distribution:
    return dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape))


def _with_row_slot(value: Array, event_dim: int) -> Array:
    """Put back the plates' dimension -1, which the rows have left for the event."""
    return jax.numpy.expand_dims(value, -1 - event_dim) if value.ndim > event_dim else value


def _by_row(rows: int, plates: Plates, **given: Any) -> list[Array]:
    """Noise scales or locations, shaped for a distribution whose event is the rows."""
    expected, results = (*plates.shape[:-1], rows), []
    for name, raw in given.items():
        value = as_array(raw, name)
        if not broadcasts_to(value.shape, expected) or math.prod(value.shape[: -len(expected)]) > 1:
            raise ValueError(
                f"{name} has shape {value.shape}; it must be a number or broadcast to {expected}."
            )
        results.append(_with_row_slot(value.reshape(value.shape[-len(expected) :]), 1))
    return results
