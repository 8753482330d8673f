"""Width ``"auto"``: the exact GP's density, and its posterior draws as functions."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular

from ..network.architecture import Setting
from ..network.frozen import FrozenBasis
from ..network.network import Network
from ..network.wide import WideKernel
from ..nn.design import Design
from .arrays import as_array
from .marginal import Marginal

# What a posterior draw holds besides its prior network's weights.
DATA_SITES = ("inputs", "coefficients")
MOST_ROWS = 5000
_PRIOR_WIDTH = 2048
_ROWS_AT_ONCE = 256
# Roughly the error, in nats, that rounding may put in a log density.
_TOLERANCE = 0.1
_HOPELESS_MISFIT_PER_ROW = 10.0


class WideLimit:
    r"""A layer's kernel :math:`k`, and a prior network :math:`g` for Matheron's rule.

    A posterior draw is :math:`g(x) + k(x, X) c`, for the ``inputs`` :math:`X` and the
    ``coefficients`` :math:`c = (K + \sigma^2)^{-1} (y - g(X) - \epsilon)`.
    """

    def __init__(self, design: Design) -> None:
        self._design, self._origin = design, np.zeros(design.architecture.input_dim)
        for factor in design.architecture.factors:
            for column, centre in zip(factor.columns, factor.centre, strict=True):
                self._origin[column] = centre or self._origin[column]
        self._blocks = []
        for block in design.architecture.blocks:
            factors = (
                replace(f, centre=tuple(f.centre - self._origin[list(f.columns)]))
                for f in block.factors
            )
            self._blocks.append(replace(block, factors=tuple(factors)))

    @cached_property
    def network(self) -> Network:
        design, widths = self._design, (_PRIOR_WIDTH,) * len(self._blocks)
        return Network(FrozenBasis(design.architecture, widths, design.seed), design.output_dim)

    def centred(self, x: Any) -> Array:
        """Draws may hold their inputs in float32, which would round timestamps as they are."""
        return as_array(x - self._origin)

    def gram(self, x: Any, setting: Setting) -> Array:
        inputs: Any = self.centred(x)
        for block in self._blocks:
            WideKernel(block, setting).coordinates(inputs)  # It can warn only outside the loop.
        return _by_rows(lambda row: sum(self._kernels(inputs, row, setting)), inputs)

    def corrections(self, x: Any, setting: Setting, inputs: Array, coefficients: Array) -> Any:
        """Each block's share of :math:`k(x, X) c`."""
        return _by_rows(
            lambda row: [(k * coefficients).sum(-1) for k in self._kernels(inputs, row, setting)],
            self.centred(x),
        )

    def _kernels(self, inputs: Any, row: Any, setting: Setting) -> list[Any]:
        kernels = (WideKernel(block, setting) for block in self._blocks)
        return [kernel(inputs, row, with_bias=True)[..., 0] for kernel in kernels]


def _by_rows(function: Callable[[Array], Any], x: Array) -> Any:
    """``function`` of each ``(..., 1, input_dim)``, with the rows last.

    ``WideKernel`` takes distances from one row as differences, but between two sets as products,
    which float32 cannot afford. The checkpoint keeps a gradient from storing those differences.
    """
    rows = jnp.moveaxis(x, -2, 0)[..., None, :]
    with jax.default_matmul_precision("highest"):
        results = jax.lax.map(jax.checkpoint(function), rows, batch_size=_ROWS_AT_ONCE)
    return jax.tree.map(lambda result: jnp.moveaxis(result, 0, -1), results)


def check_size(matrices: int, rows: int) -> None:
    if matrices * rows**2 > MOST_ROWS**2:
        raise ValueError(
            f"With width 'auto', marginal is the exact GP, which takes up to {MOST_ROWS:,} rows, "
            f"or groups * rows^2 up to that squared; got {matrices} group(s) of {rows:,}. Give the "
            "layer a width, as in GPPriorBNN(prior, 512, freeze_hidden=True), or use the Pyro "
            "layer with run_svi."
        )


class ExactNormal(Marginal):
    r""":math:`N(m, K + \mathrm{diag}(\sigma^2))` for the ``gram`` matrix :math:`K`.

    ``prior`` draws a prior network for a key and a batch shape, and gives its values and the sites
    that fix it. ``name`` is the site of the coefficients.
    """

    reparametrized_params = ["gram", "noise_scale", "loc"]  # noqa: RUF012
    pytree_data_fields = ("gram",)
    pytree_aux_fields = ("prior", "name")

    def __init__(
        self,
        gram: Array,
        noise_scale: Array,
        loc: Array,
        prior: Callable[[Array, tuple[int, ...]], tuple[Array, dict[str, Array]]],
        name: str,
        noise_is_inferred: bool,
    ) -> None:
        self.gram, self.prior, self.name = gram, prior, name
        super().__init__(gram.shape[:-1], noise_scale, loc, noise_is_inferred)

    @property
    def variance(self) -> Array:
        return self.gram.diagonal(0, -2, -1) + jnp.square(self.noise_scale)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        self.warn_if_inexact(self._is_inexact(root := self._root()))
        white = jax.random.normal(key, self.shape(sample_shape), self.loc.dtype)
        return self.loc + jnp.einsum("...nk,...k->...n", root, white, precision="highest")

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        root, residual = self._root(), self.residual(value, self.loc)
        solve = jnp.vectorize(
            lambda a, r: solve_triangular(a, r, lower=True), signature="(n,n),(n)->(n)"
        )
        misfit, rows = jnp.square(solve(root, residual)).sum(-1), self.event_shape[0]
        # Samplers try absurd noise scales, and reject them whatever the rounding.
        matters = misfit < _HOPELESS_MISFIT_PER_ROW * rows if self.noise_is_inferred else True
        self.warn_if_inexact(self._is_inexact(root) & matters)
        return -(misfit + rows * np.log(2 * np.pi)) / 2 - jnp.log(root.diagonal(0, -2, -1)).sum(-1)

    def complete(self, key: Array, value: Any, batch_shape: tuple[int, ...]) -> dict[str, Array]:
        self.warn_if_inexact(self._is_inexact(root := self._root()))
        prior_key, noise_key = jax.random.split(key)
        values, sites = self.prior(prior_key, batch_shape)
        noise = self.noise_scale * jax.random.normal(noise_key, (*batch_shape, *self.event_shape))
        solve = jnp.vectorize(lambda a, r: cho_solve((a, True), r), signature="(n,n),(n)->(n)")
        residual = self.residual(value, self.loc + values + noise)
        return sites | {self.name: solve(root, residual)}

    def _root(self) -> Array:
        noise = jnp.square(self.noise_scale)[..., None] * jnp.eye(self.event_shape[0])
        return jnp.linalg.cholesky(self.gram + noise, symmetrize_input=False)

    def _is_inexact(self, root: Array) -> Array:
        """Each pivot is what cancellation leaves of a variance. A failed factor has NaN."""
        cancellation = (self.variance / jnp.square(root.diagonal(0, -2, -1))).sum(-1)
        return ~(jnp.finfo(root.dtype).eps * cancellation < _TOLERANCE)
