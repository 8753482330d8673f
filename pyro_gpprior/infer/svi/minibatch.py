"""Minibatches of rows, and the proof that a model can be fitted on them."""

from collections.abc import Iterator, Sequence

import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger

from ..._checks import check_count, check_finite
from ..arguments import Arguments, Key, Model
from ..sites import Run, Site, is_latent, is_likelihood, is_subsampled, log_density


class Batches:
    """Endless batches of equal size that visit every row once before repeating any."""

    def __init__(self, data: Arguments, size: int, row_args: Sequence[Key] | None) -> None:
        self.data, self.keys = data, data.row_keys(row_args)
        self.rows = len(data.values[self.keys[0]])
        if self.rows == 0:
            raise ValueError("The data has no rows.")
        self.size = min(check_count(size, "batch_size"), self.rows)

    def __iter__(self) -> Iterator[Arguments]:
        order = torch.empty(0, dtype=torch.long)
        while True:
            if len(order) < self.size:
                order = torch.cat([order, torch.randperm(self.rows)])
            yield self.data.take(self.keys, order[: self.size])
            order = order[self.size :]

    def spread(self, count: int) -> Arguments:
        """``count`` evenly spaced rows."""
        rows = torch.linspace(0, self.rows - 1, count, dtype=torch.float64).round().long()
        return self.data.take(self.keys, rows)

    def check_missing_values(self, model: Model) -> None:
        """Find NaN now, not at some late step, unless the model masks it itself."""
        for key in self.keys:
            column = self.data.values[key]
            rows = (~column.isfinite()).reshape(self.rows, -1).any(1).nonzero()[: self.size, 0]
            try:
                if len(rows):
                    Run.at_start(model, self.data.take(self.keys, rows))
            except ValueError:
                check_finite(column, f"The model's argument {key!r}")

    def rescaled(self, model: Model) -> Model:
        """The model with its likelihood scaled from one batch to all the rows."""
        return _ScaleRows(self._row_plates(model), self.rows / self.size)(model)

    def _row_plates(self, model: Model) -> set[str]:
        """Compare two batch sizes: whatever changes depends on the rows."""
        first = Run.at_start(model, self.spread(self.size))
        if first.layers.marginalised:
            raise ValueError(
                "marginal couples all the rows, so it cannot be used with batch_size. Drop "
                "batch_size, or observe Normal(f(x), noise) inside a plate over the rows."
            )
        for name, site in first.sites.items():
            if site["type"] == "sample" and is_subsampled(site):
                raise ValueError(
                    f"The plate around {name!r} subsamples itself, so batch_size would subsample "
                    "twice. Write pyro.plate(name, len(x)), or drop batch_size."
                )
        with torch.no_grad():
            second = Run.of(model, self.spread(self.size + 1))
        for name, site in first.latents.items():
            if name not in second.sites or site["value"].shape != second.sites[name]["value"].shape:
                raise ValueError(
                    f"The latent site {name!r} has one value for each row, which minibatches "
                    "would mix up. Move it out of the row plate, or drop batch_size."
                )
        values = {name: site["value"] for name, site in first.latents.items()}
        with torch.no_grad():
            second = Run.of(poutine.condition(model, values), self.spread(self.size + 1))
        plates = set()
        for name, site in first.where(lambda s: is_latent(s) or is_likelihood(s)).items():
            other = second.sites.get(name, site)
            frames = zip(site["cond_indep_stack"], other["cond_indep_stack"], strict=True)
            changed = {a.name for a, b in frames if a.size != b.size or a.size == -1}
            plates |= changed
            if not changed and not torch.allclose(log_density(site), log_density(other), rtol=1e-6):
                raise ValueError(
                    f"The site {name!r} depends on the rows but is outside their plate, so "
                    "batch_size cannot rescale it. Put it in pyro.plate(name, len(x))."
                )
        if not plates:
            raise ValueError(
                "No observed site is in a plate over the rows, so batch_size has nothing to "
                "rescale. Observe inside pyro.plate(name, len(x)), and check row_args."
            )
        return plates


class _ScaleRows(Messenger):
    def __init__(self, plates: set[str], scale: float) -> None:
        super().__init__()
        self.plates, self.scale = plates, scale

    def _pyro_sample(self, msg: Site) -> None:
        if msg["is_observed"] and any(f.name in self.plates for f in msg["cond_indep_stack"]):
            msg["scale"] = msg["scale"] * self.scale
