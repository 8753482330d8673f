"""What the Pyro and NumPyro layers share: their arguments, checked, and the networks they give."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .._util.checks import as_rows, check_count
from ..io.prior import fingerprint
from ..network.bases import Basis, SampledBasis
from ..network.frozen import FrozenBasis
from ..network.network import Network, split_width
from ..prior.codec import encode_network
from ..prior.learned import LearnedPrior, Width, architecture_of


class Design:
    def __init__(
        self,
        prior: LearnedPrior,
        width: Width,
        name: str,
        output_dim: int | None,
        freeze_hidden: bool | None,
        seed: int,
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
        self.prior, self.architecture = prior, architecture_of(prior)
        tasks = self.architecture.num_tasks
        self.output_dim = tasks if output_dim is None else check_count(output_dim, "output_dim")
        if tasks not in (None, self.output_dim):
            raise ValueError(
                f"The prior has {tasks} tasks, so output_dim cannot be {output_dim}. Leave it out."
            )
        self.widths = split_width(width, len(self.architecture.blocks))
        self.freeze_hidden, self.may_freeze = freeze_hidden, freeze_hidden is None
        self.seed = check_count(seed, "seed", minimum=0)
        self._networks: dict[type[Basis], Network] = {}

    def network(self, basis: type[Basis] | None = None) -> Network:
        """On a basis, by default the one that the user asked for."""
        basis = basis or (FrozenBasis if self.freeze_hidden else SampledBasis)
        if basis not in self._networks:
            features = basis(self.architecture, self.widths, self.seed)
            self._networks[basis] = Network(features, self.output_dim)
        return self._networks[basis]

    def covariance(self, x1: Any, x2: Any, hyperparameters: Mapping[str, Any]) -> Tensor:
        architecture = self.architecture
        setting = architecture.setting(architecture.single_values(hyperparameters))
        x1 = as_rows(x1, architecture.input_dim, "x1")
        a = x1.double()
        b = a if x2 is None else as_rows(x2, architecture.input_dim, "x2").to(a)
        return architecture.across_tasks(self.network().covariance(a, b, setting)).to(x1.dtype)

    def fingerprint(self, varied: Sequence[str], fixed: Mapping[str, Tensor]) -> str:
        """Changes with anything that changes which function a draw of the sites stands for."""
        layout, is_frozen = (self.widths, self.output_dim, self.seed), bool(self.freeze_hidden)
        return fingerprint(*encode_network(self.architecture), layout, is_frozen, varied, fixed)

    def __str__(self) -> str:
        width = self.widths[0] if len(self.widths) == 1 else list(self.widths)
        return f"{self.prior!r}, width={width}, freeze_hidden={self.freeze_hidden}"
