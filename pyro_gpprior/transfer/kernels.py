"""Read a kernel as a sum of products of leaves."""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import gpytorch
import torch
from gpytorch import kernels as gk
from torch import Tensor, nn

from .._util.exact_gp import dense_matrix
from .._util.limits import BLOCKS, CATEGORIES, FACTORS, TASKS
from .._util.users_kernels import (
    KernelFailed,
    blamed,
    refuse_other_libraries,
    set_past_constraint,
    working_copy,
)
from .._util.warnings import PriorWarning, warn
from ..io.prior import is_term_name
from ..network import maps
from ..network.backend import total
from ..network.blocks import Reference
from ..network.units import Unit
from . import profiles
from .domain import Domain
from .pyro_kernels import PyroPart, from_pyro
from .targets import Leaf, Target, Term, matrix_root

Columns = tuple[int, ...]


class Kind(NamedTuple):
    """How to read one class of kernel. ``shape`` names an attribute of it that no map can absorb.

    ``profile`` is the kernel by distance after the map, and takes that attribute first. Without
    one, the map's exact unit serves. ``aliases`` has its own names for the map's hyperparameters.
    """

    label: str
    map: maps.InputMap
    profile: Callable[..., Tensor] | None = None
    shape: str | None = None
    aliases: Mapping[str, str] = {}

    @property
    def names(self) -> dict[str, str]:
        return {role: self.aliases.get(role, role) for role in self.map.hyperparameters}


KINDS: dict[type | str, Kind] = {
    gk.RBFKernel: Kind("RBF", maps.Scaled(), profiles.gaussian),
    gk.MaternKernel: Kind("Matern", maps.Scaled(), profiles.matern, "nu"),
    profiles.AnyMaternKernel: Kind("Matern", maps.Scaled(), profiles.matern, "nu"),
    gk.RQKernel: Kind("RQ", maps.Scaled(), profiles.rational_quadratic, "alpha"),
    gk.PeriodicKernel: Kind("Periodic", maps.Circle(), profiles.gaussian),
    gk.CosineKernel: Kind("Cosine", maps.Cosine()),
    gk.LinearKernel: Kind("Linear", maps.Linear()),
    gk.PolynomialKernel: Kind("Polynomial", maps.Polynomial(), shape="power"),
    gk.IndexKernel: Kind("Index", maps.Categories()),
}
KINDS |= {
    gk.keops.RBFKernel: KINDS[gk.RBFKernel],
    gk.keops.MaternKernel: KINDS[gk.MaternKernel],
    gk.keops.PeriodicKernel: KINDS[gk.PeriodicKernel],
    # Pyro's, by name.
    "RBF": KINDS[gk.RBFKernel],
    **dict.fromkeys(("Exponential", "Matern32", "Matern52"), KINDS[gk.MaternKernel]),
    "RationalQuadratic": KINDS[gk.RQKernel]._replace(shape="scale_mixture"),
    "Periodic": Kind("Periodic", maps.PyroCircle(), profiles.gaussian),
    "Cosine": Kind("Cosine", maps.PyroCosine()),
    "Linear": KINDS[gk.LinearKernel],
    "Polynomial": Kind("Polynomial", maps.Polynomial(), None, "degree", {"offset": "bias"}),
    "Coregionalize": Kind("Coregionalize", maps.Tasks(), aliases={"var": "diagonal"}),
}
# The hyperparameters of the kernels that scale or expand into others.
_STRUCTURAL: dict[type | str, tuple[str, ...]] = {
    gk.ScaleKernel: ("outputscale",),
    gk.ConstantKernel: ("constant",),
    "Constant": ("variance",),
    gk.SpectralMixtureKernel: ("mixture_weights", "mixture_means", "mixture_scales"),
}
_NEVER_ZERO = ("lengthscale", "period_length", "period", "alpha", "scale_mixture")


class NamedSum(gk.AdditiveKernel):
    """A sum whose terms have names, and hyperparameters of their own."""

    def __init__(self, terms: Mapping[Any, Any]) -> None:
        if not terms:
            raise ValueError("The mapping of terms is empty. Give it a name and a kernel for each.")
        kernels = list(map(as_kernel, terms.values()))
        for name, kernel in zip(terms, kernels, strict=True):
            if not is_term_name(name):
                raise ValueError(
                    f"A term cannot be named {name!r}. Use a Python name that begins with a "
                    "letter, other than 'hidden' and 'output'."
                )
            if not isinstance(kernel, gk.Kernel) or isinstance(
                kernel, NamedSum | gk.MultitaskKernel
            ):
                raise TypeError(
                    f"The term {name!r} must be a GPyTorch or Pyro kernel of one output, got "
                    f"{type(terms[name]).__name__}."
                )
        super().__init__(*kernels)
        self.names = tuple(terms)


