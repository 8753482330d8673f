"""Bayesian optimisation with ``GPPriorModel`` and with BoTorch's ``SingleTaskGP``.

Both refit in every round, and share the first points, the priors on the lengthscales, the
acquisition function and its optimiser. Times are CPU seconds.
"""

import argparse
import math
import time
import warnings

import pyro
import pyro.distributions as dist
import torch
from botorch.acquisition import qLogNoisyExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.test_functions import Branin, Hartmann
from gpytorch.kernels import RBFKernel
from gpytorch.mlls import ExactMarginalLogLikelihood

from benchmarks.common import print_table, transfer
from pyro_gpprior import GPPriorBNN, run_svi
from pyro_gpprior.botorch import GPPriorModel

DRAWS = 256


def on_the_cube(problem):
    low, high = problem.bounds
    return lambda x: -problem(low + (high - low) * x)


def rate(x):
    """From about 0.4 to 20, with Branin's three peaks."""
    return 20 / (1 - on_the_cube(Branin())(x) / 6)


# The function, its inputs, its maximum, and whether it is the rate of a count.
PROBLEMS = {
    "branin": (on_the_cube(Branin()), 2, -Branin().optimal_value, False),
    "hartmann": (on_the_cube(Hartmann(6)), 6, -Hartmann(6).optimal_value, False),
    "counts": (rate, 2, 20 / (1 + Branin().optimal_value / 6), True),
}


def single_task_gp(x, y, _):
    model = SingleTaskGP(x, y[:, None])
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def gp_prior_model(x, y, is_count):
    size = x.shape[1]
    prior = transfer(RBFKernel(ard_num_dims=size), (0, 1))
    # SingleTaskGP takes the modes of its log-normal priors. These have their medians there.
    lengthscale = dist.LogNormal(2**0.5 + math.log(size) / 2 - 3, 3**0.5)
    f = GPPriorBNN(prior, name="f", lengthscale=lengthscale)

    def model(x, y=None):
        level = pyro.sample("level", dist.Normal(0.0, 2.0))
        with pyro.plate("data", len(x)):
            eta = level + f(x)
            pyro.sample("y", dist.Poisson(eta.exp()) if is_count else dist.Normal(eta, 0.01), obs=y)

    y = y if is_count else (y - y.mean()) / y.std()
    return GPPriorModel(
        run_svi(model, x, y, num_samples=DRAWS, disable_progbar=True), "f", num_samples=None
    )


def optimise(name, fit, seed, rounds, q):
    """The regret of the row with the best posterior mean, and the seconds to fit and in all."""
    function, size, best, is_count = PROBLEMS[name]
    torch.manual_seed(seed)
    x = torch.quasirandom.SobolEngine(size, True, seed).draw(2 * size + 2, dtype=torch.float64)
    observe = (lambda x: torch.poisson(function(x))) if is_count else function
    y, bounds = observe(x), torch.tensor([[0.0], [1.0]]).double().expand(2, size)
    start, fitting = time.process_time(), 0.0
    for left in reversed(range(rounds + 1)):
        fitting -= time.process_time()
        model = fit(x, y, is_count)
        fitting += time.process_time()
        if left:
            sampler = SobolQMCNormalSampler(torch.Size([DRAWS]), seed)
            acquisition = qLogNoisyExpectedImprovement(model, x, sampler)
            new, _ = optimize_acqf(acquisition, bounds, q, 2, 64, options={"maxiter": 20})
            x, y = torch.cat([x, new]), torch.cat([y, observe(new)])
    chosen = x[model.posterior(x).mean.argmax()]
    return float(best - function(chosen)), fitting, time.process_time() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    for option, default in {"seeds": 10, "rounds": 3, "q": 4}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    options, rows = parser.parse_args(), []
    warnings.simplefilter("ignore")
    for name in options.problems:
        for fit in (single_task_gp, gp_prior_model):
            runs = [optimise(name, fit, s, options.rounds, options.q) for s in range(options.seeds)]
            regret, *seconds = torch.tensor(runs).T
            error = regret.std() / len(regret) ** 0.5
            rows.append([name, fit.__name__, *(float(v.mean()) for v in (regret, error, *seconds))])
    print_table(["problem", "model", "regret", "its error", "fitting", "seconds a run"], rows)
