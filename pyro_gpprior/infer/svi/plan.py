"""The guide of a fit by stochastic gradients, and how to train it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pyro import poutine
from pyro.infer.autoguide import AutoDiagonalNormal, AutoMultivariateNormal
from pyro.infer.autoguide.initialization import init_to_value

from ...io.checkpoint import MOST_STEPS
from ...network.bases import HIDDEN_SITES
from ...network.frozen import FrozenBasis
from ...nn.events import Layer, UseBases
from ...program.start import with_far_locations_moved
from ...program.summary import ModelSummary, Program
from ..data.feed import Feed
from . import realnvp
from .beneath import recipe_for
from .conditional import ConditionalGuide
from .realnvp import NARROW_START, WIDE_START, AutoRealNVP

# With fewer observations for each weight, a guide over sampled hidden weights ignores the data.
ROWS_PER_WEIGHT = 20
_MOST_FOR_FULL_RANK, _FEW_STEPS = 64, 600
REMEDY_FOR_DISCRETE = "Sum it out, for example with MixtureSameFamily, or pass a guide."
_CONDITIONAL = "the output weights integrated out"


@dataclass(frozen=True)
class Plan:
    """A checkpoint knows the guide by ``key``, which therefore never changes.

    ``warnings`` are given at once, and ``caveats`` by the posterior's summary.
    """

    program: Program
    guide: Any
    key: str
    title: str
    num_steps: int
    learning_rate: float
    warnings: Sequence[str] = ()
    caveats: Sequence[str] = ()
    # The layers that the program has frozen, as they were.
    frozen: Sequence[Layer] = ()
    # The user's flow, if the guide is the conditional one beneath it.
    flow: AutoRealNVP | None = None
    # The flows whose couplings need a far lower learning rate.
    slow: Sequence[AutoRealNVP] = ()

    @classmethod
    def of_ours(cls, program: Program, feed: Feed, beta: float) -> "Plan":
        """A Gaussian, with the output weights beneath it if a step sees all the rows."""
        poor = data_poor(program.summary)
        program, frozen = with_frozen(program, poor)
        program.run.check_continuous(REMEDY_FOR_DISCRETE)
        program = with_far_locations_moved(program)
        summary, steps = program.summary, _usual_steps(program.summary, feed)
        is_batched, linear = feed.is_split or summary.is_subsampled, _linear(program.summary, poor)
        if not is_batched and (guide := ConditionalGuide.attempt(program, linear, beta)):
            if size := summary.num_latents - guide.size:
                guide.others = _gaussian(program, list(guide.sites), size)
            return cls(
                program,
                guide,
                "laplace",
                f"a Gaussian, and {_CONDITIONAL}",
                _FEW_STEPS,
                0.05,
                frozen=frozen,
            )
        if not summary.num_latents:
            steps = steps if is_batched else _FEW_STEPS
            names = "maximum_likelihood", "maximum likelihood"
            return cls(program, _no_latents, *names, steps, 0.05, frozen=frozen)
        guide = _gaussian(program, [], summary.num_latents)
        is_sound = summary.num_latents <= _MOST_FOR_FULL_RANK or _has_many_rows(summary)
        warnings = []
        if unserved := [name for name in linear if name in poor or not is_sound]:
            warnings.append(
                f"A plain Gaussian guide covers the weights of {listed(unserved)}. On this little "
                "data, its uncertainty can be far off. Leave the method to run_svi, or use "
                "run_nuts."
            )
        rest = warnings, _caveats(summary), frozen
        if summary.num_latents > _MOST_FOR_FULL_RANK:
            return cls(program, guide, "mean_field", "a mean-field Gaussian", steps, 0.02, *rest)
        # With a marginal there are a few well-determined values, and a costly step.
        steps = _FEW_STEPS if summary.has_marginal and not is_batched else steps
        return cls(program, guide, "full_rank", "a full-rank Gaussian", steps, 0.05, *rest)

    @classmethod
    def of_users(cls, program: Program, feed: Feed, beta: float, guide: Any) -> "Plan":
        summary, poor = program.summary, data_poor(program.summary)
        if not (feed.is_split or summary.is_subsampled) and (
            plan := _under_a_flow(program, beta, guide)
        ):
            return plan
        warnings = []
        if ignoring := [name for name in poor if name in summary.evaluated]:
            warnings.append(
                f"There are fewer than {ROWS_PER_WEIGHT} observations a weight of "
                f"{listed(ignoring)}. On so little data, SVI over sampled hidden weights tends to "
                "ignore the data. Leave out guide= so that run_svi chooses one, or use run_nuts."
            )
        if frozen := [
            n for n in _with_sampled_lengthscales(summary) if summary.layers[n].is_frozen
        ]:
            warnings.append(
                f"This guide cannot let the output weights of {listed(frozen)} follow the "
                "lengthscales, whose posterior then comes out falsely narrow. Leave out guide= "
                "so that run_svi chooses one, or use marginal or run_nuts."
            )
        # A few latents are far from their start, in units of a narrow scale, and need long strides.
        is_small, many = summary.num_latents <= _MOST_FOR_FULL_RANK, _has_many_rows(summary)
        rate = 0.05 if is_small and isinstance(guide, AutoRealNVP) else 0.02 if many else 0.01
        for flow in (flows := realnvp.flows_in(guide)):
            realnvp.stand_alone(flow)
            if many and not is_small:
                realnvp.start_narrow(flow)
        name, steps = getattr(guide, "__name__", type(guide).__name__), _usual_steps(summary, feed)
        plan = cls(program, guide, name, name, steps, rate, warnings, _caveats(summary))
        return replace(plan, slow=flows if many or is_small else ())

    @property
    def description(self) -> str:
        return self.title + about_frozen(self.frozen)

    def guided(self, *args: Any, **kwargs: Any) -> Any:
        """The model, run on a draw of the guide."""
        with poutine.block():
            trace = poutine.trace(self.guide).get_trace(*args, **kwargs)
        return poutine.replay(self.program.model, trace=trace)(*args, **kwargs)


def data_poor(summary: ModelSummary, repeats: float = 1.0) -> list[str]:
    """The layers with sampled hidden weights, if the data is too small to learn those."""
    sampled = {name: layer for name, layer in summary.layers.items() if not layer.is_frozen}
    size = sum(layer.num_latents for layer in sampled.values())
    return list(sampled) if repeats * summary.num_observations < ROWS_PER_WEIGHT * size else []


def with_frozen(program: Program, names: Sequence[str]) -> tuple[Program, list[Layer]]:
    """With those of these layers frozen that the user has left open, and those as they were."""
    layers = program.run.layers
    if not (frozen := [layers.used[k] for k in names if program.summary.layers[k].may_freeze]):
        return program, []
    asking, chosen = [layer for layer in layers.drawn if layer.may_freeze], [a.name for a in frozen]
    own = [layer.own_name for layer in asking]
    skipped = {
        (own[i], own[:i].count(own[i])) for i, a in enumerate(asking) if a.name not in chosen
    }
    bases = UseBases({layer.own_name: FrozenBasis for layer in frozen}, skipped)
    return Program.start(bases(program.model), program.data, program.starts), frozen


def hidden_sites(frozen: Sequence[Layer]) -> list[str]:
    return [name for layer in frozen for name in layer.site_names(HIDDEN_SITES)]


def about_frozen(frozen: Sequence[Layer]) -> str:
    """To follow the name of a method."""
    names = listed([layer.name for layer in frozen])
    return names and f", with the hidden layer of {names} frozen"


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))


def _under_a_flow(program: Program, beta: float, flow: Any) -> Plan | None:
    summary, poor = program.summary, data_poor(program.summary)
    linear = _linear(summary, poor)
    if not realnvp.may_rest_on_a_conditional(flow) or not (
        recipe := recipe_for(program, linear, beta)
    ):
        return None
    if (guide := ConditionalGuide.attempt(program, linear, beta)) is None:
        return None
    realnvp.rest_on(flow, guide, recipe)
    warnings = []
    # Freezing would empty the hidden sites, which stock Predictive expects of this guide.
    if biased := [name for name in poor if summary.layers[name].learns_inputs]:
        warnings.append(
            f"There are fewer than {ROWS_PER_WEIGHT} observations a weight of {listed(biased)}, so "
            "over sampled hidden weights the lengthscales come out too short. Pass "
            "freeze_hidden=True, or use run_nuts."
        )
    title = f"AutoRealNVP, and {_CONDITIONAL}"
    return Plan(
        program,
        guide,
        "flow_over_laplace",
        title,
        _FEW_STEPS,
        0.05,
        warnings,
        flow=flow,
        slow=[flow],
    )


def _gaussian(program: Program, hidden: list[str], size: int) -> Any:
    """For the ``size`` latent values that are not among the ``hidden`` sites."""
    model = poutine.block(program.model, hide=hidden) if hidden else program.model
    start = init_to_value(values={k: site["value"] for k, site in program.run.latents.items()})
    if size <= _MOST_FOR_FULL_RANK:
        return AutoMultivariateNormal(model, start, 0.05)
    is_narrow = program.summary.num_observations >= ROWS_PER_WEIGHT * size
    return AutoDiagonalNormal(model, start, NARROW_START if is_narrow else WIDE_START)


def _linear(summary: ModelSummary, poor: Sequence[str]) -> list[str]:
    """The layers whose output weights are best integrated out."""
    return [name for name in summary.evaluated if name in poor or summary.layers[name].is_frozen]


def _has_many_rows(summary: ModelSummary) -> bool:
    return summary.num_observations >= ROWS_PER_WEIGHT * summary.num_latents


def _usual_steps(summary: ModelSummary, feed: Feed) -> int:
    """Ten passes over the data, within limits."""
    passes = 10 * summary.num_observations / feed.rows_per_step if feed.rows_per_step else 0
    return int(min(max(passes, 2000), MOST_STEPS))


def _with_sampled_lengthscales(summary: ModelSummary) -> list[str]:
    """The layers, not marginalised, whose inputs a latent may rescale."""
    names = summary.evaluated if summary.num_latents > summary.num_weights else ()
    return [name for name in names if summary.layers[name].samples_inputs]


def _caveats(summary: ModelSummary) -> list[str]:
    return [
        f"The spread of the lengthscales of {name!r} is too narrow, because the guide does not let "
        "the weights follow them. Predictions do not need it. To infer the lengthscales "
        "themselves, use marginal or run_nuts on some of the rows."
        for name in _with_sampled_lengthscales(summary)
    ]


def _no_latents(*args: Any, **kwargs: Any) -> dict[str, Any]:
    return {}
