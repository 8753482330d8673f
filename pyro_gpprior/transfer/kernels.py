"""Read a GPyTorch kernel as a sum of products of leaves."""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from gpytorch import kernels as gk
from torch import Tensor, nn

from .._util.checks import warn
from .._util.exact_gp import dense_matrix
from ..network.activations import Periodic
from ..network.blocks import Reference
from ..network.units import Unit
from . import profiles
from .domain import Domain
from .targets import Leaf, Target, Term, matrix_root

MAX_BLOCKS = 64
MAX_FACTORS = 12

Columns = tuple[int, ...]


def implied_input_dim(kernel: gk.Kernel) -> int:
    """The fewest columns that the kernel can read."""
    if kernel.active_dims is not None:
        return int(kernel.active_dims.max()) + 1
    return max([kernel.ard_num_dims or 1, *map(implied_input_dim, _children(kernel))])


def read_kernel(kernel: gk.Kernel, domain: Domain) -> Target:
    if kernel.batch_shape:
        raise ValueError(
            f"The kernel has batch shape {tuple(kernel.batch_shape)}. Transfer one member, "
            "kernel[i], and use output_dim or a plate for several functions."
        )
    if names := [name for name, *_ in kernel.named_priors()]:
        warn(
            f"Priors registered on the kernel ({', '.join(names)}) are ignored. Give the layer a "
            "distribution instead: GPPriorBNN(prior, lengthscale=dist.LogNormal(0.0, 1.0))."
        )
    kernel = copy.deepcopy(kernel).cpu().double().requires_grad_(False)
    for part in kernel.modules():
        if type(part) is gk.MaternKernel and part.nu not in (0.5, 1.5, 2.5):
            part.__class__ = profiles.AnyMaternKernel
    reader = _Reader(kernel, domain)
    terms = reader.read(kernel, tuple(range(domain.input_dim)), outermost=True)
    if not any(name.startswith("outputscale") for name in reader.values):
        reader.values["outputscale"] = torch.ones((), dtype=torch.float64)
        terms = _product([[Term((Reference("outputscale"),))], terms])
    terms = [term if term.leaves else Term(term.variances, (_constant(),)) for term in terms]
    return Target(tuple(terms), reader.values, partial(dense_matrix, kernel), reader.task_root)


# The hyperparameters that rescale each known kernel's inputs or output exactly.
_RESCALINGS: dict[type, tuple[str, ...]] = {
    gk.ScaleKernel: ("outputscale",),
    gk.RBFKernel: ("lengthscale",),
    gk.MaternKernel: ("lengthscale",),
    profiles.AnyMaternKernel: ("lengthscale",),
    gk.RQKernel: ("lengthscale",),
    gk.PeriodicKernel: ("lengthscale", "period_length"),
    gk.CosineKernel: ("period_length",),
    gk.SpectralMixtureKernel: ("mixture_weights", "mixture_means", "mixture_scales"),
    gk.LinearKernel: ("variance",),
    gk.PolynomialKernel: ("offset",),
    gk.ConstantKernel: ("constant",),
}


