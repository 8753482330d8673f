"""A fit finds each parameter's best value, and leaves the tensors that the user holds alone."""

import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoDelta, init_to_value
from pyro.nn import PyroModule, PyroParam
from torch import nn

from pyro_gpprior import GPPriorBNN
from tests.helpers import nuts, svi
from tests.infer.test_training import ADAM, Crash, acting_at, crash

pytestmark = pytest.mark.filterwarnings("ignore:SVI has not converged")

Y = torch.tensor([[0.1, -0.2, 0.3], [-0.3, 0.2, 0.15]])
SHORT = {"num_steps": 12, "num_samples": 1} | ADAM
LAYOUTS = {
    "contiguous": lambda table: table.view(-1)[3:9].view(2, 3),
    "strided": lambda table: table[::2, ::2],
    "transposed": lambda table: table[:3, :2].T,
    "expanded": lambda table: table[0, 0].expand(2, 3),
    "overlapping": lambda table: table.as_strided((2, 3), (1, 1)),
}


def observe(mean, y):
    pyro.sample("y", dist.Normal(mean, 1.0).to_event(2), obs=y)


class Holder(PyroModule):
    def __init__(self, **parameters):
        super().__init__()
        self.names = list(parameters)
        for name, value in parameters.items():
            setattr(self, name, value)

    def forward(self, y):
        observe(sum(getattr(self, name) for name in self.names), y)


def in_a_plain_module(start):
    module = nn.ParameterDict({"mean": nn.Parameter(start)})
    return lambda y: observe(pyro.module("module", module)["mean"], y)


FORMS = {
    "PyroParam": lambda start: Holder(mean=PyroParam(start)),
    "Parameter": lambda start: Holder(mean=nn.Parameter(start)),
    "pyro.module": in_a_plain_module,
    "pyro.param": lambda start: lambda y: observe(pyro.param("mean", start), y),
    "lazy pyro.param": lambda start: lambda y: observe(pyro.param("mean", lambda: start), y),
}


def by_hand(copies=1, fixed=0.0):
    """The same steps in plain PyTorch, for a mean of ``fixed + copies * value``."""
    value = torch.zeros(2, 3, requires_grad=True)
    adam = torch.optim.Adam([value], 0.05, (0.9, 0.99))
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(adam, SHORT["num_steps"])
    for _ in range(SHORT["num_steps"]):
        adam.zero_grad()
        ((fixed + copies * value - Y).square().sum() / 2).backward()
        adam.step()
        decay.step()
    return value.detach()


def best(copies=1, fixed=0.0):
    return (Y - fixed) / copies


BY_EITHER_METHOD = pytest.mark.parametrize(
    ("options", "wanted"), [(SHORT, by_hand), ({"num_samples": 1}, best)], ids=["Adam", "search"]
)


@BY_EITHER_METHOD
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", FORMS)
def test_any_layout_is_fitted_and_never_written_to(form, layout, options, wanted):
    start = LAYOUTS[layout](table := torch.zeros(4, 6))
    model = FORMS[form](start)

    def watched(y):
        assert not table.any()
        model(y)

    (found,) = svi(watched, Y, **options).params.values()
    torch.testing.assert_close(found, wanted())
    assert not table.any() and not start.requires_grad and not vars(start)


@BY_EITHER_METHOD
def test_a_parameter_gets_its_own_memory_and_gradient_back(either_param_mode, options, wanted):
    table, slope = torch.zeros(4, 6), torch.ones(2, 3)
    model = Holder(mean=(mean := nn.Parameter(table[::2, ::2])))
    mean.grad = slope
    torch.testing.assert_close(svi(model, Y, **options).params["mean"], wanted())
    assert mean.data_ptr() == table.data_ptr() and mean.stride() == (12, 2)
    assert mean.grad is slope and (slope == 1).all()


@BY_EITHER_METHOD
def test_one_parameter_under_two_names_stays_tied(options, wanted):
    shared = nn.Parameter(torch.zeros(3, 2).T)
    params = svi(Holder(a=shared, b=shared), Y, **options).params
    torch.testing.assert_close(dict(params), dict.fromkeys("ab", wanted(copies=2)))


@BY_EITHER_METHOD
def test_parameters_that_start_from_one_tensor_are_not_tied(options, wanted):
    zero = torch.zeros(2, 3)

    def model(y):
        observe(pyro.param("a", zero) - pyro.param("b", zero) + zero, y)

    params = svi(model, Y, **options).params
    torch.testing.assert_close([params["a"], -params["b"]], [wanted(copies=2)] * 2)


def test_a_guide_is_trained_in_place_but_not_the_tensor_it_started_from():
    def model(y):
        observe(pyro.sample("z", dist.Normal(0 * y, 1e4).to_event(2)), y)

    start = torch.zeros(2, 3)
    (guide := AutoDelta(model, init_to_value(values={"z": start})))(Y)
    svi(model, Y, guide=guide, **SHORT)
    assert (guide.median()["z"].sign() == Y.sign()).all() and not start.any()


