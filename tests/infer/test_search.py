from types import SimpleNamespace

import pytest
import torch
from tqdm.auto import tqdm

from pyro_gpprior.infer.nested.optimise import Search
from pyro_gpprior.infer.nested.solvers import Costed

MODE = torch.tensor([0.3, 4.0], dtype=torch.float64)


def gaussian(precision):
    """A marginal likelihood whose mode and curvature are known."""

    def marginal(thetas, start, **options):
        gradient = precision * (MODE - thetas)
        return SimpleNamespace(value=-(gradient * (MODE - thetas)).sum(1) / 2, gradient=gradient)

    return Costed(marginal, work=1.0, at_once=2)


@pytest.mark.parametrize("sharp", [1.0, 1e2, 1e4, 1e6])
def test_a_sharp_axis_does_not_hide_a_long_slope(sharp):
    objective = gaussian(precision := torch.tensor([sharp, 0.25], dtype=torch.float64))
    search = Search(0 * MODE, tqdm(disable=True), axes=[0, 1])
    here = objective.at(search.theta, with_gradient=True)
    assert search.settle(objective, here, 150).value > -0.05
    torch.testing.assert_close(search.covariance, (1 / precision).diag())
    assert search.is_settled