def as_kernel(value: Any) -> Any:
    """Named terms, or a kernel of Pyro's, as a GPyTorch kernel. Anything else stays as it is."""
    value = NamedSum(value) if isinstance(value, Mapping) else from_pyro(value)
    refuse_other_libraries(value)
    return value


def implied_input_dim(kernel: gk.Kernel) -> int:
    """The fewest columns that the kernel can read."""
    if kernel.active_dims is not None:
        return max(int(kernel.active_dims.max()), 0) + 1
    return max([kernel.ard_num_dims or 1, *map(implied_input_dim, _children(kernel))])


def read_kernel(kernel: gk.Kernel, domain: Domain) -> Target:
    if not isinstance(kernel, NamedSum):
        return _read_term(kernel, domain, "")
    named = zip(kernel.names, kernel.kernels, strict=True)
    parts = {name: _read_term(part, domain, f"{name}_") for name, part in named}
    terms = [replace(term, name=name) for name, part in parts.items() for term in part.terms]
    values = {k: v for part in parts.values() for k, v in part.hyperparameters.items()}
    return Target(
        tuple(_limited(terms)), values, lambda x: total(p.covariance(x) for p in parts.values())
    )


def _read_term(kernel: gk.Kernel, domain: Domain, prefix: str) -> Target:
    kernel = working_copy(kernel)
    if names := [name for name, *_ in kernel.named_priors()]:
        warn(
            f"Priors registered on the kernel ({', '.join(names)}) are ignored. Give the layer a "
            "distribution instead: GPPriorBNN(prior, lengthscale=dist.LogNormal(0.0, 1.0)).",
            PriorWarning,
        )
    for part in kernel.modules():
        if type(part) is gk.MaternKernel and part.nu not in (0.5, 1.5, 2.5):
            part.__class__ = profiles.AnyMaternKernel
        if isinstance(part, gk.RFFKernel) and not hasattr(part, "randn_weights"):
            raise ValueError(
                "RFFKernel approximates RBFKernel, and has yet to draw its features. Pass an "
                "RBFKernel with the same lengthscale instead."
            )
    reader = _Reader(kernel, domain, prefix)
    terms = reader.read(kernel, tuple(range(domain.input_dim)), outermost=True)
    if sampled := reader.sampled():
        warn(
            f"The kernel samples {', '.join(sampled)}, but a prior holds one value of each: its "
            "median, or its guide's after kernel.set_mode('guide'). To sample one, give the layer "
            "its distribution: GPPriorBNN(prior, lengthscale=dist.LogNormal(0.0, 1.0)).",
            PriorWarning,
        )
    if not any(name.startswith(f"{prefix}outputscale") for name in reader.values):
        reader.values[scale := f"{prefix}outputscale"] = torch.ones((), dtype=torch.float64)
        terms = _product([[Term((Reference(scale),))], terms])
    terms = [term if term.leaves else Term(term.variances, (_constant(),)) for term in terms]
    covariance = blamed(kernel)(partial(dense_matrix, kernel))
    return Target(tuple(terms), reader.values, covariance, reader.task_root)


