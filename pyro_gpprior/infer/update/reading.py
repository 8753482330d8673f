r"""A model with Gaussian noise, read as the mean :math:`m + \sum_c a_c f_c(x) + B \beta`.

Each :math:`f_c` is a channel of a layer's result, and :math:`\beta` the latents with Normal priors
that the mean is linear in. Runs on made-up values give the terms, and another run checks them.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution
from pyro.poutine.util import site_is_factor
from torch import Tensor
from torch.distributions import Independent, Normal
from torch.utils._pytree import tree_leaves, tree_map

from ..._util import limits
from ..._util.lockstep import in_lockstep
from ...latent.joint import Call
from ...network.draws import stretches
from ...nn.events import LayerEvaluated, LayerListener
from ...nn.tags import is_weight, role_of
from ...program.arguments import Arguments
from ...program.replay import Replay, Values
from ...program.sites import Run, Site, is_latent, is_observation, is_subsampled, log_density

X = ""
# Beside so large a probe, rounding does not notice the rest of the mean.
_LARGE = 2.0**24
# For fewer runs, vmap costs more than it saves.
_FEWEST_AT_ONCE = 5


def unsound(cause: str, remedy: str = "Fit all the rows again.") -> ValueError:
    return ValueError(f"update cannot take these rows: {cause}. {remedy}")


def check_size(size: int, what: str) -> None:
    """An update holds several copies of it."""
    limits.Limit(limits.MATRIX.most // 4).check(size, what, "Fit all the rows again.")


class Mismatch(Exception):
    """A draw is not as the terms of its set say. The message says how."""


class Reading(NamedTuple):
    """One run, or several along a first axis. ``weight`` is one over an observation's noise."""

    loc: Tensor
    target: Tensor
    weight: Tensor
    # For each result, its inputs and hyperparameters.
    calls: list[Values]
    # The means and the scales of the linear latents' priors, and the other densities.
    priors: Tensor
    densities: Tensor

    @property
    def residual(self) -> Tensor:
        return self.target - self.loc


class Terms(NamedTuple):
    """For some sets of draws, which each share the latents that are held."""

    results: list[Call]
    at_zero: Reading
    # (sets, channels and then linear values, observations).
    slopes: Tensor
    # (channels, observations): the row of the channel that each observation reads.
    rows: Tensor
    # (sets, draws or 1, observations), with the linear latents at their priors' means.
    residuals: Tensor


class Sets(NamedTuple):
    """``slots`` has each set's draws, and repeats the last where it is not ``filled``."""

    values: Values
    slots: Tensor
    filled: Tensor

    def take(self, index: Tensor | slice) -> "Sets":
        values = {name: value[index] for name, value in self.values.items()}
        return Sets(values, self.slots[index], self.filled[index])


