"""Input past a limit is refused before it is allocated. Each case would take terabytes or hours."""

import re
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch
from gpytorch import kernels as gk

from pyro_gpprior import AutoRealNVP, GPPriorBNN, metrics, plots
from pyro_gpprior._util import limits
from pyro_gpprior.distributions import HierarchicalGP
from tests.helpers import marginal, normal_mean, nuts, rbf, regression, svi, transfer

X = torch.linspace(-3, 3, 8)
MANY = torch.zeros(1).expand(10**6)


def in_groups(f):
    def model(x):
        with pyro.plate("groups", 10**7, dim=-2):
            f(x)

    return model


def flow(**options):
    model = regression(lambda x: pyro.sample("z", dist.Normal(x, 1.0)))
    return AutoRealNVP(model, **options)(X, X)


CASES = {
    "inputs": lambda _: transfer(rbf(), (0, 1), input_dim=10**12),
    "transposed rows": lambda _: transfer(rbf(), torch.rand(2, 30_000)),
    "tasks": lambda _: transfer(gk.MultitaskKernel(rbf(), 10**6), (0, 1)),
    "mixtures": lambda _: transfer(gk.SpectralMixtureKernel(10**6), (0, 1)),
    "functions": lambda _: transfer(HierarchicalGP(rbf()), (0, 1), num_functions=10**12),
    "networks": lambda _: transfer(
        rbf(), (0, 1), moment_penalty=1, width=2**20, num_functions=9999
    ),
    "width": lambda prior: prior.weight_dist(10**12),
    "layer": lambda prior: GPPriorBNN(prior, 10**12, freeze_hidden=True),
    "outputs": lambda prior: GPPriorBNN(prior, output_dim=10**12),
    "chains": lambda _: nuts(normal_mean, X, num_chains=10**6, num_samples=1),
    "NUTS draws": lambda _: nuts(normal_mean, X, num_samples=10**12),
    "auto draws": lambda prior: svi(regression(GPPriorBNN(prior, "auto")), X, X, num_samples=10**7),
    "network draws": lambda prior: prior.function_dist(X, 10**6).sample((10**6,)),
    "GP draws": lambda _: HierarchicalGP(rbf())(X, 10**12),
    "curves": lambda prior: plots.prior_draws(prior, rbf(), X, num_samples=10**6),
    "pairs": lambda _: metrics.compare(torch.rand(10**5, 1), torch.rand(2000, 1)),
    "draws": lambda _: svi(normal_mean, X, num_samples=10**12),
    "particles": lambda _: svi(normal_mean, X, num_particles=10**12),
    "weight draws": lambda prior: svi(
        marginal(GPPriorBNN(prior, 10**4, freeze_hidden=True)), X, X, num_samples=10**7
    ),
    "rows for SVI": lambda prior: svi(regression(GPPriorBNN(prior, 20_000)), MANY, MANY),
    "rows for NUTS": lambda prior: nuts(regression(GPPriorBNN(prior, 10**5)), MANY, MANY),
    "groups": lambda prior: svi(in_groups(GPPriorBNN(prior, 10**5)), X),
    "flow's weights": lambda _: flow(hidden_dim=10**7),
    "flow's depth": lambda _: flow(num_transforms=10**7),
}


@pytest.mark.filterwarnings("ignore:Every step will use all")
@pytest.mark.parametrize("case", CASES)
def test_too_much_is_refused_with_a_remedy(rbf_prior, case):
    with pytest.raises(ValueError, match=r"limit (of|is) \d.*\. [A-Z]"):
        CASES[case](rbf_prior)


def test_the_manual_states_every_limit():
    page = (Path(__file__).parents[1] / "docs/reference/sizes.md").read_text(encoding="utf-8")
    stated = set(re.findall(r"\| ([\d,]+) \|", page))
    assert {f"{v.most:,}" for v in vars(limits).values() if isinstance(v, limits.Limit)} <= stated


def test_svi_refuses_an_oversized_latent_without_drawing_it():
    drawn = []

    class Undrawn(dist.Normal):
        def rsample(self, sample_shape=()):
            drawn.append(self)
            raise MemoryError

    def model(y):
        pyro.sample("z", Undrawn(torch.zeros(()).expand(2**15, 2**14), 1.0, validate_args=False))

    with pytest.raises(ValueError, match="size of the site 'z'"):
        svi(model, torch.ones(3))
    assert not drawn
