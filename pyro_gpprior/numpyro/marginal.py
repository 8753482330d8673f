"""Gaussian observations with the output weights integrated out, and those weights afterwards."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular
from numpyro import handlers
from numpyro.distributions import Distribution, ExpandedDistribution, constraints

from .._util.checks import check_count, check_finite, check_observed_rows, loses_spread
from .._util.warnings import InputWarning
from .arrays import anywhere, as_array, stand_in, warn_if

# Roughly the error, in nats, that rounding may put in a log density.
_TOLERANCE = 0.01
_HOPELESS_MISFIT_PER_ROW = 1e3


class Marginal(Distribution):
    """``loc`` plus a layer's function plus Gaussian noise, with all the rows as one event."""

    arg_constraints = {  # noqa: RUF012
        "noise_scale": constraints.independent(constraints.positive, 1),
        "loc": constraints.real_vector,
    }
    support = constraints.real_vector
    pytree_data_fields: tuple[str, ...] = ("noise_scale", "loc")
    pytree_aux_fields: tuple[str, ...] = ("noise_is_inferred",)

    def __init__(
        self, shape: tuple[int, ...], noise_scale: Array, loc: Array, noise_is_inferred: bool
    ) -> None:
        shape = jnp.broadcast_shapes(shape, noise_scale.shape, loc.shape)
        self.noise_scale, self.loc = (jnp.broadcast_to(v, shape) for v in (noise_scale, loc))
        self.noise_is_inferred = noise_is_inferred
        super().__init__(shape[:-1], shape[-1:])

    @property
    def mean(self) -> Array:
        return self.loc

    def complete(self, key: Array, value: Any, batch_shape: tuple[int, ...]) -> dict[str, Array]:
        """An exact draw of what was integrated out, given the observations, by site."""
        raise NotImplementedError

    def residual(self, value: Any, loc: Array) -> Array:
        check_observed_rows(jnp.shape(value), self.batch_shape, self.event_shape[0])
        is_narrowed = loc.dtype == jnp.float32 and not isinstance(value, Array)
        if is_narrowed and loses_spread(stand_in(value, "The observed value"), torch.float32):
            raise ValueError(
                "float32 rounds these targets and their loc. Subtract their level, or call "
                "numpyro.enable_x64() at the start of the program."
            )
        return as_array(value) - loc

    def warn_if_inexact(self, flags: Array) -> None:
        remedy = "Call numpyro.enable_x64() at the start of the program."
        warn_if(
            flags,
            f"The noise is too small beside the signal for {self.loc.dtype}, so marginal is "
            f"inexact. {'Use a larger noise_scale.' if self.loc.dtype == jnp.float64 else remedy}",
            InputWarning,
        )


