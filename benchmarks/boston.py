"""NUTS on one split of the Boston housing data, beside an exact GP."""

import math

import pyro
import pyro.distributions as dist
from gpytorch.kernels import ScaleKernel

from benchmarks.common import data_parser, maximise_evidence, print_table, rbf, timed, uci_split
from pyro_gpprior import GPPriorBNN, metrics, run_nuts, transfer_prior
from pyro_gpprior._util.exact_gp import exact_posterior


def main():
    parser = data_parser(__doc__)
    parser.add_argument("--split", type=int, default=0)
    parser.add_argument("--width", type=int, default=128)
    options = parser.parse_args()
    x, y, x_test, y_test, unit = uci_split(options.data, "boston", options.split)
    typical = math.sqrt(2 * x.shape[1])
    kernel = ScaleKernel(rbf(typical, ard_num_dims=x.shape[1])).double()
    f = GPPriorBNN(
        transfer_prior(kernel, x, disable_progbar=True),
        options.width,
        name="f",
        lengthscale=dist.LogNormal(math.log(typical), 1.0),
        outputscale=dist.LogNormal(0.1, 1.0),
    )

    def model(x, y=None):
        noise = pyro.sample("noise", dist.HalfNormal(0.5))
        pyro.sample("y", f.marginal(x, noise), obs=y)

    posterior, seconds = timed(run_nuts, model, x.float(), y.float(), disable_progbar=True)
    summary = posterior.summary()
    print(summary.round(3).to_string(), end="\n\n")
    values = summary.loc[f"f.value ({len(x)} values)"]
    mean, _ = posterior.predict_moments(x_test)["f.value"]
    nll = math.log(unit) - posterior.log_predictive(x_test, y_test).mean().item()
    scores = [unit * metrics.rmse(mean, y_test), nll, values["r_hat"], round(values["ess_bulk"])]
    rows = [[f"network, width {options.width}", *scores, round(seconds)]]

    noise, seconds = timed(maximise_evidence, kernel, x, y)
    mean, sd = exact_posterior(kernel, x, y, noise, x_test)
    log_density = dist.Normal(mean, (sd**2 + noise**2).sqrt()).log_prob(y_test).mean().item()
    scores = [unit * metrics.rmse(mean, y_test), math.log(unit) - log_density, "", ""]
    rows.append(["exact GP, fitted ARD", *scores, round(seconds)])
    print_table(["model", "RMSE", "NLL", "largest R-hat", "smallest ESS", "seconds"], rows)


if __name__ == "__main__":
    main()