def with_a_frozen_part(form=nn.Parameter, value=0.5):
    model = Holder(fixed=form(torch.full((3, 2), value).T), free=nn.Parameter(torch.zeros(2, 3)))
    (frozen := next(model.parameters())).requires_grad_(False)
    return model, frozen


@pytest.mark.parametrize("form", [nn.Parameter, PyroParam])
@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        (SHORT, by_hand),
        ({"num_samples": 1}, best),
        (SHORT | {"optim": pyro.optim.AdamW({"lr": 0.1})}, None),
    ],
    ids=["Adam", "search", "AdamW"],
)
def test_a_frozen_parameter_stays_frozen(either_param_mode, form, options, wanted):
    model, frozen = with_a_frozen_part(form)
    params = svi(model, Y, **options).params
    assert (params["fixed"] == 0.5).all() and not frozen.requires_grad and frozen.grad is None
    if wanted:
        torch.testing.assert_close(params["free"], wanted(fixed=0.5))


@pytest.mark.parametrize("options", [SHORT, {"num_samples": 1}], ids=["Adam", "search"])
def test_a_frozen_parameter_does_not_hide_why_a_fit_failed(options):
    model, _ = with_a_frozen_part()

    def steep(y):
        model(y)
        pyro.factor("root", model.free.abs().sqrt().sum())

    with pytest.raises(FloatingPointError, match="gradient at the site 'root'"):
        svi(steep, Y, **options)


def test_a_resume_is_exact_unless_something_else_is_frozen(tmp_path):
    options = SHORT | {"checkpoint": tmp_path / "fit", "checkpoint_every": 4}

    def model():
        return Holder(a=PyroParam(torch.zeros(3, 2).T), b=nn.Parameter(torch.ones(2, 3), False))

    with pytest.raises(Crash):
        svi(acting_at(7, crash, model()), Y, **options)
    torch.testing.assert_close(svi(model(), Y, **options).params["a"], by_hand(fixed=1.0))
    (moved := model()).b.add_(1)
    for other in (model().requires_grad_(False), model().requires_grad_(), moved):
        with pytest.raises(ValueError, match="frozen parameters"):
            svi(other, Y, **options)
    options["checkpoint"] = tmp_path / "thawed"
    svi(model().requires_grad_(), Y, **options)
    with pytest.raises(ValueError, match="another value of the frozen 'b'"):
        svi(model(), Y, **options)


class Trend(PyroModule):
    def __init__(self, prior, level):
        super().__init__()
        self.f, self.level = GPPriorBNN(prior, "auto", outputscale=1e-8), nn.Parameter(level)
        self.slope = nn.Parameter(torch.tensor(0.5), requires_grad=False)

    def forward(self, x, y):
        mean = self.f(x)[:, None] + self.slope * x[:, None] + self.level
        pyro.sample("y", dist.Normal(mean, 1.0).to_event(2), obs=y)


@pytest.mark.filterwarnings("ignore:NUTS holds", "ignore::pyro_gpprior.InputWarning")
def test_the_width_auto_keeps_the_same_rules(rbf_prior, tmp_path):
    x, start = torch.linspace(0, 2, 6), torch.zeros(1)
    y = torch.stack([x, -x], 1)
    model = Trend(rbf_prior, start.expand(2))
    params = svi(model, x, y, num_samples=2, checkpoint=tmp_path / "fit").params
    torch.testing.assert_close(params["level"], y.mean(0) - 0.5 * x.mean(), rtol=0, atol=0.03)
    nuts(model, x, y, num_samples=2, warmup_steps=0, num_chains=1, jit_compile=False)
    assert params["slope"] == 0.5 and not model.slope.requires_grad and not start.any()
    with pytest.raises(ValueError, match="frozen parameters"):
        svi(model.requires_grad_(), x, y, num_samples=2, checkpoint=tmp_path / "fit")


@pytest.mark.filterwarnings("ignore:NUTS holds")
@pytest.mark.parametrize(
    ("run", "options"),
    [
        (svi, {}),
        (svi, ADAM | {"num_steps": 2}),
        (nuts, {"warmup_steps": 0, "num_chains": 1, "jit_compile": False}),
    ],
)
def test_a_module_can_still_be_pickled(run, options):
    module = nn.Linear(3, 3)

    def model(y):
        observe(pyro.module("module", module)(y) + pyro.sample("z", dist.Normal(0.0, 1.0)), y)

    run(model, Y, num_samples=1, **options)
    assert pickle.loads(pickle.dumps(module)).weight.equal(module.weight)


@pytest.mark.parametrize("options", [{}, ADAM], ids=["search", "Adam"])
def test_a_tensor_that_pyro_does_not_know_of_gets_no_gradient(options):
    own = torch.ones((), requires_grad=True)
    scale = own.exp()  # A second backward pass through this would raise.

    def model(y):
        pyro.sample("y", dist.Normal(pyro.param("level", torch.zeros(())), scale), obs=y)

    posterior = svi(model, torch.tensor(0.3), num_steps=200, num_samples=2, **options)
    assert own.grad is None and posterior.params["level"] == pytest.approx(0.3, abs=0.02)
