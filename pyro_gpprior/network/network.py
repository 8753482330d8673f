"""A prior's network at one width: how its weights are laid out, and the function they give."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._util.checks import check_count
from .._util.heap import join_rows
from .architecture import Architecture, Setting
from .frozen import FrozenBlock

HIDDEN_SITES = ("hidden_weight", "hidden_bias")
OUTPUT_SITES = ("output_weight", "output_bias")
_ELEMENTS_AT_ONCE = 2**20

Weights = Mapping[str, Tensor]


def split_width(width: Any, num_blocks: int) -> tuple[int, ...]:
    if isinstance(width, Sequence) and not isinstance(width, str):
        if len(width) != num_blocks:
            raise ValueError(
                f"width has {len(width)} entries, but the kernel has {num_blocks} block(s), listed "
                "in prior.report. Pass one number for each, or a total."
            )
        return tuple(check_count(one, "Each width") for one in width)
    each, extra = divmod(check_count(width, "width", minimum=num_blocks), num_blocks)
    return tuple(each + (index < extra) for index in range(num_blocks))


class Network:
    """Stateless. Every weight is standard normal; a frozen network has no hidden ones."""

    def __init__(
        self,
        architecture: Architecture,
        widths: tuple[int, ...],
        output_dim: int | None = None,
        frozen_seed: int | None = None,
    ) -> None:
        self.architecture, self.widths = architecture, widths
        self.output_dim = architecture.num_tasks or output_dim
        blocks, units = architecture.blocks, architecture.units
        self.biased = [block.has_output_bias(units) for block in blocks]
        self.frozen = None
        if frozen_seed is not None:
            shaped = architecture.hypernetwork.shaped if architecture.hypernetwork else {}
            self.frozen = [
                FrozenBlock(
                    block,
                    units,
                    width,
                    frozen_seed * len(blocks) + index,
                    has_fixed_shape=all(factor.unit not in shaped for factor in block.factors),
                )
                for index, (block, width) in enumerate(zip(blocks, widths, strict=True))
            ]
        per_unit = [block.hidden_sizes(units) for block in blocks]
        self.hidden_sizes = {
            site: [sum(sizes[k]) * width for sizes, width in zip(per_unit, widths, strict=True)]
            for k, site in enumerate(HIDDEN_SITES)
        }
        outputs = () if self.output_dim is None else (self.output_dim,)
        self.shapes: dict[str, tuple[int, ...]] = {}
        if self.frozen is None:
            self.shapes = {site: (sum(sizes),) for site, sizes in self.hidden_sizes.items()}
        self.shapes["output_weight"] = (sum(widths), *outputs)
        if any(self.biased):
            self.shapes["output_bias"] = (sum(self.biased), *outputs)

    @property
    def num_weights(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def unflatten(self, flat: Tensor) -> Weights:
        parts = flat.split([math.prod(shape) for shape in self.shapes.values()], -1)
        named = zip(self.shapes.items(), parts, strict=True)
        return {site: part.unflatten(-1, shape) for (site, shape), part in named}

    def evaluate(self, x: Tensor, setting: Setting, weights: Weights) -> Tensor:
        """``(..., rows)``, or ``(..., rows, output_dim)``."""
        first, *others = self.components(x, setting, weights)
        return sum(others, first)

    def components(self, x: Tensor, setting: Setting, weights: Weights) -> list[Tensor]:
        """Each block's share of the function."""
        weights = {site: weight.to(x) for site, weight in weights.items()}
        if self.output_dim is None:
            weights |= {s: weights[s].unsqueeze(-1) for s in OUTPUT_SITES if s in weights}
        if self.architecture.task_root is not None:
            mixing = self.architecture.task_root.to(x).T
            weights |= {s: weights[s] @ mixing for s in OUTPUT_SITES if s in weights}
        per_row = weights["output_weight"][..., 0].numel()
        budget = _ELEMENTS_AT_ONCE * (1 if x.device.type == "cpu" else 64)
        chunks = x.split(max(1, budget // per_row), -2)
        if len(chunks) == 1:
            results = self._components(x, setting, weights)
        else:
            parts = (dict(enumerate(self._components(c, setting, weights))) for c in chunks)
            axes = dict.fromkeys(range(len(self.widths)), -2)
            results = list(join_rows(parts, axes, x.shape[-2]).values())
        return results if self.output_dim else [result.squeeze(-1) for result in results]

    def features(self, x: Tensor, setting: Setting, weights: Weights) -> Tensor:
        """The function is this matrix times the output weights followed by the output biases."""
        hidden = self._hidden(x, setting, {site: w.to(x) for site, w in weights.items()})
        columns = [units * gain for units, gain in hidden]
        columns += [gain for gain in self._bias_gains(x, setting) if gain is not None]
        if len(columns) == 1:
            return columns[0]
        shape = torch.broadcast_shapes(*(column.shape[:-1] for column in columns))
        return torch.cat([column.expand(*shape, -1) for column in columns], -1)

    def column_blocks(self) -> Tensor:
        """The block that each column of :meth:`features` belongs to."""
        blocks = torch.arange(len(self.widths))
        return torch.cat([blocks.repeat_interleave(torch.tensor(self.widths)), blocks[self.biased]])

    def _components(self, x: Tensor, setting: Setting, weights: Weights) -> list[Tensor]:
        output_weights = weights["output_weight"].split(list(self.widths), -2)
        biases = iter(weights["output_bias"].split(1, -2) if any(self.biased) else ())
        results = []
        for (units, gain), bias_gain, weight in zip(
            self._hidden(x, setting, weights),
            self._bias_gains(x, setting),
            output_weights,
            strict=True,
        ):
            result = units @ (gain.mT * weight)
            results.append(result if bias_gain is None else result + bias_gain * next(biases))
        return results

    def _hidden(
        self, x: Tensor, setting: Setting, weights: Weights
    ) -> Iterator[tuple[Tensor, Tensor]]:
        if self.frozen is not None:
            yield from (block.hidden(x, *setting) for block in self.frozen)
            return
        parts = [weights[site].split(self.hidden_sizes[site], -1) for site in HIDDEN_SITES]
        for block, width, w, b in zip(self.architecture.blocks, self.widths, *parts, strict=True):
            shape = (-1, width)
            yield block.hidden(x, *setting, w.unflatten(-1, shape), b.unflatten(-1, shape))

    def _bias_gains(self, x: Tensor, setting: Setting) -> Iterator[Tensor | None]:
        for block, biased in zip(self.architecture.blocks, self.biased, strict=True):
            if biased:
                unit = setting.units[block.factors[0].unit]
                yield block.amplitude(setting.values, x) * unit.scale("output_bias", x)
            else:
                yield None