class _Reader:
    """Matches on exact types: a subclass may compute anything."""

    def __init__(self, kernel: gk.Kernel, domain: Domain) -> None:
        self.domain = domain
        self.task_root: Tensor | None = None
        self.values: dict[str, Tensor] = {}
        self._references: dict[tuple[gk.Kernel, str], Reference] = {}
        found = [(part, name) for part in _depth_first(kernel) for name in _rescalings(part)]
        totals, seen = Counter(name for _, name in found), Counter[str]()
        for part, name in found:
            unique = name if totals[name] == 1 else f"{name}_{seen[name]}"
            seen[name] += 1
            self.values[unique] = value = _read_value(part, name)
            self._references[part, name] = Reference(unique, is_vector=value.ndim == 1)

    def read(
        self, kernel: Any, columns: Columns, *, selects: bool = True, outermost: bool = False
    ) -> list[Term]:
        """``selects`` is false where GPyTorch calls ``forward``, which skips ``active_dims``."""
        if selects:
            columns = _select(kernel, columns)
        kind = type(kernel)
        roles = {name: self._references[kernel, name] for name in _rescalings(kernel)}
        if kind is gk.AdditiveKernel:
            return _limited([term for part in kernel.kernels for term in self.read(part, columns)])
        if kind is gk.ProductKernel:
            return _product([self.read(part, columns) for part in kernel.kernels])
        if kind is gk.ScaleKernel:
            base = self.read(kernel.base_kernel, columns, selects=False, outermost=outermost)
            return _product([[Term((roles["outputscale"],))], base])
        if kind is gk.MultitaskKernel and outermost:
            tasks = kernel.task_covar_module.covar_matrix.to_dense()
            self.task_root = matrix_root(tasks).contiguous()  # As a loaded one is, to the last bit.
            return self.read(kernel.data_covar_module, columns, selects=False)
        if isinstance(kernel, gk.IndexKernel):
            raise ValueError(
                "IndexKernel takes task numbers, and a network takes continuous inputs. Use "
                "MultitaskKernel(kernel, num_tasks), and pick each row's task from the outputs."
            )
        if kind is gk.ConstantKernel:
            return [Term((roles["constant"],))]
        if kernel.ard_num_dims not in (None, len(columns)):
            raise ValueError(
                f"{kind.__name__} has ard_num_dims={kernel.ard_num_dims}, but reads {len(columns)} "
                "column(s) of the domain. Make them agree, or set active_dims."
            )
        if kind is gk.SpectralMixtureKernel:
            return _spectral_mixture(kernel, columns, roles)
        return _limited([Term((), (self._leaf(kernel, columns, roles),))])

    def _leaf(self, kernel: Any, columns: Columns, roles: dict[str, Reference]) -> Leaf:
        kind, cross = type(kernel), partial(_cross, kernel)

        def covariance(x: Tensor) -> Tensor:
            return cross(x[:, columns], x[:, columns])

        leaf = partial(Leaf, columns=columns, covariance=covariance, roles=roles)
        if kind is gk.RBFKernel:
            return leaf("RBF", "scaled", profile=profiles.gaussian)
        if kind in (gk.MaternKernel, profiles.AnyMaternKernel):
            nu = float(kernel.nu)
            return leaf(f"Matern(nu={nu:g})", "scaled", profile=partial(profiles.matern, nu), nu=nu)
        if kind is gk.RQKernel:
            alpha = kernel.alpha.item()
            profile = partial(profiles.rational_quadratic, alpha)
            return leaf(f"RQ(alpha={alpha:g})", "scaled", profile=profile)
        if kind is gk.PeriodicKernel:
            return leaf("Periodic", "circle", profile=profiles.gaussian)
        if kind is gk.CosineKernel:
            if len(columns) > 1:
                raise ValueError(
                    "CosineKernel is not positive semi-definite on more than one column. "
                    "Use active_dims to give it one, and multiply such kernels for several."
                )
            return leaf("Cosine", "cosine", exact=_wave())
        if kind is gk.LinearKernel:
            return leaf("Linear", "linear", exact=_line(), is_stationary=False)
        if kind is gk.PolynomialKernel:
            if kernel.power != int(kernel.power) or kernel.power < 1:
                raise ValueError(f"The power must be a positive integer, got {kernel.power}.")
            label, power = f"Polynomial(power={kernel.power})", int(kernel.power)
            return leaf(label, "polynomial", exact=_line(), power=power, is_stationary=False)
        return self._unknown(kernel, columns, partial(leaf, kind.__name__, "scaled", cross=cross))

    def _unknown(self, kernel: Any, columns: Columns, leaf: Callable[..., Leaf]) -> Leaf:
        cross = partial(_cross, kernel)
        x = self.domain.sample_with_neighbours(128)[:, columns]
        _check_positive_semidefinite(type(kernel).__name__, cross(x, x), len(x))
        if not profiles.is_stationary(cross, x, self.domain.extent[list(columns)]):
            return leaf(is_stationary=False)
        found = profiles.find_profile(cross, self.domain, list(columns))
        if found is None:
            return leaf()
        profile, spread = found
        if _rescalings(kernel):
            spread = spread / kernel.lengthscale.flatten()
        return leaf(profile=profile, spread=spread)


def _children(kernel: Any) -> list[gk.Kernel]:
    if type(kernel) in (gk.AdditiveKernel, gk.ProductKernel):
        return list(kernel.kernels)
    if type(kernel) is gk.ScaleKernel:
        return [kernel.base_kernel]
    return [kernel.data_covar_module] if type(kernel) is gk.MultitaskKernel else []


def _depth_first(kernel: gk.Kernel) -> list[gk.Kernel]:
    """A kernel that is used twice comes once, so that both uses share its hyperparameters."""
    below = (part for child in _children(kernel) for part in _depth_first(child))
    return list(dict.fromkeys([kernel, *below]))


def _rescalings(kernel: Any) -> tuple[str, ...]:
    if type(kernel) in _RESCALINGS:
        return _RESCALINGS[type(kernel)]
    if not kernel.has_lengthscale:
        return ()
    # An unknown kernel keeps its lengthscale if that divides the differences of its inputs.
    stretched = copy.deepcopy(kernel)
    shape = (8, kernel.lengthscale.shape[-1])
    x = torch.rand(shape, dtype=torch.float64) * kernel.lengthscale
    try:
        stretched.lengthscale = 1.5 * kernel.lengthscale
        same = torch.allclose(_cross(kernel, x, x), _cross(stretched, 1.5 * x + 1, 1.5 * x + 1))
    except (RuntimeError, IndexError):
        return ()
    return ("lengthscale",) if same else ()


