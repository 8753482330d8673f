"""The Pyro models that the estimators write.

Each records the ``"mean"`` of a row given the draw, and a regression its ``"variance"`` too.
"""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from .features import GAP, TREND, Encoding
from .function import Functions
from .weights import Sample

# In the targets' spread. Exact targets would drive the noise to zero.
_LEAST_NOISE = 1e-3
_MOST_TRENDS, _MOST_GAPS = 8, 16
_VARIANCE_OF_LOGITS, _VARIANCE_OF_LOG_NOISE = 9.0, 0.5
# Of a normal distribution, over its median absolute deviation.
_SD = 1.4826


class TableModel(ABC):
    """``model(x, y=None, weight=None)``: a function of the inputs, and a slope along each date."""

    # With the other latents, they stay under the hundred that run_svi's own method takes.
    most_lengthscales = 64
    variance = 1.0
    outputs: int | None = None
    # Whether a row's mean is linear in the function and the slopes.
    is_linear = False

    def __init__(self, kernel: Any, encoding: Encoding, x: Tensor, y: np.ndarray) -> None:
        self.functions = Functions(kernel, encoding, x, y, self.most_lengthscales)
        self.f = self.functions.build("f", self.variance, self.outputs)
        self.trends = encoding.inputs_of(TREND)[:_MOST_TRENDS]

    def __call__(self, x: Tensor, y: Tensor | None = None, weight: Tensor | None = None) -> None:
        likelihood = self.rows(x)
        scale = nullcontext() if weight is None else pyro.poutine.scale(scale=weight)
        with scale, pyro.plate("data", len(x)):
            pyro.sample("y", likelihood, obs=y)

    def rows(self, x: Tensor) -> dist.TorchDistribution:
        """Their distribution. Each layer is the attribute of its own name."""
        value = self.f(x)
        if self.trends:
            shape = [len(self.trends), *([self.outputs] if self.outputs else [])]
            slope = pyro.sample("slope", dist.Normal(x.new_zeros(shape), 1.0).to_event())
            value = value + x[:, self.trends] @ slope.to(x)
        return self.likelihood(x, value)

    @abstractmethod
    def likelihood(self, x: Tensor, value: Tensor) -> dist.TorchDistribution:
        """The rows' distribution, given the function's values."""

    def targets(self, y: np.ndarray) -> Tensor:
        """As the model observes them."""
        return torch.tensor(y)


