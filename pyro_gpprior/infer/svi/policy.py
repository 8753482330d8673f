"""Which guide is sound for a model and its amount of data. Nothing here runs the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...io.checkpoint import MOST_STEPS
from ...program.summary import ModelSummary
from . import strategies as guides
from .realnvp import AutoRealNVP, may_rest_on_a_conditional
from .strategies import ROWS_PER_WEIGHT, Strategy, listed

_FEW_STEPS = 600
_ON_ALL_ROWS = guides.Variational, guides.Laplace
_UNDER_A_FLOW = guides.FlowOverVariational, guides.FlowOverLaplace
_ON_BATCHES = guides.RunningVariational, guides.RunningLaplace


@dataclass(frozen=True)
class Request:
    """What the user asked of ``run_svi``. ``is_split`` if a step sees only some of the rows."""

    guide: Any = None
    beta: float = 1.0
    num_steps: int | None = None
    rows_per_step: int | None = None
    is_split: bool = False
    # A checkpoint's strategy, and whether it froze layers. Its release may have chosen otherwise.
    resumed: tuple[str, bool] | None = None
    # Whether the lengthscales start at their mode in the wide limit.
    has_start: bool = False


@dataclass(frozen=True)
class Choice:
    """The layers to freeze, and the strategies to try in turn. The last always serves."""

    frozen: Sequence[str]
    strategies: Sequence[Strategy]


def choose(summary: ModelSummary, request: Request) -> Choice:
    choice = (_our_guide if request.guide is None else _users_guide)(summary, request)
    keys, key = [one.key for one in choice.strategies], request.resumed and request.resumed[0]
    strategies = choice.strategies[keys.index(key) if key in keys else 0 :]
    steps = {"num_steps": request.num_steps} if request.num_steps else {}
    return Choice(choice.frozen, [replace(one, **steps) for one in strategies])  # type: ignore[arg-type]


def _our_guide(summary: ModelSummary, request: Request) -> Choice:
    layers, data_poor = summary.layers, _data_poor(summary)
    freezes = request.resumed is None or request.resumed[1]
    frozen = [name for name in data_poor if freezes and layers[name].may_freeze]
    summary, is_batched = summary.without_hidden(frozen), request.is_split or summary.is_subsampled
    linear = _linear(summary, data_poor)
    usual_steps = _usual_steps(summary, request)
    steps = usual_steps if is_batched else _FEW_STEPS

    strategies: list[Strategy] = []
    if linear and request.beta > 0:
        kinds, rate = (_ON_BATCHES, 0.02) if is_batched else (_ON_ALL_ROWS, 0.05)
        warnings = _about_minibatches(summary, linear, frozen, request) if is_batched else []
        caveats = _caveats(summary) if is_batched and request.has_start else []
        strategies += [
            k(steps, rate, warnings, caveats, layers=linear, beta=request.beta) for k in kinds
        ]

    is_full_rank = guides.gaussian_for(summary.num_latents) is guides.FullRank
    is_sound = is_full_rank or _has_many_rows(summary)
    unserved = [name for name in linear if name in data_poor or not is_sound]
    warnings = [
        f"No sound guide fits {listed(unserved)} on this little data: the model is too large for a "
        "Laplace approximation, couples its rows or is far from quadratic. A plain Gaussian guide "
        "is used, whose uncertainty can be far off. Lower the width, or use run_nuts."
    ] * bool(unserved)
    if not summary.num_latents:
        strategies.append(guides.MaximumLikelihood(steps, 0.05, warnings))
    elif is_full_rank:
        # With a marginal there are a few well-determined values, and a costly step.
        steps = steps if summary.has_marginal else usual_steps
        strategies.append(guides.FullRank(steps, 0.05, warnings, _caveats(summary)))
    else:
        strategies.append(guides.MeanField(usual_steps, 0.02, warnings, _caveats(summary)))
    return Choice(frozen, strategies)


def _users_guide(summary: ModelSummary, request: Request) -> Choice:
    warnings = []
    if data_poor := [name for name in _data_poor(summary) if name in summary.evaluated]:
        remedy = "Leave out guide= so that run_svi chooses one, or use run_nuts."
        warnings.append(_about_little_data(data_poor, remedy))
    if frozen := [n for n in _with_sampled_lengthscales(summary) if summary.layers[n].is_frozen]:
        warnings.append(
            f"This guide cannot let the output weights of {listed(frozen)} follow the "
            "lengthscales, whose posterior then comes out falsely narrow. Leave out guide= so that "
            "run_svi chooses one, or use marginal or run_nuts."
        )
    guide, many = request.guide, _has_many_rows(summary)
    strategies: list[Strategy] = []
    linear, is_batched = _linear(summary, data_poor), request.is_split or summary.is_subsampled
    if linear and request.beta > 0 and not is_batched and may_rest_on_a_conditional(guide):
        options: dict[str, Any] = {"layers": linear, "beta": request.beta, "guide": guide}
        # Freezing would empty the hidden sites, which stock Predictive expects of this guide.
        biased = [name for name in data_poor if summary.layers[name].learns_inputs]
        doubts = [
            f"There are fewer than {ROWS_PER_WEIGHT} observations a weight of {listed(biased)}, so "
            "over sampled hidden weights the lengthscales come out too short. Pass "
            "freeze_hidden=True, or use run_nuts."
        ] * bool(biased)
        strategies += [kind(_FEW_STEPS, 0.05, doubts, **options) for kind in _UNDER_A_FLOW]

    # A few latents are far from their start, in units of a narrow scale, and need long strides.
    is_small = guides.gaussian_for(summary.num_latents) is guides.FullRank
    rate = 0.05 if is_small and isinstance(guide, AutoRealNVP) else 0.02 if many else 0.01
    shared = _usual_steps(summary, request), rate, warnings, _caveats(summary)
    flow: dict[str, Any] = {"is_narrow": many and not is_small, "is_slow": many or is_small}
    return Choice((), [*strategies, guides.UsersGuide(*shared, guide=guide, **flow)])


def _linear(summary: ModelSummary, data_poor: Sequence[str]) -> list[str]:
    """The layers whose output weights are best integrated out."""
    return [n for n in summary.evaluated if n in data_poor or summary.layers[n].is_frozen]


def _data_poor(summary: ModelSummary) -> list[str]:
    """The layers with sampled hidden weights, if the data is too small to learn those."""
    sampled = {name: layer for name, layer in summary.layers.items() if not layer.is_frozen}
    size = sum(layer.num_latents for layer in sampled.values())
    return list(sampled) if summary.num_observations < ROWS_PER_WEIGHT * size else []


def _has_many_rows(summary: ModelSummary) -> bool:
    return summary.num_observations >= ROWS_PER_WEIGHT * summary.num_latents


def _usual_steps(summary: ModelSummary, request: Request) -> int:
    """Ten passes over the data, within limits."""
    passes = 10 * summary.num_observations / request.rows_per_step if request.rows_per_step else 0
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


def _about_minibatches(
    summary: ModelSummary, names: list[str], frozen: list[str], request: Request
) -> list[str]:
    if sampled := [n for n in names if not summary.layers[n].is_frozen and n not in frozen]:
        remedy = "Drop batch_size or freeze_hidden=False, or use run_nuts."
        return [_about_little_data(sampled, remedy)]
    learned = [name for name in names if summary.layers[name].learns_inputs]
    return [
        f"On minibatches, the posterior of the lengthscales of {listed(learned)} comes out too "
        "narrow and stays near its start. If it matters, drop batch_size."
    ] * bool(learned and not request.has_start)


def _about_little_data(layers: Sequence[str], remedy: str) -> str:
    return (
        f"There are fewer than {ROWS_PER_WEIGHT} observations a weight of {listed(layers)}. "
        f"On so little data, SVI over sampled hidden weights tends to ignore the data. {remedy}"
    )