class MarginalNormal(Marginal):
    r""":math:`N(m, \Phi \Phi^\top + \mathrm{diag}(\sigma^2))` for ``features`` :math:`\Phi`.

    ``sites`` holds the name and the number of the weights behind each run of columns.
    """

    reparametrized_params = ["features", "noise_scale", "loc"]  # noqa: RUF012
    pytree_data_fields = ("features",)
    pytree_aux_fields = ("sites",)

    def __init__(
        self,
        features: Array,
        noise_scale: Array,
        loc: Array,
        sites: tuple[tuple[str, int], ...] = (),
        noise_is_inferred: bool = False,
    ) -> None:
        self.features, self.sites = features, sites
        super().__init__(features.shape[:-1], noise_scale, loc, noise_is_inferred)

    @property
    def variance(self) -> Array:
        return jnp.square(self.features).sum(-1) + jnp.square(self.noise_scale)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        return self._simulate(key, sample_shape + self.batch_shape)[1]

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        scaled, residual = self._whiten(value, self.loc)
        log_prob, misfit = jnp.vectorize(_log_density, signature="(n,k),(n)->(),()")(
            scaled, residual
        )
        rows = self.event_shape[0]
        if scaled.dtype != jnp.float64:
            inexact = _epsilon(scaled) * jnp.linalg.norm(scaled, axis=(-2, -1)) > _TOLERANCE
            if self.noise_is_inferred:
                # Samplers try absurd noise scales, and reject them whatever the rounding.
                inexact &= misfit < _HOPELESS_MISFIT_PER_ROW * rows
            self.warn_if_inexact(inexact)
        return log_prob - jnp.log(self.noise_scale).sum(-1) - rows / 2 * math.log(math.tau)

    def complete(self, key: Array, value: Any, batch_shape: tuple[int, ...]) -> dict[str, Array]:
        # Matheron's rule: correct a prior draw by the fit to what it leaves unexplained.
        weights, simulated = self._simulate(key, batch_shape)
        fit = jnp.vectorize(lambda a, r: _solve(a, r).weights, signature="(n,k),(n)->(k)")
        return by_site(weights + fit(*self._whiten(value, simulated)), self.sites)

    def _simulate(self, key: Array, batch_shape: tuple[int, ...]) -> tuple[Array, Array]:
        rows, count = self.features.shape[-2:]
        normal = jax.random.normal(key, (*batch_shape, count + rows), self.loc.dtype)
        weights, noise = normal[..., :count], self.noise_scale * normal[..., count:]
        return weights, self.loc + jnp.einsum("...nk,...k->...n", self.features, weights) + noise

    def _whiten(self, value: Any, loc: Array) -> tuple[Array, Array]:
        precision = 1 / self.noise_scale
        return self.features * precision[..., None], self.residual(value, loc) * precision


def by_site(flat: Array, sites: Iterable[tuple[str, int]]) -> dict[str, Array]:
    weights = {}
    for name, count in sites:
        weights[name], flat = flat[..., :count], flat[..., count:]
    return weights


def with_output_weights(
    rng_key: Array, run_model: Callable[[], Any], samples: Mapping[str, Any], num_samples: Any
) -> dict[str, Array]:
    counts = {jnp.shape(value)[:1] for value in samples.values()}
    if num_samples is not None:
        counts.add((check_count(num_samples, "num_samples"),))
    if len(counts) != 1 or counts == {()}:
        raise ValueError(
            "Cannot tell the number of draws. Every entry of samples must have it as its first "
            "dimension, as from mcmc.get_samples(); with no latent sites, pass num_samples."
        )

    def one_draw(inputs: tuple[Array, dict[str, Array]]) -> dict[str, Array]:
        key, draw = inputs
        given = handlers.substitute(
            substitute_fn=lambda site: draw.get(site["name"]) if site["type"] == "sample" else None
        )
        with handlers.trace() as trace, handlers.seed(rng_seed=key), given:
            run_model()
        weights: dict[str, Array] = {}
        for index, site in enumerate(site for site in trace.values() if site["type"] == "sample"):
            if not site["is_observed"] and site["name"] not in draw:
                raise ValueError(
                    f"{site['name']!r} is neither observed nor in samples. Pass the sampler's "
                    "draws, and the arguments that it ran on, observations included."
                )
            weights |= _site_weights(jax.random.fold_in(key, index), site)
        if not weights:
            raise ValueError(
                "There are no output weights to draw: the model observes no f.marginal(...), or "
                "the samples hold them already. Pass the samples straight to Predictive."
            )
        return weights

    keys = jax.random.split(rng_key, counts.pop()[0])
    draws = {name: jnp.asarray(value) for name, value in samples.items()}
    return draws | jax.lax.map(one_draw, (keys, draws))