@dataclass(frozen=True)
class Gaussian:
    """The model on one batch of rows. Call it with validation off."""

    replay: Replay
    data: Arguments
    linear: Sequence[str] = ()
    # The fit's weight of the prior against the likelihood.
    beta: float = 1.0

    @cached_property
    def example(self) -> Run:
        """With every channel at one."""
        return self.replay.run(self.data, 0, layers=_Channels(None))

    @cached_property
    def results(self) -> list[Call]:
        layers = self.example.layers
        assert isinstance(layers, _Channels)
        return layers.results

    @cached_property
    def shape(self) -> tuple[int, int]:
        return max(r.rows for r in self.results), sum(r.size for r in self.results)

    @cached_property
    def sizes(self) -> list[int]:
        return [self.replay.samples[name][0].numel() for name in self.linear]

    @cached_property
    def size(self) -> int:
        sites = self.example.where(is_observation).values()
        return sum(torch.as_tensor(site["value"]).numel() for site in sites)

    def with_linear_latents(self) -> "Gaussian":
        """Takes the largest first, as long as the mean stays linear in all that are taken."""
        sites = self.example.where(
            lambda site: is_latent(site) and not role_of(site) and _normal(site) is not None
        )
        found = self
        for name in sorted(sites, key=lambda name: -sites[name]["value"].numel()):
            trial = replace(self, linear=[*found.linear, name])
            found = trial if trial._is_linear_in_the_last() else found
        return found

    def terms(self, sets: Sets) -> Terms:
        """Raises :class:`Mismatch` unless they explain a plain run of the last draw."""
        channels, count = self.shape[1], sum(self.sizes)
        # No value at all, and then each channel and linear value alone.
        levels = _LARGE * torch.eye(channels + count + 1, dtype=torch.float64)[:, 1:]
        found = self._read_all(sets.values, len(sets.slots), levels)
        residual = found.residual
        slopes = (residual[:, :1] - residual[:, 1:]) / _LARGE
        at_zero = tree_map(lambda value: value[:, 0], found)
        own = tree_map(lambda value: value[-1], at_zero)
        draw, (values, linear) = int(sets.slots[-1, -1]), self._at_random()
        zero = self._read(draw, 0 * values, 0 * linear) if sets.values else own
        _check_the_rest(own, zero, other := self._read(draw, values, linear))
        for index in self._rows_read(sets, own.residual, slopes[-1, :channels]):
            read = values.to(slopes).T.gather(1, index), linear.to(slopes)[:, None] + 0 * index[:1]
            parts = slopes[-1] * torch.cat(read)
            if _agree(zero, other, parts.sum(0), parts.abs().sum(0)):
                break
        else:
            raise Mismatch("the mean is not linear in the layers' values, one row at a time")
        terms = Terms(self.results, at_zero, slopes, index, at_zero.residual[:, None])
        if not _agree(zero, own, 0.0, 1 / own.weight):  # Each draw has an offset of its own.
            residuals = self.of_draws(sets.slots.flatten()).residual
            terms = terms._replace(residuals=residuals.unflatten(0, sets.slots.shape))
        from_priors = at_zero.priors[:, None, 0] @ slopes[:, channels:]
        return terms._replace(residuals=terms.residuals - from_priors)

    def of_draws(self, draws: Tensor) -> Reading:
        """With no value in any channel or linear latent."""
        held = self.example.where(lambda site: is_latent(site) and not is_weight(site))
        values = {name: self.replay.samples[name][draws] for name in held}
        nothing = torch.zeros(1, self.shape[1] + sum(self.sizes), dtype=torch.float64)
        return tree_map(lambda value: value[:, 0], self._read_all(values, len(draws), nothing))

    def _rows_read(self, sets: Sets, at_zero: Tensor, slopes: Tensor) -> Iterator[Tensor]:
        """First a guess, and then what the last set shows if each row holds its own number."""
        rows, channels = self.shape
        if rows == self.size:
            yield torch.arange(rows, device=slopes.device).expand(channels, -1)
        last = {name: value[-1:] for name, value in sets.values.items()}
        levels = _LARGE * torch.eye(channels, channels + sum(self.sizes), dtype=torch.float64)
        numbered = self._read_all(last, 1, levels, numbers_rows=True).residual[0]
        ratios = (at_zero - numbered) / _LARGE / slopes
        yield (ratios - 1).nan_to_num(0, 0, 0).round().clamp(0, rows - 1).long()

    def _is_linear_in_the_last(self) -> bool:
        channels, linear = self._at_random()
        own = linear * (torch.arange(len(linear)) >= len(linear) - self.sizes[-1])
        zero, alone = (self._read(0, 0 * channels, factor * own) for factor in (0, 1))
        rest, both = (self._read(0, channels, linear - factor * own) for factor in (1, 3))
        effect = zero.residual - alone.residual
        is_linear = effect.any() and _agree(rest, both, -2 * effect, effect.abs())
        return bool(is_linear) and _same(zero[2:], alone[2:]) and _same(rest[2:], both[2:])

    def _at_random(self) -> tuple[Tensor, Tensor]:
        """Negative, since the large probes are positive. No two rows are nearly equal."""
        rows, linear = self.shape[0], torch.rand(sum(self.sizes)).double()
        channels = (torch.randperm(rows)[:, None] + torch.rand(self.shape).double() / 2) / rows
        return -0.5 - 2 * channels, -0.5 - 2 * linear

    def _read_all(
        self, values: Values, count: int, levels: Tensor, *, numbers_rows: bool = False
    ) -> Reading:
        """As ``(count, levels, ...)``."""
        (rows, channels), total = self.shape, count * len(levels)
        check_size(total * self.size, "The observations times the draws and linear terms")
        ramp = 1 + torch.arange(rows)[:, None] * numbers_rows
        given = {name: value.repeat_interleave(len(levels), 0) for name, value in values.items()}
        given[X] = levels.repeat(count, 1)

        def read(own: Values, _: Any = None) -> Reading:
            level = own.pop(X)
            return self._read(0, level[:channels] * ramp, level[channels:], own)

        found = None
        if total >= _FEWEST_AT_ONCE:
            with suppress(Exception):  # If the fault is the model's own, the loop will raise it.
                found = in_lockstep(read, given, total)
        if found is None:
            each = [read({k: v[index] for k, v in given.items()}) for index in range(total)]
            found = tree_map(lambda *ones: torch.stack(ones), *each)
        return tree_map(lambda value: value.unflatten(0, (count, len(levels))), found)

    def _read(
        self, draw: int, channels: Tensor, linear: Tensor, given: Values | None = None
    ) -> Reading:
        given, samples = dict(given or {}), self.replay.samples
        for name, part in zip(self.linear, linear.split(self.sizes or 1), strict=False):
            given[name] = part.reshape(samples[name].shape[1:]).to(samples[name])
        run = self.replay.run(self.data, draw, given, layers := _Channels(channels))
        by_site = ([one.flatten() for one in own] for own in observations(run).values())
        loc, target, weight = map(torch.cat, zip(*by_site, strict=True))
        calls = [{X: r.event.x, **r.event.setting.values} for r in layers.results]
        priors = [_prior(run.sites[name]).to(loc) for name in self.linear]
        others = run.where(lambda s: site_is_factor(s) or (is_latent(s) and not is_weight(s)))
        densities = [
            log_density(s).to(loc)[None] for k, s in others.items() if k not in self.linear
        ]
        return Reading(
            loc,
            target,
            weight / self.beta**0.5,
            calls,
            torch.cat([loc.new_zeros(2, 0), *priors], 1),
            torch.cat([loc[:0], *densities]),
        )


