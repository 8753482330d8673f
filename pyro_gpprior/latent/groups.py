r"""What a Gaussian misses where a few skewed rows share one wide effect, as binary pairs do.

The marginal likelihood is the approximation's times :math:`E_q \prod_i p_i / t_i`. The rule takes
that expectation row by row. This takes it for each group's rows together, by Gauss-Hermite
quadrature about the group's own Gaussian: the adaptive quadrature of Pinheiro and Bates (1995), as
one cluster in the expansion of Paquet, Winther and Opper (2009).
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..gaussian.blocks import Blocks
from ..gaussian.solver import times
from ..gaussian.weight_space import Factor
from .marginal import Solution
from .model import LatentModel
from .rules import matches_moments, quadrature
from .terms import Terms

# By the weights of a group, the nodes along each.
_ORDERS = {1: 24, 2: 9, 3: 5}


@dataclass(frozen=True)
class GroupQuadrature:
    """``terms`` has the one term whose levels make the groups."""

    terms: Terms

    @classmethod
    def of(cls, whole: Terms) -> "GroupQuadrature | None":
        """For the term with the most groups of several rows, if each has few weights."""
        model, found = whole.model, []
        for term, (name, shape) in enumerate(whole.shapes.items()):
            if (
                term in whole.levels
                and shape[0] > 1
                and not (model.is_conjugate or model.is_factorised)
            ):
                blocks = Blocks.of([shape], {0: whole.levels[term]}, model.structure.device)
                if blocks.own in _ORDERS and 1 < blocks.count < model.shape[0]:
                    sources = [s for s, one in enumerate(model.structure.names) if one == name]
                    found.append(Terms(model, whole.networks, blocks, sources))
        found = [terms for terms in found if terms.pattern.parts]
        return cls(max(found, key=lambda terms: terms.blocks.count)) if found else None

    @torch.no_grad()
    def __call__(self, solution: Solution) -> Tensor:
        """The correction of each log marginal likelihood. All other weights stay at their mean."""
        model, blocks, conditional = self.terms.model, self.terms.blocks, solution.conditional
        design = self.terms.design(solution.point)
        pseudo = conditional.pseudo
        mean = conditional.mean
        points, masses = (one.to(mean) for one in quadrature(blocks.own, _ORDERS[blocks.own]))
        white = points.T[blocks.place % blocks.own].expand(len(mean), -1, -1)
        steps = design.times(Factor(blocks, design.gram(pseudo.precision)).deviations(white))
        tilts = log_ratios(model, solution, steps.movedim(-1, 1))
        groups = torch.stack(
            [blocks.place[p.weights[p.rows.index, 0]] for p in design.pattern.parts]
        )
        groups = (groups.amin(0) // blocks.own).expand_as(tilts)
        together = tilts.new_zeros(*tilts.shape[:2], blocks.count).scatter_add(2, groups, tilts)
        log_masses = masses.log()[:, None]
        apart = (tilts + log_masses).logsumexp(1) if matches_moments(model) else masses @ tilts
        return (
            ((together + log_masses).logsumexp(1).sum(1) - apart.sum(1)).nan_to_num(0, 0, 0).cpu()
        )


def log_ratios(model: LatentModel, solution: Solution, steps: Tensor) -> Tensor:
    r""":math:`\log p_i / t_i` + c, at ``(batch, nodes, rows, channels)`` from the mean."""
    pseudo, mean = solution.conditional.pseudo, solution.conditional.mean
    slopes = pseudo.gradient(mean)[:, None] - times(pseudo.precision[:, None], steps) / 2
    found = model.log_likelihoods(solution.point, mean[:, None] + steps) - (slopes * steps).sum(-1)
    return found.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
