"""The choice of guide, as a table. No model runs here."""

import pytest

from pyro_gpprior.infer.svi.policy import Request, choose
from pyro_gpprior.program.summary import LayerSummary, ModelSummary

BATCHES = {"rows_per_step": 100, "is_split": True}
LENGTHSCALE = {"samples_inputs": True, "learns_inputs": True}


def model(rows, hidden=200, output=100, own=1, marginal=False, subsampled=False, **layer):
    """One layer, ``f``, beside ``own`` latent values. It is open to freezing unless told."""
    weights = hidden + (0 if marginal else output)
    layer = {"is_frozen": not hidden, "may_freeze": bool(hidden)} | layer
    layers = {"f": LayerSummary(weights, hidden, **layer)}
    evaluated = () if marginal else ("f",)
    return ModelSummary(rows, weights + own, weights, layers, evaluated, marginal, subsampled)


def without_layers(latents):
    return ModelSummary(50, latents, 0, {})


def guide():
    pass


@pytest.mark.parametrize(
    ("summary", "options", "frozen", "strategies"),
    [
        (model(50), {}, ["f"], [("laplace", 600), ("mean_field", 2000)]),
        (model(5999), {}, ["f"], [("laplace", 600), ("mean_field", 2000)]),
        (model(6000), {}, [], [("mean_field", 2000)]),
        (model(50, output=63), {}, ["f"], [("laplace", 600), ("full_rank", 2000)]),
        (model(50, output=64), {}, ["f"], [("laplace", 600), ("mean_field", 2000)]),
        (model(50, may_freeze=False), {}, [], [("laplace", 600), ("mean_field", 2000)]),
        (model(50), {"resumed": ("mean_field", False)}, [], [("mean_field", 2000)]),
        (model(50), {"resumed": ("mean_field", True)}, ["f"], [("mean_field", 2000)]),
        (model(50), {"beta": 0.0}, ["f"], [("mean_field", 2000)]),
        (model(50), {"num_steps": 7}, ["f"], [("laplace", 7), ("mean_field", 7)]),
        (model(500), BATCHES, ["f"], [("running_laplace", 2000), ("mean_field", 2000)]),
        (model(500, subsampled=True), {}, ["f"], [("running_laplace", 2000), ("mean_field", 2000)]),
        (model(50_000, hidden=0), BATCHES, [], [("running_laplace", 5000), ("mean_field", 5000)]),
        (model(10**6), BATCHES, [], [("mean_field", 12_000)]),
        (model(50, marginal=True), {}, ["f"], [("full_rank", 600)]),
        (model(50, marginal=True, own=0), {}, ["f"], [("maximum_likelihood", 600)]),
        (model(50, marginal=True, may_freeze=False), {}, [], [("mean_field", 2000)]),
        (without_layers(0), {}, [], [("maximum_likelihood", 600)]),
        (without_layers(64), {}, [], [("full_rank", 2000)]),
        (without_layers(65), {}, [], [("mean_field", 2000)]),
        (model(50), {"guide": guide}, [], [("guide", 2000)]),
    ],
)
def test_the_choice(summary, options, frozen, strategies):
    choice = choose(summary, Request(**options))
    assert list(choice.frozen) == frozen
    assert [(one.key, one.num_steps) for one in choice.strategies] == strategies


@pytest.mark.parametrize(
    ("summary", "options", "index", "said"),
    [
        (model(50), {}, 0, []),
        (model(50, **LENGTHSCALE), {}, 0, []),
        (model(50), {}, 1, ["No sound guide"]),
        (model(50, hidden=0), {}, 1, ["No sound guide"]),
        (model(50, hidden=0, output=20), {}, 1, []),
        (model(500), BATCHES, 0, []),
        (model(500, learns_inputs=True), BATCHES, 0, ["stays near its start"]),
        (model(500, may_freeze=False), BATCHES, 0, ["ignore the data. Drop batch_size"]),
        (model(10**6), BATCHES, 0, []),
        (model(10**6, **LENGTHSCALE), BATCHES, 0, ["Predictions do not need it"]),
        (model(10**6, own=0, **LENGTHSCALE), BATCHES, 0, []),
        (model(50), {"guide": guide}, 0, ["ignore the data. Leave out guide="]),
        (model(50, marginal=True, **LENGTHSCALE), {"guide": guide}, 0, []),
        (model(50, hidden=0, **LENGTHSCALE), {"guide": guide}, 0, ["falsely narrow", "too narrow"]),
    ],
)
def test_what_it_warns_of(summary, options, index, said):
    strategy = choose(summary, Request(**options)).strategies[index]
    messages = [*strategy.warnings, *strategy.caveats]
    assert len(messages) == len(said)
    assert all(
        part in message and "'f'" in message for part, message in zip(said, messages, strict=True)
    )
