"""``GPPriorModel``."""

from typing import Any, NoReturn

import torch
from botorch.acquisition.objective import PosteriorTransform, ScalarizedPosteriorTransform
from botorch.exceptions.errors import UnsupportedError
from botorch.models.model import Model
from botorch.posteriors.ensemble import EnsemblePosterior
from botorch.sampling.get_sampler import GetSampler
from botorch.sampling.normal import SobolQMCNormalSampler
from torch import Tensor

from ..infer.function import PosteriorFunction, draws_of
from ..infer.posterior import Posterior


class GPPriorModel(Model):
    """The posterior of the layer ``name``, for BoTorch's Monte Carlo acquisition functions.

    Its samples are the draws of :meth:`Posterior.function`: the layer's own values, before any
    intercept, link or noise. So the likelihood may be any.

    Args:
        posterior: The fit.
        name: The layer's name.
        num_samples: The draws to use. ``None`` takes all.
        seed: Chooses the draws. ``None`` takes a fresh one.
    """

    def __init__(
        self,
        posterior: Posterior,
        name: str,
        *,
        num_samples: int | None = 512,
        seed: int | None = 0,
    ) -> None:
        if not isinstance(posterior, Posterior):
            raise TypeError(f"posterior must be a Posterior, got {type(posterior).__name__}.")
        super().__init__()
        self._fit, self._name = posterior, name
        self._options = {"num_samples": num_samples, "seed": seed}
        self._function = posterior.function(name, num_samples=num_samples, seed=seed)
        self._output_dim = (draws := draws_of(self._function)).network.output_dim
        if draws.batch:
            raise UnsupportedError(
                f"{name!r} has a function for each member of a plate. For several outputs, give "
                "the layer an output_dim."
            )

    @property
    def num_outputs(self) -> int:
        """The layer's ``output_dim``, or one."""
        return self._output_dim or 1

    @property
    def batch_shape(self) -> torch.Size:
        """Empty: it is one model."""
        return torch.Size()

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> EnsemblePosterior:
        """For ``X`` of shape ``(..., q, input_dim)``. Its samples are ``(..., q, num_outputs)``."""
        if observation_noise is not False:
            raise UnsupportedError(
                "GPPriorModel knows the layer, and not the likelihood, so it cannot add "
                "observation_noise. For draws of the observations, use posterior.predict."
            )
        rows = X.flatten(0, -2)
        values = _Values.apply(rows, self._function) if len(rows) else X.new_empty(1, 0)
        values = values.reshape(len(values), *X.shape[:-1], self.num_outputs).movedim(0, -3)
        values = values if output_indices is None else values[..., output_indices]
        if isinstance(posterior_transform, ScalarizedPosteriorTransform):  # It takes only a GP's.
            return _Draws(posterior_transform.evaluate(values)[..., None])
        return posterior_transform(_Draws(values), X=X) if posterior_transform else _Draws(values)

    def condition_on_observations(self, X: Tensor, Y: Tensor, **kwargs: Any) -> "GPPriorModel":
        """A model of ``posterior.update(X, Y)``, for ``(n, input_dim)`` and ``(n, num_outputs)``.

        The Pyro model must take those two arguments, and its noise must be Gaussian.
        """
        if X.ndim != 2 or Y.shape != (len(X), self.num_outputs):
            raise UnsupportedError(
                f"X and Y must be (n, input_dim) and (n, {self.num_outputs}), got {tuple(X.shape)} "
                f"and {tuple(Y.shape)}. GPPriorModel has no batches of fantasies."
            )
        if given := [key for key, value in kwargs.items() if value is not None]:
            raise UnsupportedError(f"The Pyro model decides the noise, so it takes no {given}.")
        Y = Y if self._output_dim else Y[:, 0]
        fit = self._fit.update(X.detach(), Y.detach(), disable_progbar=True)
        return type(self)(fit, self._name, **self._options)

    def fantasize(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raises ``UnsupportedError``. BoTorch calls it without asking whether a model can."""
        raise UnsupportedError(
            "GPPriorModel has no batches of fantasies, as each would take a fit of its own. Use an "
            "acquisition function that needs none, such as qLogNoisyExpectedImprovement."
        )


class _Values(torch.autograd.Function):
    """A function's draws, whose gradient takes one pass, where its own takes one for each input."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, function: PosteriorFunction) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.draws = draws_of(function)
        # A noisy acquisition function repeats its baseline in every batch.
        distinct, places = rows.unique(dim=0, return_inverse=True)
        return torch.atleast_3d(function(distinct)).to(rows)[:, places]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.draws.pulled(*ctx.saved_tensors, grad), None


class _Draws(EnsemblePosterior):
    """One standard normal picks a draw, by its quantile, for all the points of all the batches.

    BoTorch's ``IndexSampler`` picks anew for each batch, so that a candidate's value would depend
    on its place among the others. This also lets the usual normal samplers serve.
    """

    @property
    def base_sample_shape(self) -> torch.Size:
        return torch.Size([*self.batch_shape, 1])

    @property
    def batch_range(self) -> tuple[int, int]:
        return 0, -1

    def rsample(self, sample_shape: torch.Size | None = None) -> Tensor:
        shape = torch.Size([1] if sample_shape is None else sample_shape)
        normals = torch.randn(shape + self.base_sample_shape, device=self.device)
        return self.rsample_from_base_samples(shape, normals)

    def rsample_from_base_samples(self, sample_shape: torch.Size, base_samples: Tensor) -> Tensor:
        if base_samples.is_floating_point():
            places = self.ensemble_size * torch.special.ndtr(base_samples[..., 0])
            base_samples = places.long().clamp_max(self.ensemble_size - 1)
        return super().rsample_from_base_samples(sample_shape, base_samples)


@GetSampler.register(_Draws)
def _sampler(posterior: _Draws, sample_shape: torch.Size, *, seed: int | None = None) -> Any:
    """Sobol points use the draws evenly."""
    return SobolQMCNormalSampler(sample_shape, seed)
