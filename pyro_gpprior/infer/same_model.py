"""Checks that a posterior's draws are run through the model that was fitted."""

from contextlib import suppress
from dataclasses import dataclass, field

import torch
from pyro.distributions import Delta

from .._util.pyro_compat import private_param_store
from .._util.random import trial
from .._util.warnings import GPPriorWarning, InputWarning, PosteriorWarning, PriorWarning, warn
from ..io.posterior import Fit, extent
from ..nn.events import LayerListener
from ..program.arguments import Arguments, Model
from ..program.as_fitted import model_as_fitted
from ..program.replay import Values
from ..program.scales import domain_complaints
from ..program.sites import Run, Site
from ..program.splitting import Reader

# Up to these sizes, loading runs the model.
_LONGEST_TRIAL_AXIS = 2**16
_MOST_TRIAL_VALUES = 2**22


@dataclass
class CheckedReader:
    """Says, once, where a run is not of the model that was fitted. Then it reads."""

    fit: Fit
    read: Reader
    # Whether the runs get all the draws' sites.
    is_whole: bool = True
    has_read: bool = False
    said: set[str] = field(default_factory=set)

    def __call__(self, run: Run) -> Values:
        fit = self.fit
        if not self.has_read:
            _check_layers(fit, run.layers)
            self.has_read = True
        for name in (event.layer.name for event in run.layers.marginalised if self.is_whole):
            message = f"The draws hold no output weights of {name!r}, so its predictions"
            self._say(f"{message} ignore the data. Fit the model again.", PosteriorWarning)
        known = {*fit.samples, *fit.predicted}
        new = [name for name, site in run.latents.items() if name not in known and _is_random(site)]
        unfitted = [name for name in run.params if name not in fit.params]
        for names, lack in (
            (new, f"draws of {new}, so they are drawn from their prior"),
            (unfitted, f"values of the parameters {unfitted}, so they keep their starting values"),
        ):
            if names and run.layers.used.keys() <= fit.fingerprints.keys():  # Or that check spoke.
                self._say(
                    f"The posterior has no {lack} and ignore the data. Unless that is meant, use "
                    "the fit's model and arguments.",
                    InputWarning,
                )
        for complaint in domain_complaints(run):
            self._say(complaint, PriorWarning)
        return self.read(run)

    def _say(self, message: str, category: type[GPPriorWarning]) -> None:
        if message not in self.said:
            warn(message, category)
            self.said.add(message)


def check_loaded(fit: Fit, model: Model, device: torch.device | str) -> None:
    """Running the model on zeros shows its layers. Failing that, prediction checks them."""
    layers = LayerListener()
    if (zeros := _trial_arguments(fit, device)) is not None:
        with (
            trial(),
            private_param_store(),
            torch.no_grad(),
            suppress(Exception),
            model_as_fitted(fit, model) as fitted,
        ):
            Run.of(fitted, zeros, layers)
    _check_layers(fit, layers)


def _is_random(site: Site) -> bool:
    return not isinstance(site["fn"], Delta) and torch.as_tensor(site["value"]).numel() > 0


def _check_layers(fit: Fit, layers: LayerListener) -> None:
    last_by_own_name = {layer.own_name: layer for layer in layers.used.values()}
    for name, layer in layers.used.items():
        # A file of version 1 may know a layer without its scope, and only the last of that name.
        if name not in fit.fingerprints and fit.samples.keys() & layer.site_names(layer.sites):
            name, layer = layer.own_name, last_by_own_name[layer.own_name]
        if name not in fit.fingerprints:
            if name != layer.own_name and layer.fingerprint() in fit.fingerprints.values():
                message = f"The fit had no scope {name!r}, so that layer is drawn from its prior."
                warn(f"{message} It had {list(fit.fingerprints)}.", InputWarning)
                continue
            raise ValueError(
                f"The model has a layer {name!r}, but the posterior was fitted with "
                f"{list(fit.fingerprints)}. Use the model, and the names, of the fit."
            )
        if layer.fingerprint() != fit.fingerprints[name] or (
            name in fit.bases and not layer.is_auto
        ):
            raise ValueError(
                f"The layer {name!r} has another prior, width, seed or hyperparameter than "
                "when the posterior was fitted, so the draws mean nothing for it. Rebuild it "
                "as it was, from the saved prior: LearnedPrior.load."
            )


def _trial_arguments(fit: Fit, device: torch.device | str) -> Arguments | None:
    """Zeros shaped like the fit's arguments, unless a run on them could be costly."""
    entries = [entry for _, entry in fit.skeleton]
    shapes = [entry["shape"] for entry in entries if isinstance(entry, dict)]
    # A whole number among the arguments may be a size too.
    sizes = [n for shape in shapes for n in shape] + [n for n in entries if isinstance(n, int)]
    if max(sizes, default=0) > _LONGEST_TRIAL_AXIS or sum(map(extent, shapes)) > _MOST_TRIAL_VALUES:
        return None
    return Arguments.from_skeleton(fit.skeleton, device)
