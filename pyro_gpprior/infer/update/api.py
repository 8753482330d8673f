"""From a fit and further rows to the fit that has seen them too."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..._util import limits
from ..._util.progress import progress
from ...gaussian.covariance import Covariance
from ...gaussian.weights import Quadratic
from ...io.posterior import Fit
from ...network.arrow import GroupedRows
from ...network.chosen import Chosen, described
from ...nn.tags import is_weight
from ...program.arguments import Arguments
from ...program.left_out import Signature
from ...program.replay import Replay, Values
from ...program.sites import Run
from ..record import LARGEST_TRACE, TRACKED_ROWS
from .layout import Layout
from .reading import Gaussian, Mismatch, Sets, Terms, observations, sets_of, unsound
from .seen import Seen, Solved, joined, with_categories

_VALUES_AT_ONCE, _MOST_VALUES_KEPT, _ROWS_AT_ONCE = 2**22, 2**25, 128
_SETS_TRIED = 64
# Draws whose noise varies by this share have much the same Gaussian of the weights.
_LITTLE = 0.05
# Of a row's variance over its noise's. Beyond it, a covariance loses too many digits.
_MOST_SIGNAL = 1e10
_UPDATED = "; updated to"


def updated(
    fit: Fit,
    seen: Seen,
    replay: Replay,
    signature: Signature,
    data: Arguments,
    check: Callable[[Run], object],
    quiet: bool,
) -> tuple[Fit, Seen]:
    """Call it seeded, and with validation off. ``check`` gets a run on the new rows."""
    _check_fit(fit, seen)
    seen.check_unchanged()
    fit = with_categories(fit, data, signature)
    old, new = (Gaussian(replay, one, beta=fit.beta) for one in (seen.batches[-1], data))
    check(new.example)
    if unknown := new.example.latents.keys() - fit.samples.keys():
        raise unsound(f"the posterior has no draws of {sorted(unknown)}")
    for name, (loc, _, weight) in observations(new.example).items():
        if not ((loc + weight).isfinite() & (weight >= 0)).all():
            raise ValueError(f"The site {name!r} needs a finite mean and a positive noise.")
    if not new.results:
        raise unsound("the model evaluates no layer on them, and all else is held")
    batches = [*seen.batches[:-1], *joined(old, new, signature)]
    first = old if len(seen.batches) == 1 else replace(old, data=batches[0])
    update = _Update(fit, seen.solved, first, new, batches, quiet)
    for sets in update.ways_to_share():
        try:
            return update.result(sets)
        except Mismatch as mismatch:
            cause = str(mismatch)
    raise unsound(cause)


def check_are_the_rows(fit: Fit, data: Arguments) -> None:
    """The skeleton of a fit on many rows has only some of them."""
    shown = len(Arguments.from_skeleton(fit.skeleton, "cpu").inputs)
    given, rows = len(data.inputs), fit.rows or shown
    if rows and given != rows and not (given > rows == TRACKED_ROWS and not fit.rows):
        raise ValueError(
            f"The posterior has seen {rows:,} rows, but these arguments have {given:,}. Pass all "
            "the rows of its fit and of any updates, or no arguments."
        )


def _check_fit(fit: Fit, seen: Seen) -> None:
    if not seen.batches:
        raise unsound(
            "it needs the earlier ones, which a posterior lacks if it was loaded, or fitted from a "
            "DataLoader or on several ranks",
            "Give it all of them, as in Posterior.load(path, model, x, y). If the model is defined "
            "at a module's top level, you can also pickle a posterior instead of saving it.",
        )
    if fit.local_latents:
        raise unsound(f"the latents {fit.local_latents} have a value for each training row")
    if not fit.beta:
        raise unsound("the fit had beta=0, and so no prior")


@dataclass
class _Update:
    fit: Fit
    solved: Solved | None
    # The model on the fit's own rows, and on the new ones.
    first: Gaussian
    new: Gaussian
    batches: Sequence[Arguments]
    quiet: bool

    def __post_init__(self) -> None:
        linear = self.solved.linear if self.solved else None
        if linear is None:
            linear = self.first.with_linear_latents().linear
            self.solved = None if linear else self.solved
        if linear:
            self.first, self.new = (replace(one, linear=linear) for one in (self.first, self.new))
        self.layout = Layout.of(self.first, self.solved.networks if self.solved else {})
        self.rows = sum(len(batch.inputs) for batch in self.batches)

    def ways_to_share(self) -> list[Sets]:
        """A fit at the mode has one Gaussian for all its draws, whatever their noise."""
        fit, linear = self.fit, self.new.linear
        sites = self.first.example.latents.items()
        held = {k: fit.samples[k] for k, site in sites if not is_weight(site) and k not in linear}
        apart = sets_of(held, fit.num_draws)
        is_solved = self.solved is not None and len(self.solved.covariance.root) == len(apart.slots)
        if (
            len(apart.slots) == 1
            or is_solved
            or not all(map(torch.is_floating_point, held.values()))
        ):
            return [apart]
        if not any(basis.held for basis in self.first.replay.bases.values()):
            noise = self.new.of_draws(self._some(fit.num_draws)).weight.log()
            if (noise.std(0) > _LITTLE).any():
                return [apart]
        centre = {name: v.double().mean(0, keepdim=True).to(v) for name, v in held.items()}
        return [sets_of({}, fit.num_draws)._replace(values=centre), apart]

    def result(self, sets: Sets) -> tuple[Fit, Seen]:
        count, old, fit = len(sets.slots), self.layout, self.fit
        known = self.solved.covariance if self.solved else None
        is_known = known and len(known.root) == count and count * self.new.size < _VALUES_AT_ONCE
        terms = self.new.terms(sets if is_known else sets.take(self._some(count)))
        layout, moved = old.grown(terms, self.rows, fit.num_draws), None
        if known and is_known:
            with suppress(torch.linalg.LinAlgError):
                moved = self._moved(sets, terms, layout, known)
        vectors, covariance = moved or self._drawn(sets, layout)
        samples = dict(fit.samples)
        *parts, linear = vectors.split(list(layout.sizes.values()), 1)
        for (name, own), part in zip(layout.layers.items(), parts, strict=True):
            samples |= own.write(part, old.layers[name], fit.samples)
        for name, part in zip(self.new.linear, linear.split(self.new.sizes or 1, 1), strict=False):
            samples[name] = part.reshape(samples[name].shape).to(samples[name]).clone()
        bases = {name: own.chosen for name, own in layout.layers.items() if own.chosen}
        networks = {name: own.network for name, own in layout.layers.items()}
        solved = Solved(covariance, networks, self.new.linear) if covariance else None
        return self._fit(samples, bases, list(sets.values)), Seen(self.batches, solved)

    def _some(self, count: int) -> Tensor:
        most = min(count, _SETS_TRIED, _VALUES_AT_ONCE // self.new.size + 2)
        return torch.linspace(0, count - 1, most).round().long()

    def _fit(self, samples: Values, bases: dict[str, Chosen], held: list[str]) -> Fit:
        method = self.fit.method.partition(_UPDATED)[0]
        method = method.replace(described(self.first.replay.bases), described(bases), 1)
        return replace(
            self.fit,
            samples=samples,
            tracked={},
            method=f"{method}{_UPDATED} {self.rows:,} rows" + f", holding {held}" * bool(held),
            bases={name: basis.tensors() for name, basis in bases.items()},
            rows=self.rows,
        )

    def _moved(
        self, sets: Sets, terms: Terms, layout: Layout, covariance: Covariance
    ) -> tuple[Tensor, Covariance]:
        """The draws given the new rows too, at a cost that the earlier ones do not add to."""
        samples, like = self.fit.samples, covariance.root
        parts = [own.read(samples) for own in self.layout.layers.values()]
        parts += [samples[name].reshape(self.fit.num_draws, -1) for name in self.new.linear]
        places, old = self.layout.places_in(layout).to(like.device), torch.cat(parts, 1)
        if layout.size > len(places):
            is_new = places.new_ones(layout.size).index_fill(0, places, 0).bool()
            fresh = old.new_empty(len(old), int(is_new.sum())).normal_()
            old = torch.cat([old, fresh], 1)[
                :, torch.cat([places, is_new.nonzero()[:, 0]]).argsort()
            ]
        draws = (old[None] if len(sets.slots) == 1 else old[sets.slots]).double()
        mean, scale = terms.at_zero.priors[:, None].unbind(2)
        linear = draws[..., layout.size - layout.num_linear :].sub_(mean).div_(scale)
        covariance = covariance.grown(places, layout.size)
        for part in _slices(self.new.size, _ROWS_AT_ONCE):
            if (design := layout.design(terms, part)[0]).square().sum(-1).max() > _MOST_SIGNAL:
                raise torch.linalg.LinAlgError
            targets = terms.residuals[..., part] * terms.at_zero.weight[:, None, part]
            covariance = covariance.observe(design, targets, draws)
        linear.mul_(scale).add_(mean)
        return draws[0] if len(draws) == 1 else draws[sets.filled], covariance

    @cached_property
    def _models(self) -> list[Gaussian]:
        return [replace(self.new, data=batch) for batch in self.batches]

    def _drawn(self, sets: Sets, layout: Layout) -> tuple[Tensor, Covariance | None]:
        """New draws given all the rows, and their covariance if it is worth keeping."""
        count, size, arrow = len(sets.slots), layout.size, layout.arrow
        limits.MATRIX.check(arrow.entries, "The size of the weights' precision", "Fit them again.")
        probes = 1 + self.new.shape[1] + layout.num_linear
        largest = max(max(m.size * probes, m.data.inputs.numel()) for m in self._models)
        at_once = 1 if layout.blocked else _VALUES_AT_ONCE // max(largest, 16 * arrow.entries) + 1
        keeps = not layout.blocked and (count == 1 or count * size**2 <= _MOST_VALUES_KEPT)
        like = self.fit.samples[next(iter(layout.layers.values())).sites[0]]
        dtype = torch.float64 if layout.num_linear and not layout.blocked else like.dtype
        vectors, roots = like.new_empty(self.fit.num_draws, size, dtype=dtype), []
        blocks = _slices(count, at_once)
        for block in progress(blocks, desc="Updating", leave=False, quiet=self.quiet, delay=2):
            own = sets.take(block)
            posterior, shifts, priors = self._posterior(own, layout)
            means = posterior.solve(shifts).expand(*shifts.shape[:-1], own.slots.shape[1])
            for some in _slices(own.slots.shape[1], _VALUES_AT_ONCE // means[..., 0].numel() + 1):
                mean = means[..., some]
                draws = (mean + posterior.deviations(torch.randn_like(mean))).mT
                draws = draws.reshape(len(own.slots), -1, size)
                draws[..., size - layout.num_linear :].mul_(priors[:, 1:]).add_(priors[:, :1])
                filled = own.filled[:, some]
                vectors[own.slots[:, some][filled]] = draws[filled].to(vectors)
            roots += [posterior.root] if keeps else []
        return vectors, Covariance.of(torch.cat(roots)) if keeps else None

    def _posterior(self, sets: Sets, layout: Layout) -> tuple[Quadratic, Tensor, Tensor]:
        """With a column of shifts for each draw or for all, and the linear latents' priors."""
        arrow, total = layout.arrow, sum(model.size for model in self._models)
        # Each part has a block for every group, which its own rows must outweigh.
        rows = max(_VALUES_AT_ONCE // (len(sets.slots) * arrow.columns), 4 * arrow.count, 512)
        precision = shifts = torch.zeros(())
        for model in self._models:
            terms = model.terms(sets)
            for part in _slices(model.size, rows):
                design, index = layout.design(terms, part)
                targets = (terms.residuals[..., part] * terms.at_zero.weight[:, None, part]).mT
                # As on constant targets, the noise may be too small to factor.
                share = (LARGEST_TRACE / total / design.square().sum(-1, True)).clamp_max(1).sqrt()
                design, targets = design * share, targets * share
                if layout.blocked:
                    grouped = GroupedRows(arrow, design[0, :, None], index)
                    own: Quadratic = grouped.quadratic(design.new_ones(1, 1, 1), targets[0, :, :1])
                    shift = grouped.pulled_back(targets[0, :, None])
                else:
                    own = Quadratic(design.mT @ design, (shift := design.mT @ targets)[..., 0])
                precision, shifts = precision + own.precision, shifts + shift
        return own.like(precision, shifts[..., 0]), shifts, terms.at_zero.priors


def _slices(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]
