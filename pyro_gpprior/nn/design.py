"""What the Pyro and NumPyro layers share: their arguments, checked, and the networks they give."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from torch import Tensor

from .._util.checks import (
    as_rows,
    as_tensor,
    check_count,
    check_matrix_size,
    check_positive,
)
from .._util.limits import MATRIX, check_network
from .._util.random import trial
from ..io.prior import fingerprint
from ..network.architecture import Architecture
from ..network.bases import Basis, SampledBasis
from ..network.frozen import FrozenBasis
from ..network.groups import grouped_shapes
from ..network.inducing import NUM_TRIALS, InducingBasis, check_planned, choose_points
from ..network.network import Network, split_width
from ..prior.codec import encode_network
from ..prior.learned import LearnedPrior, Width, architecture_of
from .plates import Plates

AUTO, DEFAULT_WIDTH = "auto", 256
_USE_BATCHES = (
    "Observe Normal(f(x), noise) inside a plate over the rows, and fit it with "
    "run_svi(..., batch_size=1024)."
)


@dataclass(eq=False)
class Design:
    prior: LearnedPrior
    width: Width | Literal["auto"] | None
    name: str
    output_dim: int | None
    freeze_hidden: bool | None
    seed: int
    num_groups: int | None = None
    # Inducing points, which take the place of the width.
    inducing: InducingBasis | None = None

    def __post_init__(self) -> None:
        prior, output_dim, freeze_hidden = self.prior, self.output_dim, self.freeze_hidden
        if not isinstance(prior, LearnedPrior):
            raise TypeError(
                f"prior must be a LearnedPrior, got {type(prior).__name__}. "
                "Make one with transfer_prior(kernel, domain)."
            )
        if not isinstance(self.name, str):
            raise TypeError(f"name must be a string, got {self.name!r}.")
        if freeze_hidden is not None and not isinstance(freeze_hidden, bool):
            raise TypeError(f"freeze_hidden must be True, False or None, got {freeze_hidden!r}.")
        self.is_auto = isinstance(self.width, str)
        if self.is_auto and self.width != AUTO:
            raise TypeError(f"width must be an integer or 'auto', got {self.width!r}.")
        if self.is_auto and freeze_hidden is False:
            raise ValueError(
                "freeze_hidden=False samples a hidden layer of a given width, and 'auto' leaves "
                "the hidden layer to the runner. Give a width, or drop freeze_hidden."
            )
        # Whether the runners' own methods choose its basis.
        self.is_open = self.is_auto or (self.width is None and freeze_hidden is not False)
        self.architecture = architecture_of(prior)
        self.may_freeze = freeze_hidden is None and not self.is_auto
        tasks = self.architecture.num_tasks
        self.output_dim = tasks if output_dim is None else check_count(output_dim, "output_dim")
        if tasks not in (None, self.output_dim):
            raise ValueError(
                f"The prior has {tasks} tasks, so output_dim cannot be {output_dim}. Leave it out."
            )
        self.widths = split_width(
            DEFAULT_WIDTH if self.width is None or self.is_auto else self.width,
            len(self.architecture.blocks),
        )
        check_network(sum(self.widths), self.architecture.input_dim, self.output_dim or 1)
        if self.num_groups is not None:
            self.num_groups = check_count(self.num_groups, "num_groups")
            size = self.num_groups * sum(self.widths) * (self.output_dim or 1)
            remedy = "Number the groups from 0 without gaps, or fit fewer at a time."
            MATRIX.check(size, "num_groups times the width and outputs", remedy)
        self.seed = check_count(self.seed, "seed", minimum=0)
        self._networks: dict[type[Basis], Network] = {}

    def network(self, basis: type[Basis] | None = None) -> Network:
        """On a basis, by default the one that the user asked for."""
        if self.inducing:
            return Network(self.inducing, self.output_dim)
        basis = basis or (FrozenBasis if self.freeze_hidden else SampledBasis)
        if basis not in self._networks:
            self._networks[basis] = _network(
                basis, self.architecture, self.widths, self.seed, self.output_dim
            )
        return self._networks[basis]

    def choose_points(
        self,
        x: Any,
        relative_noise: float,
        fixed: Mapping[str, Tensor],
        optimised: Collection[str],
        samplers: Mapping[str, Callable[[tuple[int]], Any]],
    ) -> InducingBasis:
        """Each of the ``samplers`` draws a hyperparameter from its prior, for a sample shape."""
        architecture = self.architecture
        if self.num_groups is not None:
            raise ValueError(
                "with_inducing_points does not take num_groups. Use a plate of functions, or fit "
                "the Pyro layer with run_svi or run_nuts."
            )
        check_planned(architecture, optimised, {})
        x = as_rows(x, architecture.input_dim).detach().cpu().double().flatten(0, -2)
        with trial():  # A draw from a hyperprior's tail may warn.
            draws = {
                name: as_tensor(sample((NUM_TRIALS,)), name)
                .detach()
                .to(x)
                .reshape(-1, *architecture.shapes[name])
                for name, sample in samplers.items()
            }
            fixed = {name: value.detach().to(x) for name, value in fixed.items()}
            noise = check_positive(relative_noise, "relative_noise")
            return choose_points(architecture, x, fixed, draws, noise)

    def check_given(self, names: Collection[str]) -> None:
        """Of the hyperparameters that a call passes."""
        if self.inducing:
            check_planned(self.architecture, names, self.inducing.trials)
        self.architecture.warn_if_rescaled_beyond_fit(names)

    def shapes(self, network: Network) -> dict[str, tuple[int, ...]]:
        """Of the weights' sites."""
        return grouped_shapes(network, self.num_groups)

    def covariance(self, x1: Any, x2: Any, hyperparameters: Mapping[str, Any]) -> Tensor:
        architecture = self.architecture
        setting = architecture.setting(architecture.single_values(hyperparameters))
        x1 = as_rows(x1, architecture.input_dim, "x1")
        a = x1.double()
        b = a if x2 is None else as_rows(x2, architecture.input_dim, "x2").to(a)
        source = architecture if self.is_auto or self.inducing else self.network()
        return architecture.across_tasks(source.covariance(a, b, setting)).to(x1.dtype)

    def check_own_weights(self, weights: Mapping[str, Tensor]) -> None:
        shape, given = self.shapes(self.network())["output_weight"], weights.get("output_weight")
        if given is not None and given.shape[-len(shape) :] != shape:
            raise ValueError(
                f"These draws of {self.name!r} belong to the basis that a runner chose for "
                "a layer of width 'auto' or none, which only its posterior holds. Use "
                "posterior.predict, or give the layer a width."
            )

    def check_marginal(self, plates: Plates, is_masked: bool) -> None:
        if self.num_groups is not None:
            raise ValueError(
                "marginal does not take groups. Observe Normal(f(x, group=index), noise) in a "
                "plate over the rows: run_svi and run_nuts integrate its weights out themselves."
            )
        if plates.row_plate is not None:
            raise ValueError(
                f"marginal couples all the rows, so it cannot be used inside the plate "
                f"{plates.row_plate.name!r}. Call it outside; put a plate of groups at dim=-2."
            )
        if is_masked:
            raise ValueError(
                "marginal couples all the rows, so no mask or scale can act on single ones. "
                "Drop the rows beforehand: f.marginal(x[keep], noise)."
            )
        if self.output_dim is not None:
            raise ValueError("marginal needs a layer with one output. Use one layer for each.")

    def check_marginal_size(self, plates: Plates, rows: int) -> None:
        entries = math.prod(plates.shape) * rows * sum(self.network().widths)
        check_matrix_size(entries, "marginal's matrix of rows by width", _USE_BATCHES)

    def fingerprint(self, varied: Sequence[str], fixed: Mapping[str, Tensor]) -> str:
        """Changes with anything that changes which function a draw of the sites stands for."""
        layout: Any = AUTO if self.is_auto else self.widths, self.output_dim, self.seed
        layout += (self.num_groups,) if self.num_groups else ()
        is_frozen = bool(self.freeze_hidden)
        if self.inducing:
            fixed = {**fixed, **{f"points/{p.index}": p.points for p in self.inducing.parts}}
        return fingerprint(*encode_network(self.architecture), layout, is_frozen, varied, fixed)

    def __str__(self) -> str:
        width: Any = self.widths[0] if len(self.widths) == 1 else list(self.widths)
        width = repr(self.width) if self.is_open else width
        if self.inducing:
            return f"{self.prior!r}, {' + '.join(map(str, self.inducing.widths))} inducing points"
        groups = f", num_groups={self.num_groups}" if self.num_groups else ""
        return f"{self.prior!r}, width={width}{groups}, freeze_hidden={self.freeze_hidden}"


@lru_cache(16)
def _network(
    basis: type[Basis],
    architecture: Architecture,
    widths: tuple[int, ...],
    seed: int,
    outputs: int | None,
) -> Network:
    """A model may build its layer anew in each run, and a trace must not see the frozen draw."""
    return Network(basis(architecture, widths, seed), outputs)


def repeated_site(site: str) -> RuntimeError:
    return RuntimeError(
        f"Multiple sample sites named {site!r}. Give each layer its own name=, and use "
        ".sample_function() to evaluate one layer on several inputs."
    )
