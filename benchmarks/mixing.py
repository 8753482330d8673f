"""Default ``run_nuts`` at width "auto", with every hyperparameter inferred."""

import math

import pyro
import pyro.distributions as dist
from gpytorch.kernels import ScaleKernel

from benchmarks.common import (
    matern,
    maximise_evidence,
    plain_model,
    print_table,
    rbf,
    read_csv,
    run_chosen,
    timed,
    transfer,
    uci_split,
)
from pyro_gpprior import GPPriorBNN, metrics, run_nuts
from pyro_gpprior._util.exact_gp import exact_posterior


def report(model, x, y):
    posterior, seconds = timed(run_nuts, model, x, y)
    summary = posterior.summary()
    print(posterior.method, summary.round(3).to_string(), sep="\n", end="\n\n")
    sizes = [round(summary[column].min()) for column in ("ess_bulk", "ess_tail")]
    row = [round(seconds), *sizes, f"{summary['r_hat'].max():.3f}"]
    print_table(["seconds", "smallest bulk ESS", "smallest tail ESS", "largest R-hat"], [row])
    return posterior


def boston(data, split=0):
    """Thirteen lengthscales, beside an exact GP at its most likely hyperparameters."""
    x, y, x_test, y_test, unit = uci_split(data, "boston", split)
    typical = math.sqrt(2 * x.shape[1])
    kernel = ScaleKernel(rbf(typical, ard_num_dims=x.shape[1])).double()
    lengthscale, outputscale = dist.LogNormal(math.log(typical), 1.0), dist.LogNormal(0.1, 1.0)
    f = GPPriorBNN(transfer(kernel, x), "auto", lengthscale=lengthscale, outputscale=outputscale)
    posterior = report(plain_model(f), x, y)
    mean, _ = posterior.predict_moments(x_test)["mean"]
    scores = {"`run_nuts`": (mean, posterior.log_predictive(x_test, y_test))}
    noise = maximise_evidence(kernel, x, y)
    mean, sd = exact_posterior(kernel, x, y, noise, x_test)
    scores["exact GP"] = mean, dist.Normal(mean, (sd**2 + noise**2).sqrt()).log_prob(y_test)
    rows = [
        [name, unit * metrics.rmse(mean, y_test), math.log(unit) - densities.mean().item()]
        for name, (mean, densities) in scores.items()
    ]
    print_table(["model", "RMSE", "NLL"], rows)


def mcycle(data):
    """A layer for the mean and one for the log noise."""
    x, y = ((one - one.mean()) / one.std() for one in read_csv(data / "mcycle.csv"))
    prior, lengthscale = transfer(matern(), x), dist.LogNormal(0.0, 1.0)
    f, g = (GPPriorBNN(prior, "auto", name=name, lengthscale=lengthscale) for name in "fg")

    def model(x, y=None):
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x), (level + g(x)).exp()), obs=y)

    report(model, x, y)


if __name__ == "__main__":
    run_chosen(__doc__, [boston, mcycle])
