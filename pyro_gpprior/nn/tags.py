"""How a layer's sites say whose they are. Handlers and users choose names, so names say nothing."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

from pyro.poutine.messenger import Messenger

_KEY = "gpprior_site"
# In a site's ``infer``: only predictions are wanted, so run_svi may keep the kernel at its mode.
AT_MODE = "gpprior_at_mode"


class Role(Enum):
    HIDDEN_WEIGHTS = "hidden weights"
    OUTPUT_WEIGHTS = "output weights"
    # A hyperparameter that changes the features' form, and one that only scales them.
    INPUT_SCALE = "input scale"
    OUTPUT_SCALE = "output scale"


class Tag(NamedTuple):
    """What a site carries in ``infer``. ``layer`` is the layer's own name, without any scope."""

    layer: str
    role: Role


def role_of(site: Mapping[str, Any]) -> Role | None:
    """``None`` for a site of the user's own."""
    tag = (site.get("infer") or {}).get(_KEY)
    return tag.role if tag else None


def is_weight(site: Mapping[str, Any]) -> bool:
    return role_of(site) in (Role.HIDDEN_WEIGHTS, Role.OUTPUT_WEIGHTS)


class Tagging(Messenger):
    """Tags an attribute's site, and reports the name that the handlers leave it with.

    Any sites that a reparameteriser draws in its stead are tagged too, and come before it.
    """

    def __init__(self, site: str, tag: Tag, report: Callable[[list[str]], None]) -> None:
        super().__init__()
        self.site, self.tag, self.report = site, tag, report
        self.names: list[str] | None = None

    def _pyro_sample(self, msg: Any) -> None:
        if self.names is None and msg["name"] == self.site:  # Earlier ones are its prior's.
            self.names = []
        if self.names is not None:
            msg["infer"][_KEY] = self.tag

    def _pyro_post_sample(self, msg: Any) -> None:
        if self.names is not None:
            msg["infer"][_KEY] = self.tag  # A replay puts the guide's infer in its place.
            # An intervention hides the site, which then has no name, behind an unused copy.
            self.names.append("" if self.names and msg["stop"] else msg["name"])
            self.report(self.names)


def site_of(layer: str, attribute: str) -> str:
    return f"{layer}.{attribute}" if layer else attribute


def traced_name(layer: str, names: Sequence[str], attribute: str = "output_weight") -> str:
    """The layer's name, as the handlers changed those of an attribute: ``arm/f`` for ``f``."""
    traced = next(filter(None, reversed(names)), layer)
    before, found, after = traced.rpartition(site_of(layer, attribute))
    return before + layer + after if found else traced
