"""Fixed draws of a network, with all that does not depend on the inputs solved once."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor

from .._util.heap import join_rows
from .architecture import Setting
from .derivatives import Derivative, Function, by_rows
from .network import OUTPUT_SITES, Network

_FEATURES_AT_ONCE = 2**20


class Draws:
    """``tensors`` has each hyperparameter and weight as ``(draws, *batch, ...)``."""

    def __init__(self, network: Network, tensors: Mapping[str, Tensor]) -> None:
        self.network = network
        shapes = network.shapes | {k: v.shape for k, v in network.architecture.defaults.items()}
        batches = {k: v.shape[1 : v.ndim - len(shapes[k])] for k, v in tensors.items()}
        self.batch = torch.broadcast_shapes(*batches.values())
        self.count = len(tensors["output_weight"])
        self.tensors = {
            name: value[(slice(None), *[None] * (len(self.batch) - len(batches[name])))]
            for name, value in tensors.items()
        }

    def __call__(self, x: Tensor) -> Tensor:
        """``(draws, *batch, rows, outputs)`` for ``x`` in float64, with as many batch axes."""
        return Derivative(self._in_pieces)(x)

    def _in_pieces(self, changed: Callable[[Function], Function], x: Tensor) -> Tensor:
        parts = ({0: by_rows(changed(piece), x, rows)} for piece, rows in self._pieces)
        return join_rows(parts, {0: 0}, self.count)[0]

    @cached_property
    def _scales(self) -> set[str]:
        """The hyperparameters that can go into the output weights."""
        architecture = self.network.architecture
        names = {variance.name for block in architecture.blocks for variance in block.variances}
        return set() if self.network.basis.held else names - architecture.input_scales

    @cached_property
    def _pieces(self) -> list[tuple[Function, int]]:
        """Each has some of the draws, and a number of rows that fit the cache."""
        width = sum(self.network.widths)
        each = self.batch.numel() * width
        pieces, start = [], 0
        most = max(1, 2 * _FEATURES_AT_ONCE // (each * min(width, 256)))
        for sets, size in self._stretches(most):
            end = start + sets * size
            own = {k: v[start:end].unflatten(0, (sets, size)) for k, v in self.tensors.items()}
            rows = max(1, _FEATURES_AT_ONCE // (sets * (each + self.batch.numel() * size)))
            pieces.append((self._piece(own), rows))
            start = end
        return pieces

    def _stretches(self, most: int) -> Iterator[tuple[int, int]]:
        """Up to ``most`` sets of draws in a row, and the number in each that share features."""
        is_new = torch.zeros(self.count, dtype=torch.bool)
        for name in self.tensors.keys() - self._scales - set(OUTPUT_SITES):
            flat = self.tensors[name].reshape(self.count, -1)
            is_new[1:] |= (flat[1:] != flat[:-1]).any(1).cpu()
        for size, alike in groupby(is_new.cumsum(0).bincount().tolist()):
            count = len(list(alike))
            yield from ((min(most, count - start), size) for start in range(0, count, most))

    def _piece(self, tensors: Mapping[str, Tensor]) -> Function:
        """For ``(sets, size, ...)`` tensors. A set's draws are the columns of one product."""
        network, architecture = self.network, self.network.architecture
        sets, size = tensors["output_weight"].shape[:2]
        like = tensors["output_weight"].new_zeros((), dtype=torch.float64)
        form = {k: (v[:, 0] if sets > 1 else v[0, 0]) for k, v in tensors.items()}
        values, units = architecture.setting({k: form[k] for k in architecture.defaults})
        setting = Setting({**values, **{k: torch.ones_like(form[k]) for k in self._scales}}, units)
        scales = {k: v if k in self._scales else torch.ones_like(v) for k, v in tensors.items()}
        gains = [block.amplitude(scales, like) for block in architecture.blocks]

        def columns(site: str, sizes: list[int]) -> list[Tensor]:
            weight = tensors[site].double() if network.output_dim else tensors[site][..., None]
            if architecture.task_root is not None:
                weight = weight @ architecture.task_root.T.to(like)
            parts = (w * gain for w, gain in zip(weight.split(sizes, -2), gains, strict=True))
            return [part.to(like).movedim(1, -2).flatten(-2).squeeze(0) for part in parts]

        hidden = {site: form[site].to(like) for site in network.basis.shapes}
        outputs = columns("output_weight", list(network.widths))
        functions = network.basis.functions(setting, hidden, outputs)
        biases = (
            columns("output_bias", list(map(int, network.biased))) if any(network.biased) else []
        )

        def piece(x: Tensor) -> Tensor:
            pairs = zip(network.bias_gains(x, setting), biases, strict=False)
            first, *others = functions(x) + [gain * b for gain, b in pairs if gain is not None]
            value = sum(others, first)
            value = (value if sets > 1 else value[None]).unflatten(-1, (size, -1))
            return value.movedim(-2, 1).flatten(0, 1)

        return piece
