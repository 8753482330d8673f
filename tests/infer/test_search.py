import pytest
import torch
from pyro_gpprior.infer.auto.evidence import Fitted
from tqdm.auto import tqdm

from pyro_gpprior.infer.nested.optimise import Search

MODE = torch.tensor([0.3, 4.0], dtype=torch.float64)


class Gaussian:
    """An evidence whose mode and curvature are known."""

    def __init__(self, *precisions):
        self.precision = torch.tensor(precisions, dtype=torch.float64)

    def __call__(self, theta):
        gradient = self.precision * (MODE - theta)
        return Fitted(-float(gradient @ (MODE - theta)) / 2, gradient, None, None, None, None)

    def keep(self, here):
        pass


@pytest.mark.parametrize("sharp", [1.0, 1e2, 1e4, 1e6])
def test_a_sharp_axis_does_not_hide_a_long_slope(sharp):
    evidence, search = Gaussian(sharp, 0.25), Search(0 * MODE, tqdm(disable=True))
    assert search.settle(evidence, evidence(search.theta), 150).value > -0.05
    torch.testing.assert_close(search.covariance, (1 / evidence.precision).diag())
    assert search.is_settled
