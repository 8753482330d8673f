"""A basis with an output layer: how the weights are laid out, and the function that they give."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._util.checks import check_count
from .architecture import Setting
from .backend import backend_of, total
from .bases import RESIDUAL, Basis, Weights

OUTPUT_SITES = ("output_weight", "output_bias")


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
    r""":math:`f(x) = \Phi(x) w + s_b b`, with a column of :math:`w` and :math:`b` for each output.

    It holds no weights. ``shapes`` has the shape of each, all standard normal, by site. Methods
    take ``x`` as ``(..., rows, input_dim)``, and broadcast any batch of it, weights and setting.
    """

    def __init__(self, basis: Basis, output_dim: int | None = None) -> None:
        self.basis, self.architecture, self.widths = basis, basis.architecture, basis.widths
        self.output_dim = self.architecture.num_tasks or output_dim
        self.biased = [b.has_output_bias(self.architecture.units) for b in self.architecture.blocks]
        outputs = () if self.output_dim is None else (self.output_dim,)
        self.shapes = basis.shapes | {"output_weight": (sum(self.widths), *outputs)}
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
        return total(self.components(x, setting, weights))

    def components(self, x: Tensor, setting: Setting, weights: Weights) -> list[Tensor]:
        """Each block's share of the function."""
        xp = backend_of(x)
        weights = self.in_columns({site: xp.cast(weight, x) for site, weight in weights.items()})
        per_row = math.prod(weights["output_weight"].shape[:-1])
        results = xp.by_chunks(self.functions(setting, weights), x, per_row, len(self.widths))
        return results if self.output_dim else [result.squeeze(-1) for result in results]

    def in_columns(self, weights: Weights) -> Weights:
        """With a last axis of outputs, even for one, and with the tasks' covariance across it."""
        outputs = {site: weights[site] for site in (*OUTPUT_SITES, RESIDUAL) if site in weights}
        if self.output_dim is None:
            outputs = {site: weight[..., None] for site, weight in outputs.items()}
        if (root := self.architecture.task_root) is not None:
            outputs = {site: w @ backend_of(w).cast(root, w).T for site, w in outputs.items()}
        return {**weights, **outputs}

    def functions(self, setting: Setting, weights: Weights) -> Callable[[Tensor], list[Tensor]]:
        """From ``x`` to each block's share, for any number of columns of output weights.

        What does not depend on ``x`` is solved once.
        """
        weight = weights["output_weight"]
        outputs = backend_of(weight).split(weight, self.widths, -2)
        without_biases = self.basis.functions(setting, weights, outputs)

        def functions(x: Tensor) -> list[Tensor]:
            biases = (weights["output_bias"][..., i : i + 1, :] for i in range(sum(self.biased)))
            pairs = zip(without_biases(x), self.bias_gains(x, setting), strict=True)
            return [value if gain is None else value + gain * next(biases) for value, gain in pairs]

        return functions

    def features(self, x: Tensor, setting: Setting, weights: Weights) -> Tensor:
        """The function is this matrix times the output weights followed by the output biases."""
        xp = backend_of(x)
        blocks = self.basis.blocks(x, setting, {s: xp.cast(w, x) for s, w in weights.items()})
        columns = [units * gain for units, gain in blocks]
        return xp.join_columns(columns + [g for g in self.bias_gains(x, setting) if g is not None])

    def covariance(self, x1: Tensor, x2: Tensor, setting: Setting) -> Tensor:
        """Of one output: that of fixed features, or else the prior's, which sampled ones have."""
        if self.basis.shapes:
            return self.architecture.covariance(x1, x2, setting)
        self.architecture.check_covariance_size(x1, x2)
        return self.features(x1, setting, {}) @ self.features(x2, setting, {}).mT

    def column_blocks(self) -> Tensor:
        """The block that each column of :meth:`features` belongs to."""
        blocks = torch.arange(len(self.widths))
        return torch.cat([blocks.repeat_interleave(torch.tensor(self.widths)), blocks[self.biased]])

    def bias_gains(self, x: Tensor, setting: Setting) -> Iterator[Tensor | None]:
        """The scale of each block's output bias, if it has one."""
        for block, biased in zip(self.architecture.blocks, self.biased, strict=True):
            if biased:
                unit = setting.units[block.factors[0].unit]
                yield block.amplitude(setting.values, x) * unit.scale("output_bias", x)
            else:
                yield None
