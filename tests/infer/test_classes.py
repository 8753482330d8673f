"""Many classes, whose functions are solved for one at a time."""

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_gpprior.infer import budget
from tests.helpers import assert_matches, elliptical_slice, gram, matern, points, rms, scaled
from tests.infer.auto_helpers import DRAWS, auto, svi, values

ROWS, NEW, CLASSES = 40, 10, 5
APART = "a class at a time"
KERNEL = scaled(matern(0.5, 2.0), 2.0)


@pytest.fixture(autouse=True)
def _any_size_is_large(monkeypatch):
    monkeypatch.setattr(budget, "JOINT_PREDICTORS", 0)
    monkeypatch.setattr(budget, "JOINT_STEP", 0)


def classifier(f):
    def model(x, y=None):
        logits = f(x)
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Categorical(logits=logits), obs=y)

    return model


def labelled():
    root = torch.linalg.cholesky(gram(KERNEL, x := points(ROWS + NEW, 2, 2)))
    return (
        x,
        root,
        dist.Categorical(logits=root[:ROWS] @ torch.randn(len(x), CLASSES).double()).sample(),
    )


@pytest.mark.slow
@pytest.mark.parametrize("is_refined", [True, False])
def test_the_probabilities_match_elliptical_slice_sampling(monkeypatch, is_refined):
    if not is_refined:
        monkeypatch.setattr(budget, "REFINEMENT", 0)
    x, root, y = labelled()

    def log_likelihood(draws):
        logits = draws.unflatten(-1, (-1, CLASSES))[:, :ROWS]
        return dist.Categorical(logits=logits).log_prob(y).sum(-1)

    chains = elliptical_slice(
        torch.kron(root.contiguous(), torch.eye(CLASSES)), log_likelihood, 500, warmup=300
    )
    wanted = (logits := chains.unflatten(-1, (-1, CLASSES))[:, ROWS:]).softmax(-1)
    posterior = svi(classifier(auto(KERNEL, 2, output_dim=CLASSES)), x[:ROWS], y, num_samples=2000)
    found = (own := values(posterior, x[ROWS:])).softmax(-1)
    assert abs((own.std(0) / logits.std(0)).mean() - 1) < 0.05
    assert APART in posterior.method
    assert rms((found.mean(0) - wanted.mean(0)) / wanted.std(0)) < 0.08
    assert abs((found.std(0) / wanted.std(0)).mean() - 1) < 0.08


def test_the_average_of_the_classes_keeps_its_prior(monkeypatch):
    monkeypatch.setattr(budget, "REFINEMENT", 0)
    x, _, y = labelled()
    posterior = svi(classifier(auto(KERNEL, 2, output_dim=CLASSES)), x[:ROWS], y)
    assert APART in posterior.method
    assert_matches(values(posterior, x[:10]).mean(-1), 0.0, (2 / CLASSES) ** 0.5, DRAWS)


def test_the_evidence_finds_the_lengthscale_that_the_joint_solver_does(monkeypatch):
    x, _, y = labelled()
    f = auto(KERNEL, 2, output_dim=CLASSES, lengthscale=dist.LogNormal(torch.tensor(-1.0), 1.0))
    first = svi(classifier(f), x[:ROWS], y, num_samples=50)
    monkeypatch.setattr(budget, "JOINT_PREDICTORS", 1000)
    second = svi(classifier(f), x[:ROWS], y, num_samples=50)
    assert APART in first.method and APART not in second.method
    apart, joint = (one.samples["f.lengthscale"].log() for one in (first, second))
    assert joint.mean() > -1 + joint.std() and abs(apart.mean() - joint.mean()) < joint.std() / 2


def test_multinomial_counts_are_so_many_labels(monkeypatch):
    monkeypatch.setattr(budget, "JOINT_PREDICTORS", 1000)
    x, f = points(8, 2, 2), auto(KERNEL, 2, output_dim=3)
    labels = torch.randint(3, (8, 6))

    def model(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Multinomial(6, logits=f(x)), obs=y)

    counted = svi(model, x, torch.eye(3)[labels].sum(1))
    wanted = values(svi(classifier(f), x.repeat_interleave(6, 0), labels.flatten()), x).diff()
    assert counted.method.startswith("SVI")
    assert_matches(values(counted, x).diff(), wanted.mean(0), wanted.std(0), DRAWS / 2)


def test_outputs_with_correlated_noise_are_solved_for_together():
    (x, _, _), f = labelled(), auto(KERNEL, 2, output_dim=2)
    root = torch.tensor([[0.3, 0.0], [0.28, 0.1]]).double()

    def model(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.MultivariateNormal(f(x), scale_tril=root), obs=y)

    assert APART not in svi(model, x, x.sin() + torch.randn_like(x) @ root.T, num_samples=10).method
