"""What each of two ranks runs for test_ranks.py. Its first argument is a folder for the results."""

import os
import signal
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pyro
import pytest
import torch
import torch.distributed as distributed
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroParam

from pyro_gpprior import GPPriorBNN
from pyro_gpprior.infer import budget
from pyro_gpprior.latent.marginal import Marginal
from tests.helpers import matern, normal_mean, rbf, regression, svi, transfer
from tests.infer.test_training import Crash, acting_at, crash

X = torch.linspace(-3, 3, 30, dtype=torch.float64)
Y = X.sin() + 0.2 * (37 * X).cos()
MANY_X = torch.linspace(-3, 3, 1200, dtype=torch.float64)
MANY_Y = MANY_X.sin() + 0.2 * torch.randn(1200, generator=torch.Generator().manual_seed(0))
RESUMABLE = {"num_steps": 30, "batch_size": 4, "num_samples": 2, "checkpoint_every": 10}


def one_gradient(prior, x, y, start=2.0, **options):
    """With a learning rate of one, the parameters after a step hold its whole gradient."""
    model = regression(GPPriorBNN(prior, 4, name="f", outputscale=PyroParam(start)), noise=5.0)
    guide = AutoNormal(model)
    fit = svi(model, x, y, guide=guide, optim=pyro.optim.SGD({"lr": 1.0}), num_steps=1, **options)
    return {"loss": fit.losses, **fit.params, **guide.state_dict()}


def searched(model, rows, checkpoint, stop):
    """The solves that a fit takes, and its draws of the noise unless it crashes at the ``stop``."""
    solve, calls, draws = Marginal.__call__, [], torch.empty(0)

    def counted(*args, **kwargs):
        calls.append(None)
        return crash() if len(calls) == stop else solve(*args, **kwargs)

    with patch.object(Marginal, "__call__", counted), suppress(Crash):
        draws = svi(model, *rows, checkpoint=checkpoint, num_samples=5).samples["noise"]
    return len(calls), draws


def main(folder):
    distributed.init_process_group("gloo")
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "There are fewer than|Interrupted at step")
    rank, prior, results = distributed.get_rank(), transfer(rbf(), (-3, 3)), {}

    def shard(cut, *columns):
        return [column[cut:] if rank else column[:cut] for column in columns]

    for cut in (15, 4):
        options = {"start": 2.0 + rank, "seed": rank, "num_samples": 1}
        results[f"cut {cut}"] = one_gradient(prior, *shard(cut, X, Y), **options)
    levels = [torch.zeros(9), torch.full((30,), 2.0)][rank]
    fit = svi(normal_mean, levels, batch_size=3 + rank, num_steps=300, num_particles=2)
    results["batches"] = fit.samples
    model = regression(GPPriorBNN(prior, 32, name="f"))
    results["default"] = svi(model, *shard(10, X, Y), num_samples=400).predict(X)

    model = regression(GPPriorBNN(prior, "auto", name="f"))
    results["auto"] = svi(model, *shard(10, X, Y), num_samples=400).predict(X)
    budget.EXACT_ROWS, budget.SAMPLED_ROWS = 600, 300
    results["streamed"] = svi(model, *shard(400, MANY_X, MANY_Y), num_samples=400).predict(X)
    budget.ANCHORS_ON_MANY_ROWS = 3
    fit = svi(model, *shard(400, MANY_X, MANY_Y), num_steps=40, num_samples=40)
    results["learned"] = fit.predict(X)
    assert "learned" in fit.method
    budget.ROWS_FOR_NEIGHBOURS = 600
    model = regression(GPPriorBNN(transfer(matern(0.5), (-3, 3)), name="f"))
    fit = svi(model, *shard(400, MANY_X, MANY_Y), num_samples=400)
    results["neighbours"] = fit.predict(X)
    assert "neighbours" in fit.method

    model = regression(GPPriorBNN(transfer(matern(0.5), (-3, 3)), name="f"), None)
    results["searches"] = [
        searched(model, shard(400, MANY_X, MANY_Y), folder / "search", stop) for stop in (8, None)
    ]
    results["searches"].append(searched(model, shard(400, MANY_X, MANY_Y), None, None))

    with pytest.raises(ValueError, match="same rows"):
        svi(normal_mean, Y)

    (y,) = shard(11, Y)
    model = acting_at(5 * rank or -1, lambda: signal.raise_signal(signal.SIGINT), normal_mean)
    results["interrupted"] = svi(model, y, **RESUMABLE).losses
    results["whole"] = svi(normal_mean, y, **RESUMABLE).losses
    with suppress(Crash):
        svi(acting_at(14, crash, normal_mean), y, checkpoint=folder / "both", **RESUMABLE)
    model = acting_at(21, crash, normal_mean)
    results["resumed"] = svi(model, y, checkpoint=folder / "both", **RESUMABLE).losses
    torch.save(results, folder / f"rank{rank}")

    # The rank that writes the checkpoints dies, so the other must write the last one.
    model = acting_at(-1 if rank else 14, lambda: os._exit(1), normal_mean)
    svi(model, y, checkpoint=folder / "lost", **RESUMABLE)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
