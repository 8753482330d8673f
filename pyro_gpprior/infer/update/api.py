"""From a fit and further rows to the fit that has seen them too.

Given the held latents, the layers' weights and the user's Gaussian latents are those of a Bayesian
linear regression. If their covariance is at hand, Matheron's rule moves each draw (Wilson et al.
2021, "Pathwise conditioning of Gaussian processes"). Otherwise all the rows are solved for again.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..._util import limits
from ..._util.progress import progress
from ...gaussian.covariance import Covariance
from ...gaussian.weight_space import Factor
from ...io.posterior import Fit
from ...latent import rules
from ...latent.joint import Unsuited
from ...latent.model import LatentModel, Point
from ...latent.terms import Terms, blocks_for_all
from ...network.chosen import Chosen, described
from ...network.draws import stretches
from ...network.network import Network
from ...program.arguments import Arguments, Model
from ...program.identity import difference
from ...program.left_out import Signature
from ...program.replay import Replay, Values
from ...program.sites import Run
from .. import budget
from ..nested.anchors import terms_on
from ..nested.local import Local
from ..nested.mirrors import mirrors
from ..record import LARGEST_TRACE, Solved
from ..tracked import TRACKED_ROWS
from .fitted import Fitted, fitted_weights, thetas_of, weight_sites
from .growth import WITHOUT_GAPS, with_anchors, with_groups
from .reading import checked, conjugate_model, observations, unsound
from .seen import Seen, joined, with_categories

_MOST_VALUES_KEPT, _ROWS_AT_ONCE, _SETS_TRIED = 2**25, 128, 64
# Draws whose noise varies by this share have much the same Gaussian of the weights.
_LITTLE = 0.05
# Of a row's variance over its noise's. Beyond it, a covariance loses too many digits.
_MOST_SIGNAL = 1e10
# Beside so large a probe, rounding does not notice an effect's prior mean.
_LARGE = 2.0**24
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
    fit, solved = with_categories(fit, data, signature), seen.solved
    old, new = Fitted(replay, seen.batches[-1]), Fitted(replay, data)
    check(new.example)
    if unknown := new.example.latents.keys() - fit.samples.keys():
        raise unsound(f"the posterior has no draws of {sorted(unknown)}")
    for name, (loc, _, weight) in observations(new.example).items():
        if not ((loc + weight).isfinite() & (weight >= 0)).all():
            raise ValueError(f"The site {name!r} needs a finite mean and a positive noise.")
    if not new.example.layers.evaluated:
        raise unsound("the model evaluates no layer on them, and all else is held")
    batches = [*seen.batches[:-1], *joined(old, new, signature)]
    grown = with_groups(new)
    first = Fitted(grown, seen.batches[0]) if seen.batches[1:] or grown is not replay else old
    try:
        model = conjugate_model(first, new, fit.beta, solved.effects if solved else None)
        networks, effects = solved.networks if solved else first.networks, model.joint.effects
        is_known = solved and list(solved.effects) == [k for k in effects if k in new.example.sites]
        known = solved.covariance if solved and is_known and grown is replay else None
        return _Update(fit, model, batches, replay.bases, known, quiet).result(networks)
    except Unsuited as error:
        raise unsound(f"the engine cannot serve the model, because {error}") from error


def unlike(fit: Fit, model: Model, data: Arguments) -> str | None:
    """How these are not all the rows that it has seen. A skeleton may have just some of those."""
    shown = len(Arguments.from_skeleton(fit.skeleton, "cpu").inputs)
    given, rows = len(data.inputs), fit.rows or shown
    is_part = rows == TRACKED_ROWS and not fit.rows
    if rows and given != rows and not (is_part and given > rows):
        return (
            f"it has seen {rows:,} rows{' or more' * is_part}, but these arguments have {given:,}"
        )
    return difference(fit, model, data)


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


class _Sets(NamedTuple):
    """Draws that share a theta. ``slots`` has each set's, then its last where not ``filled``."""

    thetas: Tensor
    slots: Tensor
    filled: Tensor

    @classmethod
    def of(cls, thetas: Tensor, fewest: int = 1) -> "_Sets":
        """A fit's design may repeat a point, and then has ``fewest`` sets of equal size."""
        if len(sizes := stretches([thetas], count := len(thetas))) < fewest:
            sizes = stretches([thetas, torch.arange(count) // -(-count // fewest)], count)
        ends = sizes.cumsum(0)[:, None]
        slots = ends - sizes[:, None] + torch.arange(int(sizes.max()))
        return cls(thetas[ends[:, 0] - 1], slots.minimum(ends - 1), slots < ends)

    def split(self, size: int) -> list["_Sets"]:
        return list(map(_Sets, *(part.split(size) for part in self)))


class _Rows(NamedTuple):
    """Each row's precision, and the value that it observes less its offset: ``(batch, rows)``."""

    point: Point
    precision: Tensor
    residual: Tensor

    @classmethod
    def at(cls, model: LatentModel, thetas: Tensor) -> "_Rows":
        pseudo = rules.conjugate(model, point := model.at(thetas))[0]
        precision, gradient = pseudo.precision[..., 0, 0], pseudo.gradient(point.offset)[..., 0]
        return cls(point, precision.clamp_min(0), (gradient / precision).where(precision > 0, 0))


@dataclass
class _Update:
    """``model`` is on the new rows, and ``batches`` has all. ``known`` is given the rest."""

    fit: Fit
    model: LatentModel
    batches: Sequence[Arguments]
    bases: Mapping[str, Chosen]
    known: Covariance | None
    quiet: bool

    def __post_init__(self) -> None:
        self.held = list(self.model.joint.latents.templates)
        self.thetas = thetas_of(self.held, self.fit.samples, self.fit.num_draws)
        self.apart = _Sets.of(self.thetas, len(self.known.root) if self.known else 1)

    def result(self, networks: Mapping[str, Network]) -> tuple[Fit, Seen]:
        fit, model, networks, bases = self.fit, self.model, dict(networks), dict(self.bases)
        rows, known, moved = sum(len(batch.inputs) for batch in self.batches), self.known, None
        is_apart = known is not None and len(known.root) == len(self.apart.thetas)
        sets = self.apart if is_apart else self._sets([model])
        size = len(sets.thetas) * max(model.largest, model.shape[0] * Terms(model, networks).size)
        if known and (len(known.root) != len(sets.thetas) or size > _MOST_VALUES_KEPT):
            known = None
        new = _Rows.at(model, sets.thetas if known else _some(sets.thetas, model))
        for source, name in enumerate(call.layer for call in model.calls):
            if name in bases:
                bases[name], networks[name] = with_anchors(
                    model, new.point, new.precision, source, bases[name], networks[name], rows
                )
        terms, what = Terms(model, networks), "The number of draws times the weights"
        limits.ARRAY.check(fit.num_draws * terms.size, what, WITHOUT_GAPS)
        if known:
            with suppress(torch.linalg.LinAlgError):
                moved = self._moved(terms, sets, new, known)
        covariance = None
        if local := Local.of(bases):
            bases, terms, vectors = self._by_neighbours(*local)
        else:
            terms, vectors, covariance = moved or self._drawn(terms)
        samples = fit.samples | weight_sites(terms, vectors, fit.samples)
        samples |= self._effects(terms, vectors)
        method = fit.method.partition(_UPDATED)[0]
        method = method.replace(described(self.bases), described(bases), 1)
        method += f"{_UPDATED} {rows:,} rows" + f", holding {self.held}" * bool(self.held)
        tensors = {name: basis.tensors() for name, basis in bases.items()}
        fit = replace(fit, samples=samples, method=method, bases=tensors, rows=rows)
        fit = replace(fit, tracked={}, whole_shapes={}, digests={}, row_sum=None)
        fit = replace(fit, log_evidence=None, degrees_of_freedom={})
        solved = Solved(covariance, networks, model.joint.effects) if covariance else None
        return fit, Seen(self.batches, solved)

    def _sets(self, models: Sequence[LatentModel]) -> _Sets:
        """One for all the draws if they differ only in their offsets, and a little in their noise.

        A fit at the mode has one Gaussian for all its draws, whatever their noise.
        """
        is_at_mode = any(basis.held for basis in self.bases.values())
        for model in models if len(self.apart.thetas) > 1 else ():
            point, precision, _ = _Rows.at(model, _some(self.apart.thetas, model))
            traced = zip(*map(tree_leaves, (model.structure.inputs, point.inputs)), strict=True)
            moving = [*point.coefficients, *(own for v, own in traced if v.constant is None)]
            is_noisy = not is_at_mode and (precision.log().std(0) / 2 > _LITTLE).any()
            if is_noisy or not all(one.allclose(one[:1], atol=0) for one in moving):
                return self.apart
        return _Sets.of(self.thetas.mean(0).expand_as(self.thetas))

    def _residuals(self, model: LatentModel, sets: _Sets, rows: _Rows) -> Tensor:
        """``(sets, rows, draws or 1)``. Draws that share one set may have offsets of their own."""
        if len(self.apart.thetas) > 1 and sets.slots.shape == (1, len(self.thetas)):
            some = _Rows.at(model, _some(self.apart.thetas, model)).residual
            if ((some - rows.residual).square() * rows.precision > 1e-8).any():
                parts = self.thetas.split(budget.BATCH // model.largest + 1)
                return torch.cat([_Rows.at(model, part).residual for part in parts]).T[None]
        return rows.residual[..., None]

    def _moved(
        self, terms: Terms, sets: _Sets, new: _Rows, covariance: Covariance
    ) -> tuple[Terms, Tensor, Covariance]:
        """The draws given the new rows too, at a cost that the earlier ones do not add to."""
        old = [*fitted_weights(terms, self.fit.samples), *self._white(terms)]
        vectors = covariance.root.new_empty(self.fit.num_draws, terms.size)
        is_new = torch.ones_like(vectors[0], dtype=torch.bool)
        for places, values in old:
            vectors[:, places], is_new[places] = values.to(vectors), False
        vectors[:, is_new] = torch.randn_like(vectors[:, is_new])
        covariance = covariance.grown((~is_new).nonzero()[:, 0], terms.size)
        root = new.precision.sqrt()[..., None]
        design = root * terms.design(new.point).dense()
        if design.square().sum(-1).max() > _MOST_SIGNAL:
            raise torch.linalg.LinAlgError
        targets = root * self._residuals(terms.model, sets, new)
        draws = vectors[None] if len(sets.slots) == 1 else vectors[sets.slots]
        for some, own in zip(*(v.split(_ROWS_AT_ONCE, 1) for v in (design, targets)), strict=True):
            covariance = covariance.observe(some, own.mT, draws)
        return terms, draws[0] if len(draws) == 1 else draws[sets.filled], covariance

    def _drawn(self, like: Terms) -> tuple[Terms, Tensor, Covariance | None]:
        """New draws given all the rows, and their covariance if it is worth keeping."""
        width = sum(part.weights.shape[1] for part in like.pattern.parts)
        chunks = _chunks(like, self.batches, self.fit, budget.CHUNK // max(width, 16))
        sets, blocks = self._sets([one.model for one in chunks]), chunks[0].blocks
        count, entries = len(sets.thetas), blocks.size * blocks.columns
        limits.MATRIX.check(entries, "The size of the weights' precision", "Fit them again.")
        keeps = not blocks.terms and (count == 1 or count * entries <= _MOST_VALUES_KEPT)
        largest = max(max(one.model.largest, one.model.shape[0] * width) for one in chunks)
        site = self.model.joint.weight_site(next(iter(self.model.joint.layers)), "output_weight")
        vectors, roots = site["value"].new_empty(self.fit.num_draws, like.size), []
        parts = sets.split(budget.BATCH // max(largest, entries) + 1)
        for own in progress(parts, desc="Updating", leave=False, quiet=self.quiet, delay=2):
            factor, shifts = self._posterior(chunks, own)
            means = factor.solve(shifts).expand(-1, -1, own.slots.shape[1])
            size = 2 * budget.BATCH // means[..., 0].numel() + 1
            pieces = (one.split(size, -1) for one in (means, own.slots, own.filled))
            for mean, slots, filled in zip(*pieces, strict=True):
                draws = (mean + factor.deviations(torch.randn_like(mean))).mT
                vectors[slots[filled]] = draws[filled].to(vectors)
            roots += [factor.shared_root] if keeps else []
        return chunks[0], vectors, Covariance.of(torch.cat(roots)) if keeps else None

    def _by_neighbours(
        self, local: Local, anchored: dict[str, Chosen]
    ) -> tuple[dict[str, Chosen], Terms, Tensor]:
        """New draws from one solve over all the rows, which a local block then holds."""
        if self.batches[1:]:
            raise unsound("a fit by neighbours needs arguments that join the earlier ones")
        model, thetas, flips = checked(self.model.on(self.batches[0])), self.thetas.clone(), []
        for mirror in mirrors(model, thetas[0]):  # The one solve needs one sign.
            flips.append(
                (mirror, (thetas[:, mirror.columns] @ thetas[:1, mirror.columns].T).sign())
            )
            thetas[:, mirror.columns] *= flips[-1][1]
        theta = thetas.mean(0)
        columns = model.moving(theta, lambda point: [point.offset, *point.coefficients])
        found = local.solved(model, theta, anchored, None, columns.nonzero().flatten().tolist())
        terms, weights = terms_on(model, found.bases), found.weights(thetas)
        for mirror, signs in flips:
            mirror.reflect(terms, thetas, weights, signs)
        return found.bases, terms, weights

    def _posterior(self, chunks: Sequence[Terms], sets: _Sets) -> tuple[Factor, Tensor]:
        """With a column of shifts for each draw, or for all of a set."""
        most = LARGEST_TRACE / sum(terms.model.shape[0] for terms in chunks)
        gram = shifts = torch.zeros(())
        for terms in chunks:
            rows = _Rows.at(terms.model, sets.thetas)
            if not (design := terms.design(rows.point)).values:
                continue
            # As on constant targets, the noise may be too small to factor.
            variance = sum(torch.linalg.vector_norm(v, dim=-1).square() for v in design.values)
            precision = rows.precision.clamp_max(most / variance)[..., None, None]
            residuals = self._residuals(terms.model, sets, rows)[:, :, None]
            gram = gram + design.gram(precision)
            shifts = shifts + design.transposed(precision * residuals)
        return Factor(chunks[0].blocks, gram), shifts

    def _effects(self, terms: Terms, vectors: Tensor) -> Values:
        """The user's Gaussian sites. Raises if some draw takes another branch of the model."""
        model, found = terms.model, list[Tensor]()
        if not (model.joint.effects or model.structure.guards):
            return {}
        white = vectors[:, terms.size - self._count :]
        for sets in self.apart.split(budget.BATCH // max(model.largest, self._count**2) + 1):
            found.append(_coloured(model, sets.thetas, white[sets.slots].double())[sets.filled])
        return {
            name: part.reshape(self.fit.samples[name].shape).to(self.fit.samples[name]).contiguous()
            for name, part in _by_effect(model, torch.cat(found)).items()
        }

    def _white(self, terms: Terms) -> Iterator[tuple[Tensor, Tensor]]:
        """The places of the effects, and the standard normal noise that gives their draws."""
        model, count, found = terms.model, self._count, []
        if not count:
            return
        parts = [self.fit.samples[k].reshape(self.fit.num_draws, -1) for k in model.joint.effects]
        values = torch.cat([part.double() for part in parts], 1)
        probes = _LARGE * torch.eye(count + 1).to(values)[:, 1:]
        for sets in self.apart.split(budget.BATCH // max(model.largest, count**2) + 1):
            ends = _coloured(model, sets.thetas, probes.expand(len(sets.thetas), -1, -1))
            slopes, centred = (ends[:, 1:] - ends[:, :1]) / _LARGE, values[sets.slots] - ends[:, :1]
            found.append(torch.linalg.solve(slopes, centred, left=False)[sets.filled])
        yield torch.arange(terms.size - count, terms.size), torch.cat(found)

    @cached_property
    def _count(self) -> int:
        """Of the effects' values."""
        return sum(white.numel() for white in self.model.joint.no_effects().values())


def _coloured(model: LatentModel, thetas: Tensor, white: Tensor) -> Tensor:
    """From the effects' standard normal noise to their values, as ``(batch, draws, values)``."""
    batch, parts = white.shape[:2], _by_effect(model, white).values()
    results = [white.new_zeros(()).expand(*batch, call.rows, call.size) for call in model.calls]
    pairs = zip(parts, model.joint.no_effects().values(), strict=True)
    values = model.values(thetas, results + [a.reshape((*batch, *b.shape)) for a, b in pairs])
    found = (values[name].reshape(*batch, -1) for name in model.joint.effects)
    return torch.cat([white[..., :0], *found], 2)


def _by_effect(model: LatentModel, values: Tensor) -> Values:
    sizes = [white.numel() for white in model.joint.no_effects().values()]
    return dict(zip(model.joint.effects, values.split(sizes or 1, -1), strict=False))


def _some(thetas: Tensor, model: LatentModel) -> Tensor:
    most = min(len(thetas), _SETS_TRIED, budget.BATCH // model.largest + 2)
    return thetas[torch.linspace(0, len(thetas) - 1, most).round().long()]


def _chunks(like: Terms, batches: Sequence[Arguments], fit: Fit, size: int) -> list[Terms]:
    """With blocks that no row joins. A batch is cut only if its fit showed that it can be."""
    parts, keys = list[Arguments](), fit.row_args
    for data in batches:
        if keys and data.values.keys() >= set(keys):
            starts = range(0, len(data.values[keys[0]]), size)
            parts += [data.take(keys, slice(start, start + size)) for start in starts]
        else:
            parts.append(data)
    chunks = [Terms(checked(like.model.on(data)), like.networks) for data in parts]
    blocks = blocks_for_all(like, chunks)
    return [Terms(one.model, like.networks, blocks) for one in chunks]
