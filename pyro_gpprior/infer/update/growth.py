"""The groups and the anchors that further rows need."""

import math
from dataclasses import replace

from torch import Tensor
from torch.nn.functional import pad

from ..._util import limits
from ..._util.warnings import PosteriorWarning, warn
from ...latent.model import LatentModel, Point
from ...network.anchors import AnchoredBlock
from ...network.chosen import Chosen, ChosenBasis
from ...network.network import OUTPUT_SITES, Network
from ...program.replay import Replay
from .. import budget
from .fitted import Fitted, inputs_read
from .reading import unsound

WITHOUT_GAPS = "Number any new groups from num_groups on, without gaps."


def with_groups(new: Fitted) -> Replay:
    """Whose first draw has weights, of zero, for every group of these rows."""
    samples = dict(new.replay.samples)
    calls = [e for e in new.example.layers.evaluated if e.groups and e.groups.has_new]
    for event in calls:
        layer, groups = event.layer, event.groups
        assert groups is not None
        count, rank = int(groups.index.max()) + 1, len(layer.shapes["output_weight"])
        what = f"The number of groups of {layer.name!r} that the new rows skip"
        limits.SKIPPED_GROUPS.check(
            count - 1 - groups.count - len(groups.index), what, WITHOUT_GAPS
        )
        for name in layer.site_names(OUTPUT_SITES):
            if samples[name].shape[1:-rank].numel() > 1:
                raise unsound(f"they hold new groups of {layer.name!r}, which is in a plate")
            added = max(count - samples[name].shape[-rank], 0)
            samples[name] = pad(samples[name][:1], (0, 0) * (rank - 1) + (0, added))
    return replace(new.replay, samples=samples) if calls else new.replay


def with_anchors(
    model: LatentModel,
    point: Point,
    precision: Tensor,
    source: int,
    chosen: Chosen,
    network: Network,
    rows: int,
) -> tuple[Chosen, Network]:
    """A layer's basis with anchors for one call too. Its functions have seen ``rows`` in all.

    ``precision`` is that of the model's rows, ``(batch, rows)``.
    """
    call, basis = model.calls[source], network.basis
    assert isinstance(basis, ChosenBasis)
    precision = precision * point.coefficients[source].abs().sum((2, 3)).square()
    read = inputs_read(model, source).amax(1)
    is_seen = (read >= 0) & precision.any(0)
    precision = precision[:, *[None] * len(call.batch), is_seen]
    x, setting = model.setting(point, source, 0)[0], model.setting(point, source)[1]
    groups, parts, states = call.event.layer.num_groups, list(basis.parts), list(chosen.states)
    if call.event.groups:
        setting = basis.in_groups(setting, call.event.groups.index[read[is_seen]])
    most = 2 * budget.weights_of_a_group(groups) if groups else math.inf
    for own in x.reshape(-1, *x.shape[-2:])[:, read[is_seen]] if is_seen.any() else ():
        for index in call.blocks:
            if isinstance(part := parts[index], AnchoredBlock):
                part, missed = part.extended(own, setting, precision, rows / (groups or 1), most)
                parts[index], states[index] = part, {"anchors": part.anchors}
                if missed > 1:
                    warn(
                        f"The new rows need more anchors than the groups of {call.layer!r} leave "
                        "room for, so its width limits the answer. Fit fewer at a time.",
                        PosteriorWarning,
                    )
    chosen = Chosen(states, chosen.held)
    grown = chosen.network(network.architecture, network.output_dim)
    grown.basis.parts = parts  # type: ignore[attr-defined]  # They keep their factors.
    return chosen, grown
