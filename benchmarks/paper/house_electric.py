"""Table 2 and Figure 6: the paper's model on HouseElectric, by SVI on all the training rows."""

import warnings
from functools import partial

import pyro
import pyro.distributions as dist
from pyro.nn import PyroParam

from benchmarks.common import matern, print_table, rms, transfer
from benchmarks.paper.keeping import kept
from pyro_gpprior import AutoRealNVP, GPPriorBNN, datasets, run_svi

WIDTH, BATCH, DRAWS = 128, 1024, 16
# Couplings and hidden units.
FLOWS = [(2, 8), (4, 32), (16, 32)]
QUIET = {"disable_progbar": True}


def regression(prior, lengthscale):
    f = GPPriorBNN(prior, WIDTH, name="f", lengthscale=lengthscale)

    def model(x, y=None):
        noise = pyro.sample("noise", dist.HalfNormal(0.2))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x), noise), obs=y)

    return model


def variations(data, steps=1500, keep=""):
    """Table 2 and Figure 6: the lengthscale, beta and the size of the flow."""
    warnings.filterwarnings("ignore", "SVI has not converged")
    x, y, x_test, y_test = vars(datasets.house_electric(data)).values()
    prior, rows = transfer(matern(1.5), x), []

    def fit(lengthscale, flow, beta):
        model = regression(prior, lengthscale)
        guide = flow and AutoRealNVP(model, num_transforms=flow[0], hidden_dim=flow[1])
        sizes = {"batch_size": BATCH, "num_steps": steps, "num_samples": DRAWS}
        posterior = run_svi(model, x, y, guide=guide, beta=beta, **sizes, **QUIET)
        mean, _ = posterior.predict_moments(x_test, return_sites=["f.value"], **QUIET)["f.value"]
        nll = -posterior.log_predictive(x_test, y_test, **QUIET).mean().item()
        used = float(posterior.params.get("f.lengthscale", lengthscale))
        return [posterior.method, used, f"{rms(mean - y_test):.4f}", f"{nll:.3f}"]

    def add(name, lengthscale, flow=None, beta=1.0):
        run = partial(fit, lengthscale, flow, beta)
        result = kept(keep, f"house, {steps}, {name}, {flow}", run)
        rows.append([name, flow or "", *result])
        return rows[-1][3]

    learned = add("learned lengthscale", PyroParam(4.0))
    add("beta 0.4", learned, beta=0.4)
    add("a tenth of the lengthscale", learned / 10)
    add("ten times the lengthscale", learned * 10)
    for flow in FLOWS:
        add("the learned lengthscale, held", learned, flow)
    print_table(["variation", "flow", "method", "lengthscale", "RMSE", "NLL"], rows)