def _site_weights(key: Array, site: Mapping[str, Any]) -> dict[str, Array]:
    marginal, is_plain = site["fn"], site["scale"] is None
    while hasattr(marginal, "base_dist"):
        is_plain &= isinstance(marginal, ExpandedDistribution)
        marginal = marginal.base_dist
    if not isinstance(marginal, Marginal):
        return {}
    if not is_plain or not site["is_observed"]:
        raise ValueError(
            f"The output weights have no exact draw, because {site['name']!r} is masked, scaled, "
            "subsampled, transformed or unobserved. Use f(x) and a Normal in place of marginal."
        )
    check_finite(stand_in(site["value"], site["name"]), f"The observed site {site['name']!r}")
    batch_shape = jnp.broadcast_shapes(site["fn"].batch_shape, jnp.shape(site["value"])[:-1])
    return marginal.complete(key, site["value"], batch_shape)


class _Solution(NamedTuple):
    """Of ``K = I + A A^T`` and a residual ``r``, both in units of the noise."""

    half_log_det: Array
    weights: Array  # A^T K^-1 r, the posterior mean
    misfit: Array  # K^-1 r
    solved_features: Array  # K^-1 A


def _solve(scaled: Array, residual: Array) -> _Solution:
    by_rows = scaled.shape[0] <= scaled.shape[1]
    fast, stable = (partial(method, by_rows) for method in (_by_cholesky, _by_qr))
    # Accelerators multiply float32 matrices in a shorter format by default.
    with jax.default_matmul_precision("highest"):
        if scaled.dtype == jnp.float64:
            return fast(scaled, residual)
        # A Gram matrix squares the condition number, which float32 cannot always afford.
        inexact = anywhere(_epsilon(scaled) * jnp.square(scaled).sum() > _TOLERANCE)
        return jax.lax.cond(inexact, stable, fast, scaled, residual)


def _by_cholesky(by_rows: bool, scaled: Array, residual: Array) -> _Solution:
    gram = scaled @ scaled.T if by_rows else scaled.T @ scaled
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    root = jnp.linalg.cholesky(gram + identity, symmetrize_input=False)
    half_log_det = jnp.log(root.diagonal()).sum()
    inverse_root = solve_triangular(root, identity, lower=True)
    inverse = inverse_root.T @ inverse_root
    if by_rows:
        misfit = cho_solve((root, True), residual)
        return _Solution(half_log_det, misfit @ scaled, misfit, inverse @ scaled)
    weights = cho_solve((root, True), residual @ scaled)
    return _Solution(half_log_det, weights, residual - scaled @ weights, scaled @ inverse)


def _by_qr(by_rows: bool, scaled: Array, residual: Array) -> _Solution:
    tall = scaled.T if by_rows else scaled
    q, root = jnp.linalg.qr(jnp.concatenate([tall, jnp.eye(tall.shape[1], dtype=tall.dtype)]))
    top, inverse_root = q[: len(tall)], q[len(tall) :]
    half_log_det = jnp.log(jnp.abs(root.diagonal())).sum()
    if by_rows:
        half = solve_triangular(root, residual, trans="T")
        return _Solution(half_log_det, top @ half, inverse_root @ half, inverse_root @ top.T)
    half = residual @ top
    return _Solution(half_log_det, inverse_root @ half, residual - top @ half, top @ inverse_root.T)


def _log_density_at(solution: _Solution) -> tuple[Array, Array]:
    # As a sum of squares it loses no digits when the noise is small.
    quadratic = jnp.square(solution.misfit).sum() + jnp.square(solution.weights).sum()
    return -quadratic / 2 - solution.half_log_det, quadratic


@jax.custom_jvp
def _log_density(scaled: Array, residual: Array) -> tuple[Array, Array]:
    """The whitened log density, and its quadratic term, which carries no gradient."""
    return _log_density_at(_solve(scaled, residual))


@_log_density.defjvp
def _log_density_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    solution = _solve(*primals)
    slope = jnp.outer(solution.misfit, solution.weights) - solution.solved_features
    change = (slope * tangents[0]).sum() - solution.misfit @ tangents[1]
    return _log_density_at(solution), (change, jnp.zeros_like(change))


def _epsilon(like: Array) -> float:
    return float(jnp.finfo(like.dtype).eps)