class Classes(TableModel):
    """Where the data says nothing, each class has its overall share.

    Each has a function for its logit. Two need only the difference of theirs.
    """

    def __init__(self, kernel: Any, encoding: Encoding, x: Tensor, sample: Sample) -> None:
        totals = np.bincount(sample.y, sample.weights)
        self.outputs = len(totals) if len(totals) > 2 else None
        self.variance = _VARIANCE_OF_LOGITS * (1 if self.outputs else 2)
        # Each costs several solves of every class.
        self.most_lengthscales = max(self.most_lengthscales // (len(totals) - 1), 8)
        super().__init__(kernel, encoding, x, np.eye(len(totals))[sample.y])
        self.level = x.new_tensor(np.log(totals))

    def targets(self, y: np.ndarray) -> Tensor:
        return torch.tensor(y, dtype=None if self.outputs else self.functions.dtype)

    def likelihood(self, x: Tensor, value: Tensor) -> dist.TorchDistribution:
        if self.outputs:
            pyro.deterministic("mean", (logits := self.level + value).softmax(-1))
            return dist.Categorical(logits=logits)
        logits = self.level.diff() + value
        pyro.deterministic("mean", torch.stack([-logits, logits], -1).sigmoid())
        return dist.Bernoulli(logits=logits)


class Regression(TableModel):
    """It observes ``(y - centre) / unit``."""

    is_linear = True

    def __init__(self, kernel: Any, encoding: Encoding, x: Tensor, sample: Sample) -> None:
        self.centre, self.unit = self.location(sample)
        super().__init__(kernel, encoding, x, (sample.y - self.centre) / self.unit)
        self.gaps = encoding.inputs_of(GAP)

    def location(self, sample: Sample) -> tuple[float, float]:
        _, y, weights = sample
        if not (span := np.ptp(y)):
            return y[0], 1e-6 * (abs(y[0]) or 1)
        centre = np.average(y, weights=weights)
        return centre, span * np.average(((y - centre) / span) ** 2, weights=weights) ** 0.5

    def targets(self, y: np.ndarray) -> Tensor:
        return torch.tensor((y - self.centre) / self.unit, dtype=self.functions.dtype)

    def likelihood(self, x: Tensor, value: Tensor) -> dist.TorchDistribution:
        rows = self.distribution(x, value)
        for name, value in zip(("mean", "variance"), self.moments(rows), strict=True):
            pyro.deterministic(name, value)
        return rows

    def moments(self, rows: Any) -> tuple[Tensor, Tensor]:
        return rows.mean, rows.variance

    def distribution(self, x: Tensor, value: Tensor) -> dist.TorchDistribution:
        return dist.Normal(value, self.noise(x))

    def noise(self, x: Tensor) -> Tensor:
        """What a missing value would have explained is noise too, in its rows alone."""
        variance = pyro.sample("noise", dist.HalfNormal(x.new_ones(()))) ** 2 + _LEAST_NOISE**2
        if self.gaps:
            gaps = x[:, self.gaps]
            gaps = gaps if len(self.gaps) <= _MOST_GAPS else gaps.sum(1, keepdim=True)
            prior = dist.HalfNormal(x.new_full(gaps.shape[1:], len(self.gaps) ** -0.5))
            added = pyro.sample("noise_of_gaps", prior.to_event(1))
            variance = variance + (gaps * added**2).sum(-1)
        return variance.sqrt()


class Student(Regression):
    def location(self, sample: Sample) -> tuple[float, float]:
        centre = float(np.median(sample.y))
        return centre, _SD * np.median(abs(sample.y - centre)) or super().location(sample)[1]

    def moments(self, rows: Any) -> tuple[Tensor, Tensor]:
        """PyTorch's own index by a mask, which ``vmap`` cannot run."""
        return rows.loc, rows.scale**2 * rows.df / (rows.df - 2)

    def distribution(self, x: Tensor, value: Tensor) -> dist.TorchDistribution:
        # Above two, the variance exists.
        freedom = 2 + pyro.sample("freedom", dist.Gamma(x.new_tensor(2.0), 0.1))
        return dist.StudentT(freedom, value, self.noise(x))


class Heteroscedastic(Regression):
    most_lengthscales = 32

    def __init__(self, kernel: Any, encoding: Encoding, x: Tensor, sample: Sample) -> None:
        super().__init__(kernel, encoding, x, sample)
        self.g = self.functions.build("g", _VARIANCE_OF_LOG_NOISE)

    def noise(self, x: Tensor) -> Tensor:
        level = pyro.sample("log_noise", dist.Normal(x.new_tensor(-1.0), 1.5))
        return _LEAST_NOISE + (level + self.g(x)).exp()


class Poisson(Regression):
    is_linear = False

    def __init__(self, kernel: Any, encoding: Encoding, x: Tensor, sample: Sample) -> None:
        if sample.y.min() < 0:
            raise ValueError(f"likelihood='poisson' needs counts, but y holds {sample.y.min():g}.")
        super().__init__(kernel, encoding, x, sample)
        self.rate = max(float(sample.y @ sample.weights), 0.5) / float(sample.weights.sum())

    def location(self, sample: Sample) -> tuple[float, float]:
        return 0.0, 1.0

    def distribution(self, x: Tensor, value: Tensor) -> dist.TorchDistribution:
        # A count over an exposure, which is then its weight, need not be whole.
        return dist.Poisson(self.rate * value.exp(), validate_args=False)


LIKELIHOODS = {
    "normal": Regression,
    "student": Student,
    "poisson": Poisson,
    "heteroscedastic": Heteroscedastic,
}
