"""SVI on all of HouseElectric's training rows, scored on all its test rows."""

import resource

import pyro
import pyro.distributions as dist

from benchmarks.common import data_parser, matern, print_table, timed
from pyro_gpprior import AutoRealNVP, GPPriorBNN, datasets, metrics, run_svi, transfer_prior


def main():
    parser = data_parser(__doc__)
    parser.add_argument("--guide", choices=["realnvp", "default"], default="realnvp")
    parser.add_argument("--num-steps", type=int, default=12_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    split = datasets.house_electric(options.data, seed=options.seed)
    x, y, x_test, y_test = (
        part.to(options.device)
        for part in (split.x_train, split.y_train, split.x_test, split.y_test)
    )
    prior = transfer_prior(matern(1.5, ard_num_dims=8), x, disable_progbar=True)
    f = GPPriorBNN(prior, 256, name="f", lengthscale=dist.LogNormal(1.5, 1.0)).to(options.device)

    def model(x, y=None):
        noise = pyro.sample("noise", dist.HalfNormal(x.new_tensor(0.2)))
        with pyro.plate("data", len(x)):
            mean = pyro.deterministic("mean", f(x), event_dim=0)
            pyro.sample("y", dist.Normal(mean, noise), obs=y)

    posterior, seconds = timed(
        run_svi,
        model,
        x,
        y,
        guide=AutoRealNVP(model, init_scale=0.001) if options.guide == "realnvp" else None,
        num_steps=options.num_steps,
        batch_size=1024,
        seed=options.seed,
        disable_progbar=True,
    )
    scoring = {"num_samples": 32, "batch_size": 65_536, "disable_progbar": True}
    mean, _ = posterior.predict_moments(x_test, return_sites=["mean"], **scoring)["mean"]
    nll = -posterior.log_predictive(x_test, y_test, **scoring).mean().item()
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    row = [posterior.method, len(x), metrics.rmse(mean, y_test), nll, round(seconds), gigabytes]
    print_table(["method", "rows", "RMSE", "NLL", "seconds to fit", "peak GB"], [row])


if __name__ == "__main__":
    main()
