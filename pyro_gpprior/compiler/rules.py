"""ATen's operations in JAX, by name, with their own arguments. Others are decomposed into these.

Within its domain, a rule gives ATen's result but for rounding, or it raises. An operation whose
result is a library's choice, as the signs of eigenvectors are, has no rule.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from jax.scipy import linalg, special

Array = Any  # JAX's, or NumPy's for a constant.

# Taylor's series of the sine over its angle and of the cosine, in the angle's square.
_SINE, _COSINE = ([(-1) ** k / math.factorial(2 * k + odd) for k in range(11)] for odd in (1, 0))
_SMALLEST_SPLIT = 128
# A call to LAPACK or BLAS costs more than the sums along so short an axis, and fuses with nothing.
_LONGEST_UNROLLED = 3
# The entries of an array whose places are listed, and the zeros that may be added for each value.
_MOST_PLACES, _MOST_PADDING = 2**22, 4


def dtype_of(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(str(dtype).removeprefix("torch."))


@jax.jit
def _cos_and_sin(angle: Array) -> tuple[Array, Array]:
    """XLA takes its own one value at a time. These polynomials it vectorises."""
    half_turns = angle.astype(jnp.float64) / math.pi
    whole = jnp.rint(half_turns)
    rest = ((half_turns - whole) * math.pi).astype(angle.dtype)
    sign = (1 - 4 * (whole / 2 - jnp.floor(whole / 2))).astype(angle.dtype)
    terms, square = 11 if angle.dtype == jnp.float64 else 7, rest * rest
    cos, sin = (
        reduce(lambda total, c: total * square + c, series[terms - 1 :: -1])
        for series in (_COSINE, _SINE)
    )
    return sign * cos, sign * rest * sin


def _cosine_sum(u: Array, amplitude: Array, frequency: Array, phase: Array, slope: bool) -> Any:
    coefficients = (one.astype(u.dtype) for one in (amplitude, frequency, phase))
    terms = [(c, o, *_cos_and_sin(o * u - t)) for c, o, t in zip(*coefficients, strict=True)]
    return sum(c * cos for c, _, cos, _ in terms), sum(-c * o * sin for c, o, _, sin in terms)


def _axes(a: Array, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    dims = [dims] if isinstance(dims, int) else dims or range(a.ndim)
    return tuple(dim % a.ndim for dim in dims) if a.ndim else ()


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def rule(a: Array, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Array:
        a = a if dtype is None else a.astype(dtype_of(dtype))
        return function(a, axis=_axes(a, dim), keepdims=keepdim)

    return rule


def _extreme(value: Callable[..., Array], place: Callable[..., Array]) -> Callable[..., Any]:
    def rule(a: Array, dim: int | None = None, keepdim: bool = False) -> Any:
        found = value(a, dim, keepdims=keepdim)
        return found if dim is None else (found, place(a, dim, keepdims=keepdim))

    return rule


def _at(a: Array, dim: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % a.ndim), index)


def _slice(a: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Array:
    return lax.slice_in_dim(a, *slice(start, end, step).indices(a.shape[dim]), dim % a.ndim)


def _unslice(grad: Array, shape: Sequence[int], dim: int, start: int, end: int, step: int) -> Array:
    start, dim = slice(start, end, step).indices(shape[dim])[0], dim % len(shape)
    padding = [(0, 0, 0)] * len(shape)
    padding[dim] = start, shape[dim] - start - (grad.shape[dim] - 1) * step - 1, step - 1
    return lax.pad(grad, np.zeros((), grad.dtype), padding)


def _unselect(grad: Array, shape: Sequence[int], dim: int, index: int) -> Array:
    return _unslice(jnp.expand_dims(grad, dim), shape, dim, index, shape[dim], 1)


def _split(a: Array, sizes: Sequence[int] | int, dim: int = 0) -> list[Array]:
    ends = range(sizes, a.shape[dim], sizes) if isinstance(sizes, int) else accumulate(sizes[:-1])
    return jnp.split(a, list(ends), dim)


def _index(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    masked = (i if i is None or i.dtype != np.uint8 else i != 0 for i in indices)
    return tuple(slice(None) if index is None else index for index in masked)


def _runs(a: Array, index: tuple[Any, ...]) -> tuple[tuple[int, ...], Array, int] | None:
    """The shape of ``a[index]``, and which runs of what length it reads, if that is known now."""
    if not 0 < a.size <= _MOST_PLACES or any(isinstance(one, jax.Array) for one in index):
        return None
    if not (places := np.arange(a.size).reshape(a.shape)[index]).size:
        return None
    flat = places.ravel()
    starts = np.flatnonzero(np.diff(flat, prepend=-2) != 1)
    length = int(np.gcd.reduce(np.r_[a.size, flat.size, starts, flat[starts]]))
    return places.shape, flat[::length] // length, length


def _rows(a: Array, rows: Array) -> Array:
    """Past the last row of ``a``, one is zero."""
    if np.array_equal(rows, np.arange(len(a))):
        return a
    a = _pad(a, [0, 0, 0, 1]) if rows.max() == len(a) else a
    numbers = lax.GatherDimensionNumbers((rows.ndim,), (0,), (0,))
    return lax.gather(a, rows[..., None], numbers, (1, a.shape[1]), mode="promise_in_bounds")


def _get(a: Array, index: tuple[Any, ...]) -> Array:
    if (runs := _runs(a, index)) is None:
        return jnp.asarray(a)[index]
    return _rows(a.reshape(-1, runs[2]), runs[1]).reshape(runs[0])


def _put(a: Array, index: tuple[Any, ...], values: Any, adds: bool) -> Array:
    """XLA scatters in a loop that is slow to compile and to run, so each place gathers instead."""
    values = jnp.asarray(values, a.dtype)
    if runs := _runs(a, index):
        shape, rows, length = runs
        counts, order = np.bincount(rows, minlength=a.size // length), rows.argsort(kind="stable")
        if counts.max() * len(counts) <= _MOST_PADDING * (len(rows) + len(counts)):
            turns = np.arange(counts.max() if adds else 1)[:, None]
            table = order.take(counts.cumsum() - 1 - turns, mode="clip")  # The last write stays.
            table = np.where(turns < counts, table, len(rows))
            new = (values + jnp.zeros(shape, a.dtype)).reshape(-1, length)
            new = _rows(new, table).sum(0) if len(table) > 1 else _rows(new, table[0])
            new, is_new = new.reshape(a.shape), (counts > 0).repeat(length).reshape(a.shape)
            return a + new if adds else jnp.where(is_new, new, a)
    places = jnp.asarray(a).at[index]
    return places.add(values) if adds else places.set(values)


def _index_put(a: Array, indices: Any, values: Array, adds: bool = False, *_: Any) -> Array:
    if len(indices) == 1 and indices[0].dtype == bool and values.size == 1:
        mask = indices[0].reshape(indices[0].shape + (1,) * (a.ndim - indices[0].ndim))
        return jnp.where(mask, values.astype(a.dtype).reshape(()) + (a if adds else 0), a)
    return _put(a, _index(indices), values, adds)


def _masked_select(a: Array, mask: Array) -> Array:
    shape = jnp.broadcast_shapes(a.shape, mask.shape)
    return _get(jnp.broadcast_to(a, shape), (np.broadcast_to(mask, shape),))


def _masked_scatter(a: Array, mask: Array, source: Array) -> Array:
    mask = np.broadcast_to(mask, a.shape)
    return _put(a, (mask,), source.ravel()[: mask.sum()], False)


def _along(a: Array, dim: int, index: Array) -> tuple[Array, ...]:
    grid = list(np.indices(index.shape, sparse=True))
    grid[dim] = index
    return tuple(grid)


def _scatter(a: Array, dim: int, index: Array, source: Any, *, adds: bool = False) -> Array:
    source = source[tuple(map(slice, index.shape))] if jnp.ndim(source) else source
    return _put(a, _along(a, dim, index), source, adds)


def _with_diagonal(a: Array, new: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    a = jnp.moveaxis(a, (dim1, dim2), (-2, -1))
    (rows, columns), above = a.shape[-2:], max(-offset, 0)
    new = jnp.pad(new, [(0, 0)] * (new.ndim - 1) + [(above, rows - above - new.shape[-1])])
    a = jnp.where(jnp.eye(rows, columns, offset, dtype=bool), new[..., None], a)
    return jnp.moveaxis(a, (-2, -1), (dim1, dim2))


def _diag_embed(a: Array, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Array:
    size = a.shape[-1] + abs(offset)
    square = _with_diagonal(jnp.zeros((*a.shape[:-1], size, size), a.dtype), a, offset, -2, -1)
    return jnp.moveaxis(square, (-2, -1), (dim1, dim2))


def _cholesky(a: Array, *, upper: bool = False, check_errors: bool = False) -> tuple[Array, Array]:
    a = a.mT if upper else a
    if (size := a.shape[-1]) > _LONGEST_UNROLLED:
        root = lax.linalg.cholesky(a, symmetrize_input=False)
    else:
        columns = []
        for k in range(size):
            columns.append(column := a[..., k : k + 1] / jnp.sqrt(a[..., k : k + 1, k : k + 1]))
            a = a - column * column.mT
        root = jnp.tril(jnp.concatenate(columns, -1))
    return root.mT if upper else root, jnp.isnan(root[..., -1, -1])


def _solve_triangular(
    a: Array, b: Array, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    if (size := a.shape[-1]) <= _LONGEST_UNROLLED and not unitriangular:
        (a, b), rows = (a, b) if left else (a.mT, b.mT), dict[int, Array]()
        for i in range(size)[:: -1 if upper == left else 1]:
            known = sum(a[..., i, j, None] * row for j, row in rows.items())
            rows[i] = (b[..., i, :] - known) / a[..., i, i, None]
        return jnp.stack([rows[i] for i in range(size)], -2 if left else -1)
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (jnp.broadcast_to(one, batch + one.shape[-2:]) for one in (a, b))
    options = {"left_side": left, "lower": not upper, "unit_diagonal": unitriangular}
    return lax.linalg.triangular_solve(a, b, **options)


def _cholesky_solve(b: Array, root: Array, upper: bool = False) -> Array:
    root = root.mT if upper else root
    return _solve_triangular(root.mT, _solve_triangular(root, b, upper=False), upper=True)


def _product(a: Array, b: Array) -> Array:
    """XLA would fold a transpose of ``a`` into the product, which then takes thrice as long."""
    if 0 < a.shape[-1] <= _LONGEST_UNROLLED:
        return reduce(jnp.add, (a[..., k, None] * b[..., None, k, :] for k in range(a.shape[-1])))
    is_large = min(*a.shape[-2:], *b.shape[-2:]) >= _SMALLEST_SPLIT / 4
    return (lax.optimization_barrier(a) if is_large else a) @ b


def _halves(upper: Array) -> tuple[Array, Array, Array]:
    """Work on a triangle's three blocks skips its zeros, and is mostly products."""
    top, bottom = slice(upper.shape[-1] // 2), slice(upper.shape[-1] // 2, None)
    return upper[..., top, top], upper[..., top, bottom], upper[..., bottom, bottom]


def _inverse(upper: Array) -> Array:
    if (size := upper.shape[-1]) <= _SMALLEST_SPLIT:
        return _solve_triangular(upper, jnp.eye(size, dtype=upper.dtype), upper=True)
    first, corner, last = _halves(upper)
    first, last = _inverse(first), _inverse(last)
    return jnp.block([[first, -first @ corner @ last], [jnp.zeros_like(corner.mT), last]])


def _times_transpose(upper: Array) -> Array:
    if upper.shape[-1] <= _SMALLEST_SPLIT:
        return upper @ upper.mT
    first, corner, last = _halves(upper)
    first, across = _times_transpose(first) + corner @ corner.mT, corner @ last.mT
    return jnp.block([[first, across], [across.mT, _times_transpose(last)]])


def _solve(a: Array, b: Array, *, left: bool = True, check_errors: bool = False) -> Any:
    if b.shape == a.shape[:-1] and a.ndim > 2:
        solved = jnp.linalg.solve(a, b[..., None])[..., 0]
    else:
        solved = jnp.linalg.solve(a, b) if left else jnp.linalg.solve(a.mT, b.mT).mT
    return solved, *_lu(a)


def _lu(a: Array) -> tuple[Array, Array, Array]:
    """With LAPACK's pivots and status, which count from one."""
    factors, pivots, _ = lax.linalg.lu(a)
    is_zero = jnp.diagonal(factors, 0, -2, -1) == 0
    return factors, pivots + 1, is_zero.any(-1) * (is_zero.argmax(-1) + 1)


def _lu_solve(
    lu: Array, pivots: Array, b: Array, *, left: bool = True, adjoint: bool = False
) -> Array:
    if not left:
        return _lu_solve(lu, pivots, b.mT, adjoint=not adjoint).mT
    return linalg.lu_solve((lu, pivots - 1), b, int(adjoint))


def _pad(a: Array, sizes: Sequence[int], value: float = 0) -> Array:
    padding = [(low, high, 0) for low, high in zip(sizes[::2], sizes[1::2], strict=True)]
    padding += [(0, 0, 0)] * (a.ndim - len(padding))
    return lax.pad(a, np.asarray(value, a.dtype), padding[::-1])


def _distances(a: Array, b: Array, p: Any, mode: Any) -> Array:
    return jnp.linalg.vector_norm(a[..., :, None, :] - b[..., None, :, :], axis=-1, ord=p)


def _distances_backward(grad: Array, a: Array, b: Array, p: float, distances: Array) -> Array:
    steps, whole = a[..., :, None, :] - b[..., None, :, :], distances[..., None]
    slopes = (p > 0) * _power(abs(steps) / whole, p - 1) if p < math.inf else abs(steps) == whole
    return (grad[..., None] * jnp.where(steps == 0, 0, jnp.sign(steps) * slopes)).sum(-2)


def _scaled(b: Any, alpha: float) -> Any:
    return b if alpha == 1 else alpha * b


def _divide(a: Array, b: Any, *, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return a / b
    quotient = jnp.floor_divide(a if rounding_mode == "floor" else a - jnp.fmod(a, b), b)
    if not jnp.issubdtype(quotient.dtype, jnp.floating):
        return quotient
    # XLA would multiply by a known divisor's reciprocal.
    plain = jnp.divide(*lax.optimization_barrier(jnp.broadcast_arrays(a, b)))
    return jnp.trunc(plain) if rounding_mode == "trunc" else jnp.where(b == 0, plain, quotient)


def _cumulative(function: Callable[..., Array]) -> Callable[..., Array]:
    def rule(a: Array, dim: int, *, dtype: Any = None) -> Array:
        wide = a.dtype if jnp.issubdtype(a.dtype, jnp.floating) else np.int64
        return function(a.astype(wide if dtype is None else dtype_of(dtype)), dim)

    return rule


def _power(a: Any, b: Any) -> Array:
    if isinstance(b, float) and abs(b) == 0.5:
        return jnp.sqrt(a) if b > 0 else lax.rsqrt(a)
    is_whole = isinstance(b, int | float) and float(b).is_integer()
    return lax.integer_pow(a, int(b)) if is_whole else jnp.power(a, b)


def _sort(a: Array, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Any:
    order = jnp.argsort(a, dim, descending=descending)
    return jnp.take_along_axis(a, order, dim), order


def _cross_entropy(z: Array, y: Array, weight: None = None, pos: None = None, how: int = 1) -> Any:
    if weight is not None or pos is not None:
        raise NotImplementedError
    loss = (1 - y) * z + jax.nn.softplus(-z)
    return (loss, loss.mean(), loss.sum())[how]


_SAME_NAME = """abs acos acosh asin asinh atan atanh atan2 ceil cosh exp exp2 expm1 floor fmod hypot
isinf isnan log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor maximum
minimum bitwise_and bitwise_not bitwise_or bitwise_xor reciprocal remainder round signbit sinh
sqrt tan tanh trunc tril triu dot flip stack diagonal where"""
_REDUCTIONS = "sum mean prod amax amin all any"

RULES: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in _SAME_NAME.split()},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "mul")},
    **{name: getattr(lax, name) for name in ("neg", "rsqrt", "lgamma", "digamma", "erf", "erfc")},
    **{name: _reduction(getattr(jnp, name)) for name in _REDUCTIONS.split()},
    **dict.fromkeys(("mm", "bmm"), _product),
    "mv": jnp.matmul,
    **dict.fromkeys(("_to_copy", "to", "alias", "detach"), lambda a, *_, **__: a),
    # Elementwise.
    "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _scaled(a, alpha),
    "addcmul": lambda a, b, c, *, value=1: a + value * b * c,
    "div": _divide,
    "pow": _power,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    **dict.fromkeys(("sign", "sgn"), lambda a: (a > 0).astype(a.dtype) - (a < 0)),
    "cos": lambda a: _cos_and_sin(a)[0],
    "sin": lambda a: _cos_and_sin(a)[1],
    "cosine_sum": _cosine_sum,
    "sigmoid": jax.nn.sigmoid,
    "relu": jax.nn.relu,  # Its decomposition takes a second to import.
    "erfinv": lax.erf_inv,
    "polygamma": lambda n, a: lax.polygamma(jnp.full_like(a, n), a),
    "xlogy": special.xlogy,
    "special_xlog1py": special.xlog1py,
    "special_log_ndtr": special.log_ndtr,
    "special_ndtri": special.ndtri,
    "special_i0e": special.i0e,
    "special_i1e": special.i1e,
    "igamma": special.gammainc,
    "igammac": special.gammaincc,
    "clamp": lambda a, low=None, high=None: jnp.clip(a, low, high),
    "clamp_min": jnp.maximum,
    "clamp_max": jnp.minimum,
    "masked_fill": lambda a, mask, value: jnp.where(mask, value, a),
    "binary_cross_entropy_with_logits": _cross_entropy,
    # Along an axis.
    "max": _extreme(jnp.max, jnp.argmax),
    "min": _extreme(jnp.min, jnp.argmin),
    "argmax": lambda a, dim=None, keepdim=False: jnp.argmax(a, dim, keepdims=keepdim),
    "argmin": lambda a, dim=None, keepdim=False: jnp.argmin(a, dim, keepdims=keepdim),
    "_is_all_true": jnp.all,
    "_is_any_true": jnp.any,
    "logsumexp": _reduction(jax.nn.logsumexp),
    "var": lambda a, dim=None, *, correction=1, keepdim=False: jnp.var(
        a, _axes(a, dim), ddof=1 if correction is None else correction, keepdims=keepdim
    ),
    "cumsum": _cumulative(jnp.cumsum),
    "cumprod": _cumulative(jnp.cumprod),
    "logcumsumexp": lambda a, dim: lax.cumlogsumexp(a, dim % a.ndim),
    "sort": _sort,
    "searchsorted": lambda a, v, *, right=False: jnp.searchsorted(a, v, ("left", "right")[right]),
    "_cdist_forward": _distances,
    "_cdist_backward": _distances_backward,
    # Shapes and indices.
    "permute": jnp.transpose,
    "transpose": lambda a, i, j: jnp.swapaxes(a, i, j) if a.ndim else a,
    "t": jnp.transpose,
    "select": lambda a, dim, index: lax.index_in_dim(a, index, dim % a.ndim, keepdims=False),
    "select_backward": _unselect,
    "slice": _slice,
    "slice_backward": _unslice,
    "split": _split,
    "split_with_sizes": _split,
    "unbind": lambda a, dim=0: jnp.unstack(a, axis=dim),
    "cat": lambda parts, dim=0: jnp.concatenate([p for p in parts if p.size], dim),
    "repeat": jnp.tile,
    "roll": lambda a, shifts, dims=(): jnp.roll(a, shifts, dims or None),
    "constant_pad_nd": _pad,
    "zero": jnp.zeros_like,
    "index": lambda a, indices: _get(a, _index(indices)),
    **dict.fromkeys(("index_put", "_index_put_impl"), _index_put),
    "index_select": lambda a, dim, index: _get(a, _at(a, dim, index.ravel())),
    "index_add": lambda a, dim, i, b, *, alpha=1: _put(a, _at(a, dim, i), _scaled(b, alpha), True),
    "gather": lambda a, dim, index, *, sparse_grad=False: _get(a, _along(a, dim, index)),
    "masked_select": _masked_select,
    "masked_scatter": _masked_scatter,
    "scatter": _scatter,
    "scatter_add": partial(_scatter, adds=True),
    "diagonal_scatter": _with_diagonal,
    "diagonal_backward": lambda a, shape, *at: _with_diagonal(jnp.zeros(shape, a.dtype), a, *at),
    "diag_embed": _diag_embed,
    # Linear algebra. A factor that fails is NaN.
    "linalg_cholesky_ex": _cholesky,
    "linalg_solve_triangular": _solve_triangular,
    "cholesky_solve": _cholesky_solve,
    "cholesky_inverse": lambda a, upper=False: _times_transpose(_inverse(a if upper else a.mT)),
    "linalg_inv_ex": lambda a, *, check_errors=False: (jnp.linalg.inv(a), _lu(a)[2]),
    "_linalg_solve_ex": _solve,
    "linalg_lu_solve": _lu_solve,
    "_linalg_det": lambda a: (jnp.linalg.det(a), *_lu(a)[:2]),
    "_linalg_slogdet": lambda a: (*jnp.linalg.slogdet(a), *_lu(a)[:2]),
}