class _Reader:
    """Matches on exact types: a subclass may compute anything."""

    def __init__(self, kernel: gk.Kernel, domain: Domain, prefix: str) -> None:
        self.domain = domain
        self.task_root: Tensor | None = None
        self.values: dict[str, Tensor] = {}
        self._references: dict[tuple[gk.Kernel, str], Reference] = {}
        self._parts = _depth_first(kernel)
        found = [(part, name) for part in self._parts for name in _rescalings(part)]
        totals, seen = Counter(name for _, name in found), Counter[str]()
        for part, name in found:
            unique = prefix + (name if totals[name] == 1 else f"{name}_{seen[name]}")
            seen[name] += 1
            self.values[unique] = value = _read_value(part, name)
            self._references[part, name] = Reference(unique, is_vector=value.ndim > 0)

    def sampled(self) -> list[str]:
        """The hyperparameters that are a ``PyroSample``, by their names in the prior."""
        pairs = [(p, name) for p in self._parts if isinstance(p, PyroPart) for name in p.sampled]
        return [self._references.get(pair, Reference(pair[1])).name for pair in pairs]

    def read(
        self, kernel: Any, columns: Columns, *, selects: bool = True, outermost: bool = False
    ) -> list[Term]:
        """``selects`` is false where GPyTorch calls ``forward``, which skips ``active_dims``."""
        if selects:
            columns = _select(kernel, columns)
        kind = type(kernel)
        roles = {name: one for (part, name), one in self._references.items() if part is kernel}
        if kind is gk.AdditiveKernel:
            return _limited([term for part in kernel.kernels for term in self.read(part, columns)])
        if kind is gk.ProductKernel:
            return _product([self.read(part, columns) for part in kernel.kernels])
        if kind is gk.ScaleKernel:
            base = self.read(kernel.base_kernel, columns, selects=False, outermost=outermost)
            return _product([[Term((roles["outputscale"],))], base])
        if kind is gk.MultitaskKernel and outermost:
            TASKS.check(kernel.num_tasks, "num_tasks", "Use output_dim, and mix those outputs.")
            tasks = kernel.task_covar_module.covar_matrix.to_dense()
            self.task_root = matrix_root(tasks).contiguous()  # As a loaded one is, to the last bit.
            return self.read(kernel.data_covar_module, columns, selects=False)
        if isinstance(kernel, gk.IndexKernel) and kind is not gk.IndexKernel:
            raise ValueError(
                f"{kind.__name__} is a subclass of IndexKernel, and may compute anything. Pass an "
                "IndexKernel whose covar_factor and var give the same matrix."
            )
        if _key(kernel) in (gk.ConstantKernel, "Constant"):
            return [Term(tuple(roles.values()))]
        if kernel.ard_num_dims not in (None, len(columns)):
            raise ValueError(
                f"{kind.__name__} has ard_num_dims={kernel.ard_num_dims}, but reads {len(columns)} "
                "column(s) of the domain. Make them agree, or set active_dims."
            )
        if kind is gk.SpectralMixtureKernel:
            return _spectral_mixture(kernel, columns, roles)
        return _limited([Term((), (self._leaf(kernel, columns, roles),))])

    def _leaf(self, kernel: Any, columns: Columns, roles: dict[str, Reference]) -> Leaf:
        cross = partial(_cross, kernel)

        def covariance(x: Tensor) -> Tensor:
            return cross(x[:, columns], x[:, columns])

        leaf = partial(Leaf, columns=columns, covariance=covariance)
        if (kind := KINDS.get(_key(kernel))) is None:
            unknown = partial(leaf, type(kernel).__name__, maps.Scaled(), roles=roles, cross=cross)
            return self._unknown(kernel, columns, unknown)
        if isinstance(kind.map, maps.Tasks):
            count, rank = self.values[roles["covar_factor"].name].shape
            CATEGORIES.check(count, "The number of categories", "Use the layer's num_groups.")
            kind = kind._replace(map=type(kind.map)(count, rank))
        kind.map.size(len(columns))
        shape = {kind.shape: float(_attribute(kernel, kind.shape))} if kind.shape else {}
        if kind.shape in _NEVER_ZERO:
            _read_value(kernel, kind.shape)
        if (power := shape.get("power", shape.get("degree", 1))) != int(power) or power < 1:
            raise ValueError(f"The power must be a positive integer, got {power:g}.")
        return leaf(
            kind.label + "".join(f"({name}={value:g})" for name, value in shape.items()),
            kind.map,
            roles={role: roles[name] for role, name in kind.names.items()},
            exact=kind.map.exact_unit(),
            power=int(power),
            profile=kind.profile and partial(kind.profile, *shape.values()),
            is_stationary=kind.map.is_stationary,
            nu=shape.get("nu"),
        )

    def _unknown(self, kernel: Any, columns: Columns, leaf: Callable[..., Leaf]) -> Leaf:
        cross = partial(_cross, kernel)
        x = self.domain.sample_with_neighbours(128)[:, columns]
        _check_positive_semidefinite(type(kernel).__name__, cross(x, x), len(x))
        try:  # Both look outside the domain, where a kernel need not be defined.
            if not profiles.is_stationary(cross, x, self.domain.extent[list(columns)]):
                return leaf(is_stationary=False)
            found = profiles.find_profile(cross, self.domain, list(columns))
        except KernelFailed:
            return leaf(is_stationary=False)
        if found is None:
            return leaf()
        profile, spread = found
        if (kernel, "lengthscale") in self._references:
            spread = spread / kernel.lengthscale.flatten()
        return leaf(profile=profile, spread=spread)


def _key(kernel: gk.Kernel) -> type | str:
    return kernel.name if isinstance(kernel, PyroPart) else type(kernel)


def _attribute(kernel: gk.Kernel, name: str) -> Any:
    return kernel.values[name] if isinstance(kernel, PyroPart) else getattr(kernel, name)


