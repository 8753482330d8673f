"""From a guide, as it stands, to a ``Posterior``."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..._util.random import seeded
from ...program.arguments import Arguments, Key, Model
from ...program.likelihood import likelihood_terms
from ...program.parameters import FittedGuide, KeepOwnValues, leaf_of, whole_value
from ...program.sites import Run, Site, hidden_sites
from ..posterior import Posterior
from ..record import Record, make_record, stack
from .choice import Plan
from .conditional import ConditionalLaplace
from .feed import Feed
from .objective import guided

_DRAW_STREAM = 2**19
_VALIDATION_DRAWS = 8
_VALIDATION_ROWS_AT_ONCE = 65_536


@dataclass(frozen=True)
class Result:
    """``model`` is the user's own, and ``run`` is its first run."""

    model: Model
    feed: Feed
    plan: Plan
    run: Run
    row_args: Sequence[Key] | None
    seed: int

    def posterior(self, num_samples: int, disable_progbar: bool, **history: Any) -> Posterior:
        guide = self.plan.guide
        if isinstance(guide, ConditionalLaplace):
            with seeded(self.seed, _DRAW_STREAM + 1):
                guide.finish()
        record = self._record(num_samples, disable_progbar)
        with torch.no_grad():
            own = Run.of(guide, self.feed.example).params
        params = record.params | {name: whole_value(site) for name, site in own.items()}
        record = dataclasses.replace(
            record,
            params=record.params if isinstance(guide, nn.Module) else params,
            caveats=list(self.plan.caveats),
            **history,
        )
        return Posterior(self.model, record, self.feed.data, self._standalone_guide(own, params))

    def held_out_loss(self, rows: Arguments) -> Tensor:
        """Each observation's negative log predictive density, on the same few draws each time."""
        record = self._record(_VALIDATION_DRAWS, disable_progbar=True)
        posterior = Posterior(self.model, record)
        sites = [name for name in likelihood_terms(self.run) if name not in record.held]
        if not sites:
            raise ValueError("validation needs a model with obs= or a factor for each row.")
        options: dict[str, Any] = {
            "model_kwargs": rows.kwargs,
            "batch_size": _VALIDATION_ROWS_AT_ONCE if self.feed.batches else None,
            "disable_progbar": True,
        }
        parts = [posterior.log_predictive(*rows.args, sites=[site], **options) for site in sites]
        return -torch.cat([part.flatten() for part in parts]).double()

    @torch.no_grad()
    def _record(self, count: int, disable_progbar: bool) -> Record:
        plan, feed = self.plan, self.feed
        with seeded(self.seed, _DRAW_STREAM):
            used = Run.of(guided(plan), feed.example)
            draws = []
            for _ in tqdm(range(count), "Drawing", disable=disable_progbar, leave=False, delay=1):
                sites = Run.of(plan.guide, feed.example).sites
                draws.append({name: sites[name]["value"].clone() for name in used.latents})
            empty: dict[str, Tensor] = {n: torch.empty(count, 0) for n in hidden_sites(plan.frozen)}
            return make_record(
                self.model,
                feed.data or feed.shown,
                feed.shown,
                self.run,
                stack(draws) | empty,
                count,
                {name: whole_value(site) for name, site in used.params.items()},
                f"SVI with {plan.description}",
                disable_progbar,
                self.row_args,
            )

    def _standalone_guide(self, own: Mapping[str, Site], params: dict[str, Tensor]) -> Any:
        """A guide that still works once the private store is gone and the model is as it was."""
        plan, guide = self.plan, self.plan.guide
        if plan.frozen or isinstance(guide, ConditionalLaplace) or not isinstance(guide, nn.Module):
            return FittedGuide(guide, params, hidden_sites(plan.frozen), plan.description)
        guide.register_forward_pre_hook(KeepOwnValues({k: leaf_of(s) for k, s in own.items()}))
        return guide
