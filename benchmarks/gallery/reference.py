"""A model's reference posterior: making it from long chains, storing it and reading it."""

from collections import defaultdict
from typing import NamedTuple

import jax
import numpy as np

from .chains import Chains
from .moments import across, describe

CHAINS = 4
_MOST_DRAWS = 32_000
# Where gradients are dear, most of a default warm-up goes on deep trees before any scale is known.
_SHORT_WARMUP = {"warmup": 250, "max_tree_depth": (5, 10), "target_accept_prob": 0.8}
_OPTIONS = {"births": _SHORT_WARMUP, "leukaemia": _SHORT_WARMUP}
# Beyond this kurtosis, a thousand draws say little about a scale's sd, or about that sd's error.
_HEAVY_TAIL = 10


class Reference(NamedTuple):
    sites: dict
    """The statistics of each site and layer. Each scale also has an entry ``log <site>``."""
    inputs: dict
    """The arguments of each layer."""
    run: dict
    """The numbers of draws and of divergences."""

    def compared(self):
        """The sites to compare. A heavy-tailed scale is compared as its log, and others as is."""
        scales = [site for site in self.sites if f"log {site}" in self.sites]
        heavy = {site for site in scales if self.sites[site]["kurtosis"].max() > _HEAVY_TAIL}
        unused = {site if site in heavy else f"log {site}" for site in scales}
        return {site: values for site, values in self.sites.items() if site not in unused}

    def diagnostics(self):
        ess, r_hat = across(self.sites, "ess"), across(self.sites, "r_hat")
        return {
            "draws": int(self.run["chains"]["draws"]),
            "divergences": int(self.run["chains"]["divergences"]),
            "least ESS": int(ess.min()),
            "largest R-hat": float(r_hat.max()),
        }


def path(name, folder):
    return folder / "references" / f"{name}.npz"


def load(name, folder):
    if not path(name, folder).exists():
        raise FileNotFoundError(f"{name} has no reference: run the command `references` first")
    parts = {field: defaultdict(dict) for field in Reference._fields}
    with np.load(path(name, folder)) as file:
        for key, array in file.items():
            field, site, statistic = key.split("/")
            parts[field][site][statistic] = array
    return Reference(**{field: dict(part) for field, part in parts.items()})


def _save(reference, file):
    arrays = {
        f"{field}/{site}/{statistic}": array
        for field, part in reference._asdict().items()
        for site, statistics in part.items()
        for statistic, array in statistics.items()
    }
    file.parent.mkdir(exist_ok=True)
    np.savez(unfinished := file.with_suffix(".part.npz"), **arrays)
    unfinished.replace(file)


def make(name, folder, ess):
    """Lengthen the chains until they have converged, saving the reference at each length."""
    with jax.enable_x64(True):
        chains = Chains(name, folder, CHAINS, **_OPTIONS.get(name, {"target_accept_prob": 0.95}))
        rounds, length = [], 0
        while length < _MOST_DRAWS:
            rounds.append(chains.draw(count := max(500, length // 1000 * 500)))
            length += count
            draws = jax.tree.map(lambda *parts: np.concatenate(parts, 1), *(r[0] for r in rounds))
            draws |= {f"log {site}": np.log(draws[site]) for site in chains.positive}
            run = {"draws": CHAINS * length, "divergences": sum(r[1] for r in rounds)}
            sites = {site: describe(values) for site, values in draws.items()}
            _save(Reference(sites, chains.inputs, {"chains": run}), path(name, folder))
            if across(sites, "ess").min() > ess and across(sites, "r_hat").max() < 1.01:
                break
