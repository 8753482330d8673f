"""The file from which a fit resumes, and the proof that it is this fit's."""

import logging
import math
import os
from typing import Any

import torch
from msgspec.structs import asdict
from pyro import poutine
from torch import Tensor

from ..._util.random import seeded
from ..._util.warnings import PerformanceWarning, warn
from ...io import checkpoint as saved
from ...io.container import PathLike, digest, locate
from ...network.bases import HIDDEN_SITES
from ...program.arguments import Arguments
from ...program.identity import sum_of_row_hashes
from ...program.parameters import ReplayParams, leaf_of, whole_value
from ...program.sites import Run, is_likelihood, log_density
from ..data.feed import Feed
from ..data.ranks import Ranks

logger = logging.getLogger("pyro_gpprior")


class Checkpoint:
    """Ranks need no shared disk: they resume from the furthest file that any of them has."""

    def __init__(self, path: PathLike, every: int, ranks: Ranks) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint must be the path of a file, got {path!r}.")
        self.path, self.every = locate(path), every
        found = filter(None, ranks.gather(saved.read(path) if self.path.exists() else None))
        self.saved = max(found, key=lambda one: len(one.training.losses), default=None)
        self.has_begun, self.is_failing = self.saved is not None, False

    def open(self, options: dict[str, Any], feed: Feed, run: Run) -> saved.Training | None:
        """The state to resume from, if any. ``run`` is the model's run on the feed's example.

        A file of this fit, by a method or on bases that the runner no longer chooses, has none.
        """
        params = {name: whole_value(site) for name, site in run.params.items()}
        frozen = {name for name, site in run.params.items() if not leaf_of(site).requires_grad}
        layers = {name: layer.fingerprint() for name, layer in run.layers.used.items()}
        self.settings = saved.Settings(
            **options,
            rows=sum(rows for rows, _ in feed.shards) or len(feed.example.inputs),
            layers=layers | {name: digest(None, {name: params[name]}) for name in frozen},
        )
        latents = {name: site["value"] for name, site in run.latents.items()}
        # Another split of the rows, or a DataLoader, gives another example.
        example = None if feed.data is None else [list(shard) for shard in feed.shards]
        densities = _densities(feed, latents, params)
        self.probe = saved.Probe(example, checksum(feed), latents, params, densities)
        if self.saved is None:
            return None
        # A file may know the layers without their scopes, and hold the frozen values themselves.
        unscoped = {layer.own_name: layer.fingerprint() for layer in run.layers.used.values()}
        holds_frozen = frozen <= self.saved.training.current.parameters.keys()
        then, now = (saved.guide_of(one.guide) for one in (self.saved.settings, self.settings))
        is_same, is_own = then[:2] == now[:2], {then[0], now[0]} <= saved.RUNNERS_OWN
        for key, value in asdict(self.saved.settings).items():
            if key == "guide" and (is_same or is_own):
                continue
            if (wanted := getattr(self.settings, key)) != value and not (
                holds_frozen and value == unscoped
            ):
                vague = {"layers": " or frozen parameters", "validation": ""}
                change = vague.get(key, f" ({value!r}, not {wanted!r})")
                raise self.mismatch(f"other {key}{change}")
        if len({self.saved.probe.checksum, self.probe.checksum} - {None}) > 1:
            raise self.mismatch("other data")
        try:
            self._check_model(self.saved.probe, self.probe, feed)
        except ValueError:
            # A file does not hold its bases, and a release may choose others.
            is_auto = any(layer.is_auto for layer in run.layers.used.values())
            differing = self.saved.probe.latents.keys() ^ self.probe.latents.keys()
            has_other_sites = any(not name.endswith(HIDDEN_SITES) for name in differing)
            if not is_auto or (is_same and then[2] == now[2]) or has_other_sites:
                raise
            is_same = False
        if not is_same:
            logger.info("run_svi starts its present method on the fit of %s.", self.path)
        return self.saved.training if is_same else None

    def save(self, training: saved.Training) -> None:
        """Only the first write, which comes before the work, may fail the fit."""
        try:
            saved.write(self.path, saved.Content(self.settings, self.probe, training))
        except Exception as error:
            if not (self.has_begun or len(training.losses)):
                raise
            if not self.is_failing:
                warn(
                    f"Could not write the checkpoint {self.path} at step {len(training.losses)}: "
                    f"{str(error).rstrip('.')}. The fit goes on, and any file there is unchanged. "
                    "Save the posterior elsewhere.",
                    PerformanceWarning,
                )
            self.is_failing = True
        else:
            self.has_begun, self.is_failing = True, False

    def mismatch(self, difference: str) -> ValueError:
        return ValueError(
            f"The checkpoint {self.path} is of a fit with {difference}. Repeat that fit's call to "
            "resume it, or pass another path to start afresh."
        )

    def _check_model(self, then: saved.Probe, now: saved.Probe, feed: Feed) -> None:
        values = {}
        for group in ("latents", "params"):
            old, new = getattr(then, group), getattr(now, group)
            if {k: v.shape for k, v in old.items()} != {k: v.shape for k, v in new.items()}:
                raise self.mismatch(f"other {group}")
            # The optimiser's state keeps the precision that it was saved in.
            for name, value in old.items():
                if value.dtype != new[name].dtype:
                    raise self.mismatch(f"{name!r} in {value.dtype}, not {new[name].dtype}")
            values[group] = {name: value.to(new[name]) for name, value in old.items()}
        found = _densities(feed, **values)
        same_rows = then.example is not None and then.example == now.example
        for name in found.keys() | then.densities.keys() if same_rows else then.latents:
            pair = (one.get(name, math.nan) for one in (found, then.densities))
            if not math.isclose(*pair, rel_tol=1e-4, abs_tol=1e-4):
                raise self.mismatch(f"another model at the site {name!r}")


@torch.no_grad()
def _densities(
    feed: Feed, latents: dict[str, Tensor], params: dict[str, Tensor]
) -> dict[str, float]:
    model = ReplayParams(params)(poutine.condition(feed.model, latents))
    with seeded(0):  # For a model with randomness of its own, such as dropout.
        sites = Run.of(model, feed.example).where(is_likelihood)
    return {name: log_density(site).item() for name, site in sites.items()}


def checksum(feed: Feed) -> str | None:
    """Of the data, however its rows are ordered or sharded. A ``DataLoader`` has none."""
    if (data := feed.data) is None:
        return None
    keys = feed.batches.keys if feed.batches else data.row_keys(None) if data.tensors else []
    total = sum(feed.ranks.gather(sum_of_row_hashes([data.values[key] for key in keys]))) % 2**64
    others = Arguments({key: value for key, value in data.values.items() if key not in keys})
    return digest([total, others.digest()], {})