def _read_value(kernel: Any, name: str) -> Tensor:
    value = getattr(kernel, name).detach().clone()
    if not (value.isfinite() & (value >= 0)).all():
        raise ValueError(f"The kernel's {name} must be positive and finite, got {value.tolist()}.")
    if name.startswith("mixture"):
        return value if name == "mixture_weights" else value.squeeze(-2)
    return value.reshape(() if value.numel() == 1 else -1)


def _select(kernel: gk.Kernel, columns: Columns) -> Columns:
    if kernel.active_dims is None:
        return columns
    active = kernel.active_dims.reshape(-1).tolist()
    if not active or min(active) < 0 or max(active) >= len(columns):
        raise ValueError(
            f"{type(kernel).__name__} has active_dims={active}, but is given {len(columns)} "
            "column(s). Pass a domain with every column, or set input_dim."
        )
    return tuple(columns[index] for index in active)


def _product(sums: Sequence[list[Term]]) -> list[Term]:
    terms = [Term()]
    for other in sums:
        pairs = itertools.product(terms, other)
        terms = _limited([Term(a.variances + b.variances, a.leaves + b.leaves) for a, b in pairs])
    return terms


def _limited(terms: list[Term]) -> list[Term]:
    factors = max(sum(leaf.power for leaf in term.leaves) for term in terms)
    if len(terms) > MAX_BLOCKS or factors > MAX_FACTORS:
        raise ValueError(
            f"The kernel expands to at least {len(terms)} blocks of up to {factors} factors; the "
            f"limit is {MAX_BLOCKS} blocks of {MAX_FACTORS}. Simplify its products of sums, or "
            "transfer the parts apart and combine their layers in the model."
        )
    return terms


def _spectral_mixture(kernel: Any, columns: Columns, roles: dict[str, Reference]) -> list[Term]:
    """GPyTorch's is a product over the columns of sums over the mixture."""

    def term(member: int, position: int) -> Term:
        mean, scale = (
            v[member, 0, position] for v in (kernel.mixture_means, kernel.mixture_scales)
        )

        def covariance(x: Tensor) -> Tensor:
            column = 2 * math.pi * x[:, columns[position]]
            lag = column[:, None] - column
            return profiles.gaussian(lag * scale) * torch.cos(lag * mean)

        entries = {
            role: Reference(roles[f"mixture_{role}s"].name, (member, position))
            for role in ("mean", "scale")
        }
        label = f"SpectralMixture[{member}]"
        leaf = Leaf(label, "spectral", (columns[position],), covariance, entries, _wave())
        return Term((Reference(roles["mixture_weights"].name, (member,)),), (leaf,))

    members = range(kernel.num_mixtures)
    return _product([[term(q, position) for q in members] for position in range(len(columns))])


def _wave() -> Unit:
    unit = Unit.build(Periodic(num_terms=1), is_global=True, hidden_bias=2.0)
    return unit.with_terms(*torch.tensor([[2**0.5], [1.0], [math.pi / 4]], dtype=torch.float64))


def _line() -> Unit:
    return Unit.build(nn.Identity(), is_global=True, hidden_bias=0.0)


def _constant() -> Leaf:
    unit = Unit.build(nn.Identity(), is_global=True, output_weight=0.0, output_bias=1.0)
    return Leaf("Constant", "scaled", (0,), lambda x: x.new_ones(len(x), len(x)), exact=unit)


def _cross(kernel: gk.Kernel, x1: Tensor, x2: Tensor) -> Tensor:
    return kernel.forward(x1, x2).to_dense().detach().double()


def _check_positive_semidefinite(name: str, matrix: Tensor, rows: int) -> None:
    if matrix.shape != (rows, rows):
        raise ValueError(
            f"{name} gives several outputs for each input. The only such kernel supported is a "
            "MultitaskKernel around everything else."
        )
    if not matrix.isfinite().all():
        raise ValueError(f"{name} gives NaN or infinity on the domain. Narrow the domain.")
    eigenvalues = torch.linalg.eigvalsh(matrix)
    symmetric = (matrix - matrix.T).norm() <= 1e-5 * matrix.norm()
    if not symmetric or eigenvalues[-1] <= 0 or eigenvalues[0] < -1e-5 * eigenvalues[-1]:
        raise ValueError(
            f"{name} is not symmetric and positive semi-definite on the domain (eigenvalues "
            f"{eigenvalues[0]:.3g} to {eigenvalues[-1]:.3g}), so no random function has it as its "
            "covariance. Check its forward method and the domain."
        )
