"""Both forms of the output weights' posterior, against the Gaussian's own formulas."""

import pytest
import torch
from torch.distributions import MultivariateNormal

from pyro_gpprior.gaussian.weights import LinearGaussian
from tests.helpers import assert_covariance


def problem(rows, batch=()):
    features = torch.randn(*batch, rows, 4, dtype=torch.float64)
    return features, 0.2 + torch.rand_like(features[..., 0]), torch.randn_like(features[..., 0])


@pytest.mark.parametrize("rows", [3, 9])
def test_moments_and_evidence(rows):
    features, noise, y = problem(rows, batch=(2,))
    joint = features @ features.mT + noise.square().diag_embed()
    gain = features.mT @ joint.inverse()
    mean, posterior = (gain @ y[..., None])[..., 0], LinearGaussian(features, noise, y)
    assert torch.allclose(posterior.best_fit[0][..., 0], mean)
    assert torch.allclose(posterior.log_evidence(), MultivariateNormal(0 * y, joint).log_prob(y))
    covariance = torch.block_diag(*(torch.eye(4) - gain @ features))
    assert_covariance(posterior.sample(20_000) - mean, covariance)
