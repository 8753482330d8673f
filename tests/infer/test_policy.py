"""The choice of guide, as a table. No model runs here."""

import pytest

from pyro_gpprior import AutoRealNVP
from pyro_gpprior.infer.svi.policy import Request, choose
from pyro_gpprior.program.summary import LayerSummary, ModelSummary

BATCHES = {"rows_per_step": 100, "is_split": True}
LENGTHSCALE = {"samples_inputs": True, "learns_inputs": True}


def on_all_rows(steps=600):
    return [("variational", steps), ("laplace", steps)]


def on_batches(steps=2000):
    return [("running_variational", steps), ("running_laplace", steps)]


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


FLOW = {"guide": AutoRealNVP(guide)}
FLOW_ALONE = ("AutoRealNVP", 2000)
FLOWS = [("flow_over_variational", 600), ("flow_over_laplace", 600), FLOW_ALONE]


@pytest.mark.parametrize(
    ("summary", "options", "frozen", "strategies"),
    [
        (model(50), {}, ["f"], [*on_all_rows(), ("mean_field", 2000)]),
        (model(5999), {}, ["f"], [*on_all_rows(), ("mean_field", 2000)]),
        (model(6000), {}, [], [("mean_field", 2000)]),
        (model(50, output=63), {}, ["f"], [*on_all_rows(), ("full_rank", 2000)]),
        (model(50, output=64), {}, ["f"], [*on_all_rows(), ("mean_field", 2000)]),
        (model(50, may_freeze=False), {}, [], [*on_all_rows(), ("mean_field", 2000)]),
        (model(50), {"resumed": ("mean_field", False)}, [], [("mean_field", 2000)]),
        (model(50), {"resumed": ("mean_field", True)}, ["f"], [("mean_field", 2000)]),
        (
            model(50),
            {"resumed": ("laplace", True)},
            ["f"],
            [("laplace", 600), ("mean_field", 2000)],
        ),
        (model(50), {"beta": 0.0}, ["f"], [("mean_field", 2000)]),
        (model(50), {"num_steps": 7}, ["f"], [*on_all_rows(7), ("mean_field", 7)]),
        (model(500), BATCHES, ["f"], [*on_batches(), ("mean_field", 2000)]),
        (model(500, subsampled=True), {}, ["f"], [*on_batches(), ("mean_field", 2000)]),
        (model(50_000, hidden=0), BATCHES, [], [*on_batches(5000), ("mean_field", 5000)]),
        (model(10**6), BATCHES, [], [("mean_field", 12_000)]),
        (model(50, marginal=True), {}, ["f"], [("full_rank", 600)]),
        (model(50, marginal=True, own=0), {}, ["f"], [("maximum_likelihood", 600)]),
        (model(50, marginal=True, may_freeze=False), {}, [], [("mean_field", 2000)]),
        (without_layers(0), {}, [], [("maximum_likelihood", 600)]),
        (without_layers(64), {}, [], [("full_rank", 2000)]),
        (without_layers(65), {}, [], [("mean_field", 2000)]),
        (model(50), {"guide": guide}, [], [("guide", 2000)]),
        (model(50), FLOW, [], FLOWS),
        (model(50, hidden=0), FLOW, [], FLOWS),
        (model(50), FLOW | {"resumed": ("AutoRealNVP", False)}, [], [FLOW_ALONE]),
        (model(50), FLOW | {"resumed": ("flow_over_laplace", False)}, [], FLOWS[1:]),
        (model(50), FLOW | {"beta": 0.0}, [], [FLOW_ALONE]),
        (model(500), FLOW | BATCHES, [], [FLOW_ALONE]),
        (model(6000), FLOW, [], [FLOW_ALONE]),
        (model(50, marginal=True), FLOW, [], [FLOW_ALONE]),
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
        (model(50), {}, -1, ["No sound guide"]),
        (model(50, hidden=0), {}, -1, ["No sound guide"]),
        (model(50, hidden=0, output=20), {}, -1, []),
        (model(500), BATCHES, 0, []),
        (model(500, learns_inputs=True), BATCHES, 0, ["stays near its start"]),
        (model(500, may_freeze=False), BATCHES, 0, ["ignore the data. Drop batch_size"]),
        (model(10**6), BATCHES, 0, []),
        (model(10**6, **LENGTHSCALE), BATCHES, 0, ["Predictions do not need it"]),
        (model(10**6, own=0, **LENGTHSCALE), BATCHES, 0, []),
        (model(50), {"guide": guide}, 0, ["ignore the data. Leave out guide="]),
        (model(50, marginal=True, **LENGTHSCALE), {"guide": guide}, 0, []),
        (model(50, hidden=0, **LENGTHSCALE), {"guide": guide}, 0, ["falsely narrow", "too narrow"]),
        (model(50), FLOW, 0, []),
        (model(50, hidden=0, **LENGTHSCALE), FLOW, 0, []),
        (model(50, **LENGTHSCALE), FLOW, 0, ["too short. Pass freeze_hidden=True"]),
        (model(50), FLOW, -1, ["ignore the data. Leave out guide="]),
    ],
)
def test_what_it_warns_of(summary, options, index, said):
    strategy = choose(summary, Request(**options)).strategies[index]
    messages = [*strategy.warnings, *strategy.caveats]
    assert len(messages) == len(said)
    assert all(
        part in message and "'f'" in message for part, message in zip(said, messages, strict=True)
    )