def _children(kernel: Any) -> list[gk.Kernel]:
    if type(kernel) in (gk.AdditiveKernel, gk.ProductKernel, NamedSum):
        return list(kernel.kernels)
    if type(kernel) is gk.ScaleKernel:
        return [kernel.base_kernel]
    return [kernel.data_covar_module] if type(kernel) is gk.MultitaskKernel else []


def _depth_first(kernel: gk.Kernel) -> list[gk.Kernel]:
    """A kernel that is used twice comes once, so that both uses share its hyperparameters."""
    below = (part for child in _children(kernel) for part in _depth_first(child))
    return list(dict.fromkeys([kernel, *below]))


def _rescalings(kernel: Any) -> tuple[str, ...]:
    """The hyperparameters that rescale the kernel's inputs or output exactly."""
    if (key := _key(kernel)) in KINDS:
        return tuple(KINDS[key].names.values())
    if key in _STRUCTURAL:
        return _STRUCTURAL[key]
    if not kernel.has_lengthscale:
        return ()
    # An unknown kernel keeps its lengthscale if that divides the differences of its inputs.
    stretched = copy.deepcopy(kernel)
    shape = (8, kernel.lengthscale.shape[-1])
    x = torch.rand(shape, dtype=torch.float64) * kernel.lengthscale
    try:
        set_past_constraint(stretched, "lengthscale", 1.5 * kernel.lengthscale)
        same = torch.allclose(_cross(kernel, x, x), _cross(stretched, 1.5 * x + 1, 1.5 * x + 1))
    except (RuntimeError, KernelFailed):
        return ()
    return ("lengthscale",) if same else ()


def _read_value(kernel: Any, name: str) -> Tensor:
    value = _attribute(kernel, name).detach().clone()
    is_valid = value > 0 if name in _NEVER_ZERO else value >= 0
    if not (value.isfinite() & (is_valid | (name == "covar_factor"))).all():
        raise ValueError(f"The kernel's {name} must be positive and finite, got {value.tolist()}.")
    if name in ("covar_factor", "var", "diagonal"):
        return value if value.numel() else value.new_zeros(len(value), 1)  # For a rank of zero.
    if name.startswith("mixture"):
        return value if name == "mixture_weights" else value.squeeze(-2)
    return value.reshape(() if value.numel() == 1 else -1)


def _select(kernel: gk.Kernel, columns: Columns) -> Columns:
    if kernel.active_dims is None:
        return columns
    active = kernel.active_dims.reshape(-1).tolist()
    if not active or min(active) < 0 or max(active) >= len(columns):
        name = kernel.source_name if isinstance(kernel, PyroPart) else type(kernel).__name__
        raise ValueError(
            f"{name} has active_dims={active}, but is given {len(columns)} "
            "column(s), counted from 0. Pass a domain with every column, or set input_dim."
        )
    return tuple(columns[index] for index in active)


def _product(sums: Sequence[list[Term]]) -> list[Term]:
    terms = [Term()]
    for other in sums:
        pairs = itertools.product(terms, other)
        terms = _limited([Term(a.variances + b.variances, a.leaves + b.leaves) for a, b in pairs])
    return terms


def _limited(terms: list[Term]) -> list[Term]:
    _check_size(len(terms), max(sum(leaf.power for leaf in term.leaves) for term in terms))
    return terms


def _check_size(blocks: int, factors: int) -> None:
    if blocks > BLOCKS.most or factors > FACTORS.most:
        raise ValueError(
            f"The kernel expands to at least {blocks} blocks of up to {factors} factors; the "
            f"limit is {BLOCKS.most} blocks of {FACTORS.most}. Simplify its products of sums, or "
            "transfer the parts apart and combine their layers in the model."
        )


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
        label, wave = f"SpectralMixture[{member}]", maps.Spectral()
        leaf = Leaf(label, wave, (columns[position],), covariance, entries, wave.exact_unit())
        return Term((Reference(roles["mixture_weights"].name, (member,)),), (leaf,))

    _check_size(kernel.num_mixtures, len(columns))
    members = range(kernel.num_mixtures)
    return _product([[term(q, position) for q in members] for position in range(len(columns))])


def _constant() -> Leaf:
    unit = Unit.build(nn.Identity(), is_global=True, output_weight=0.0, output_bias=1.0)
    return Leaf("Constant", maps.Scaled(), (0,), lambda x: x.new_ones(len(x), len(x)), exact=unit)


def _cross(kernel: gk.Kernel, x1: Tensor, x2: Tensor) -> Tensor:
    with blamed(kernel), gpytorch.settings.lazily_evaluate_kernels(False):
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