def observations(run: Run) -> dict[str, Sequence[Tensor]]:
    """Each observed site's mean, value and one over its noise, in float64 and in one shape."""
    found = {}
    for name, site in run.where(is_observation).items():
        if (fn := _normal(site)) is None:
            kind = type([*_unwrapped(site)][-1]).__name__
            raise unsound(f"it needs Gaussian noise, and the site {name!r} is {kind}")
        if is_subsampled(site):
            raise unsound("the model subsamples its own rows", "Write pyro.plate(name, len(x)).")
        value = torch.as_tensor(site["value"]).to(fn.loc.device)
        share = torch.as_tensor(site["scale"]) * (True if site["mask"] is None else site["mask"])
        if any(isinstance(one, dist.MaskedDistribution) for one in _unwrapped(site)):
            share = share * (site["fn"].log_prob(value) != 0)  # Its mask is private.
        share = share.to(value.device)[(..., *[None] * site["fn"].event_dim)] * ~value.isnan()
        parts = fn.loc, value.nan_to_num(), share.double().sqrt() / fn.scale
        found[name] = torch.broadcast_tensors(*(part.double() for part in parts))
    return found


class _Channels(LayerListener):
    """Gives the layers these ``(rows, channels)`` for results, or else ones."""

    def __init__(self, values: Tensor | None) -> None:
        super().__init__()
        self.values, self.results = values, list[Call]()

    def on_evaluated(self, event: LayerEvaluated) -> None:
        layer, x, parts = event.layer, event.x, []
        if x.requires_grad and torch.is_grad_enabled():
            raise unsound(f"the model takes a derivative of {layer.name!r}")
        plates = event.weights["output_weight"].shape[: -len(layer.shapes["output_weight"])]
        for part in range(len(layer.network.widths) if event.is_split else 1):
            start = sum(result.size for result in self.results)
            result = Call(event, part, plates, torch.broadcast_shapes(plates, x.shape[:-2]))
            ones = self.values is None
            values = torch.ones(result.rows, result.size) if ones else self.values[:, start:]  # type: ignore[index]
            parts.append(result.result(values[:, : result.size].to(x.device, x.dtype)))
            self.results.append(result)
        event.parts = parts
        super().on_evaluated(event)


def _unwrapped(site: Site) -> Iterator[Any]:
    yield (fn := site["fn"])
    while isinstance(fn, Independent | ExpandedDistribution | dist.MaskedDistribution):
        yield (fn := fn.base_dist)


def _normal(site: Site) -> Normal | None:
    *wrappers, fn = _unwrapped(site)
    is_masked = site["mask"] is not None or dist.MaskedDistribution in map(type, wrappers)
    is_plain = not is_masked and (torch.as_tensor(site["scale"]) == 1).all()
    is_normal = type(fn) in (Normal, dist.Normal, dist.NanMaskedNormal)
    return fn if is_normal and (site["is_observed"] or is_plain) else None


def _prior(site: Site) -> Tensor:
    fn = [*_unwrapped(site)][-1]
    return torch.stack([one.expand(site["value"].shape).flatten() for one in (fn.loc, fn.scale)])


def _check_the_rest(of_set: Reading, zero: Reading, other: Reading) -> None:
    """All but the mean must be the same for a draw's set, and for any values of its layers."""
    if not _same(zero.weight, other.weight):
        raise Mismatch("the noise depends on a layer")
    if not _same(zero.calls, other.calls):
        raise Mismatch("a layer's inputs or hyperparameters depend on another layer")
    if not _same(zero[-2:], other[-2:]):
        raise Mismatch("a factor, or a latent's prior, depends on a layer")
    if not _same((zero.calls, zero.priors), (of_set.calls, of_set.priors)):
        raise Mismatch("a layer's inputs or hyperparameters are random")


def _same(a: Any, b: Any) -> bool:
    pairs = zip(tree_leaves(a), tree_leaves(b), strict=True)
    return all(torch.allclose(one, other, rtol=1e-5, atol=1e-30) for one, other in pairs)


def _agree(before: Reading, after: Reading, effect: Tensor | float, scale: Tensor) -> bool:
    """Whether the mean moved by ``effect``, within a small share of ``scale`` and its rounding."""
    slack = 1e-3 * scale + 1e-6 * (before.loc.abs() + after.loc.abs())
    is_close = (before.residual - after.residual - effect).abs() <= slack
    return bool((is_close | (before.weight == 0)).all())


def sets_of(held: Mapping[str, Tensor], count: int) -> Sets:
    """The stretches of draws in which these latents stay the same."""
    sizes = stretches(held.values(), count)
    ends = sizes.cumsum(0)
    slots = (ends - sizes)[:, None] + torch.arange(int(sizes.max()))
    values = {name: value[ends - 1] for name, value in held.items()}
    return Sets(values, slots.minimum(ends[:, None] - 1), slots < ends[:, None])
