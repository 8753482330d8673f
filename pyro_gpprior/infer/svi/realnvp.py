"""``AutoRealNVP``."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.nn.module import pyro_method
from pyro.params import param_with_module_name
from torch import Tensor, nn

from ..._util import limits
from ..._util.checks import check_count, check_list, check_positive
from ..._util.pyro_compat import FlatGuide, claim_parameters, site_name, validation
from ..._util.random import seeded
from ...program.arguments import Model
from ...program.sites import init_for_networks
from .beneath import Beneath
from .conditional import ConditionalGuide

with validation():  # Or the import would turn off every distribution's checks, for good.
    import zuko

WIDE_START, NARROW_START = 0.1, 0.001
_DRAWS_FOR_QUANTILES = 2001
_DRAWS_BENEATH = 401  # Each takes a solve.
_BENEATH = "beneath."
_SLOWDOWN, _COUPLINGS_AT_THAT_RATE = 0.05, 4


class AutoRealNVP(FlatGuide):
    r"""A guide for any model with continuous latents, on Zuko's RealNVP.

    .. math:: z = \mu + \sigma \odot T(\epsilon), \quad \epsilon \sim N(0, I)

    The flow :math:`T` starts as the identity, so the guide starts as a mean-field one. On little
    data, :func:`run_svi` integrates the layers' output weights out beneath it: the flow then covers
    the other latents, and the guide and its ``state_dict`` hold the training rows.

    Args:
        model: A Pyro model.
        num_transforms: The number of coupling layers.
        hidden_dim: The width of the two hidden layers of each coupling's network.
        init_loc_fn: Gives each site's starting value. The default is the prior's median, but a
            draw from the prior for a layer's hidden weights.
        init_scale: The starting standard deviation of every unconstrained latent. By default 0.1,
            or 0.001 where :func:`run_svi` finds over 64 latents, and many observations for each.
        stick_the_landing: Leave the score term, whose mean is zero, out of the ELBO's gradient,
            which then has no noise at a perfect fit. Turn it off for ``RenyiELBO``.

    >>> import pyro
    >>> guide = AutoRealNVP(lambda: pyro.sample("z", dist.Normal(torch.zeros(3), 1.0).to_event(1)))
    >>> guide()["z"].shape
    torch.Size([3])
    """

    _beneath = Beneath()

    def __init__(
        self,
        model: Model,
        *,
        num_transforms: int = 4,
        hidden_dim: int = 32,
        init_loc_fn: Callable[..., Any] = init_for_networks,
        init_scale: float | None = None,
        stick_the_landing: bool = True,
    ) -> None:
        if not callable(init_loc_fn):
            raise TypeError(
                f"init_loc_fn must be a function, as init_to_sample is; got {init_loc_fn!r}."
            )
        super().__init__(model, init_loc_fn)
        self._num_transforms = check_count(num_transforms, "num_transforms")
        self._hidden_dim = check_count(hidden_dim, "hidden_dim")
        limits.TRANSFORMS.check(self._num_transforms, "num_transforms", "A few are enough.")
        self._init_scale = None if init_scale is None else check_positive(init_scale, "init_scale")
        self._stick_the_landing = bool(stick_the_landing)
        self._size: int | None = None
        self._beneath = Beneath(model)

    @property
    def model(self) -> Any:
        """The model, without the sites that are beneath the flow."""
        model, hidden = super().model, self._beneath.sites
        return poutine.block(model, hide=hidden) if hidden and model else model

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """One draw of every latent site."""
        if self._beneath.guide is None:
            return super().forward(*args, **kwargs)
        others = self._beneath.guide.data.call(self._above)
        return others | self._beneath.sample(others)

    @pyro_method
    def _above(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        return super().forward(*args, **kwargs) if self._size != 0 else {}

    def _build(self, start: Tensor) -> None:
        if self._size is not None:
            if self._size != len(start):
                raise ValueError(
                    f"The loaded guide has {self._size} latent values, but the model has "
                    f"{len(start)}. Load it for the model that it was trained on."
                )
            return
        self._size = len(start)
        # Without a context these are created directly, and never read from the parameter store.
        self._parameters["loc"] = nn.Parameter(start.clone())
        scale = torch.full_like(start, self._init_scale or WIDE_START)
        self._parameters["log_scale"] = nn.Parameter(scale.log())
        flow = _identity_flow(len(start), self._num_transforms, self._hidden_dim)
        self.flow = flow.to(start)

    def get_base_dist(self) -> dist.TorchDistribution:
        """The distribution of the noise, a standard normal over ``(latents,)``."""
        return dist.Normal(torch.zeros_like(self.loc), 1.0).to_event(1)

    def get_transform(self, *args: Any, **kwargs: Any) -> torch.distributions.Transform:
        """The map from that noise to the flat vector of unconstrained latents."""
        return self.get_posterior().transform

    def get_posterior(self, *args: Any, **kwargs: Any) -> "_FlowDistribution":
        """The distribution of that vector, with event shape ``(latents,)``."""
        claim_parameters(
            (site_name(self, name), parameter)
            if "." not in name
            else (param_with_module_name(site_name(self, "flow"), name[len("flow.") :]), parameter)
            for name, parameter in self.named_parameters()
        )
        couplings, scale = [coupling() for coupling in self.flow], self.log_scale.exp()
        base = self.get_base_dist()
        return _FlowDistribution(base, couplings, self.loc, scale, self._stick_the_landing)

    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Each latent's marginal median, from seeded draws."""
        return {name: value[0] for name, value in self.quantiles([0.5], *args, **kwargs).items()}

    @torch.no_grad()
    def quantiles(self, quantiles: Sequence[float], *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Each latent's marginal quantiles, ``(len(quantiles), ...)``, from seeded draws."""
        if not all(0 <= q <= 1 for q in check_list(quantiles, "quantiles")):
            raise ValueError(f"quantiles must lie between 0 and 1, got {quantiles!r}.")
        with seeded(0):
            if self.prototype_trace is None:
                self(*args, **kwargs)
            values = _DRAWS_FOR_QUANTILES * len(self.loc)
            limits.ARRAY.check(values, "The size of the quantiles' draws", "Use posterior.samples.")
            draws = self.get_posterior().sample((_DRAWS_FOR_QUANTILES,))
            unpack = self._unpack if self._size else lambda draw: {}
            found = _stacked([unpack(draw) for draw in _ranked(draws, quantiles)])
            if (guide := self._beneath.guide) is not None:
                others = _stacked([unpack(draw) for draw in draws[:_DRAWS_BENEATH]])
                weights = guide.draw(others, _DRAWS_BENEATH)[0]
                found |= {name: _ranked(value, quantiles) for name, value in weights.items()}
        return found

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        state.update({prefix + _BENEATH + k: v for k, v in self._beneath.state().items()})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        keys = [key for key in state if key.startswith(prefix + _BENEATH)]
        if prefix + "loc" in state:
            own = {key.removeprefix(prefix + _BENEATH): state.pop(key) for key in keys}
            _move_to(self, self._beneath.loaded(own))
        if self._size is None and prefix + "loc" in state:
            with seeded(0):
                self._build(state[prefix + "loc"])
        super()._load_from_state_dict(state, prefix, *args)


def flows_in(guide: Any) -> list[AutoRealNVP]:
    parts = guide.modules() if isinstance(guide, nn.Module) else ()
    return [part for part in parts if isinstance(part, AutoRealNVP)]


def may_rest_on_a_conditional(guide: Any) -> bool:
    """Whether it is a flow that does not already cover the output weights itself."""
    is_flow = isinstance(guide, AutoRealNVP) and type(guide).forward is AutoRealNVP.forward
    return is_flow and (guide._size is None or guide._beneath.guide is not None)


def rest_on(flow: AutoRealNVP, guide: ConditionalGuide, recipe: Mapping[str, Any]) -> None:
    """Leave the output weights to ``guide``, and make the flow its guide of the other latents."""
    _move_to(flow, flow._beneath.holding(guide, recipe))
    guide.others = flow._above
    if recipe["latents"].keys() == guide.sites.keys():
        flow._build(next(iter(recipe["latents"].values())).new_empty(0))


def stand_alone(flow: AutoRealNVP) -> None:
    """Cover the output weights too."""
    _move_to(flow, flow._beneath.loaded({}))


def _move_to(flow: AutoRealNVP, beneath: Beneath) -> None:
    if flow._beneath.sites != beneath.sites:  # It has other latents to cover, so it starts afresh.
        flow._size = flow.prototype_trace = None
    flow._beneath = beneath


def slow_rates(flows: Sequence[AutoRealNVP]) -> dict[Tensor, float]:
    """At the full rate, couplings outrun the location and scale, and the flow collapses.

    Their moves add up, so a deeper flow's must each be slower still.
    """
    return {
        parameter: _SLOWDOWN * min(1, _COUPLINGS_AT_THAT_RATE / len(one.flow))
        for one in flows
        for parameter in one.flow.parameters()
    }


def start_narrow(guide: AutoRealNVP) -> None:
    """Unless the user chose a scale, or the guide is already built."""
    guide._init_scale = guide._init_scale or NARROW_START


class _FlowDistribution(dist.TorchDistribution):
    """``loc + scale * flow(noise)``. It keeps the density of its last draw, for the ELBO."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = dist.constraints.real_vector
    has_rsample = True

    def __init__(
        self, base: Any, couplings: Sequence[Any], loc: Tensor, scale: Tensor, sticks: bool
    ) -> None:
        self.base, self.couplings, self.loc, self.scale = base, couplings, loc, scale
        self.sticks = sticks
        self._last: tuple[Tensor, Tensor] | None = None
        super().__init__(base.batch_shape, base.event_shape, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "_FlowDistribution":
        base = self.base.expand(batch_shape)
        return _FlowDistribution(base, self.couplings, self.loc, self.scale, self.sticks)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        sticks = self.sticks and torch.is_grad_enabled()
        inner = self.base.sample(sample_shape)
        log_prob, score = self.base.log_prob(inner) - self.scale.log().sum(), -inner
        for coupling in self.couplings:
            kept, moved = coupling.split(inner)
            if sticks:
                kept.requires_grad_()
            moved, log_slope = coupling.meta(kept).base.call_and_ladj(moved)
            inner, log_prob = coupling.merge(kept, moved, inner.shape), log_prob - log_slope.sum(-1)
            if sticks:
                # The density's slope at the draw follows it through the flow, with no inverse pass.
                by_kept, by_moved = coupling.split(score)
                by_moved = by_moved / log_slope.detach().exp()
                total = (by_moved * moved + log_slope).sum()
                (pull,) = torch.autograd.grad(total, kept, retain_graph=True)
                score = coupling.merge(by_kept - pull, by_moved, score.shape)
        value = self.loc + self.scale * inner
        if sticks:  # The same number, with a gradient that passes through the draw alone.
            path = score / self.scale.detach() * (value - value.detach())
            log_prob = log_prob.detach() + path.sum(-1)
        self._last = value, log_prob
        return value

    def sample(self, sample_shape: Any = ()) -> Tensor:
        with torch.no_grad():
            return self.transform(self.base.sample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        if self._last is not None and value is self._last[0]:
            return self._last[1]
        noise, log_det = self.transform.inv.call_and_ladj(value)
        return self.base.log_prob(noise) + log_det

    @property
    def transform(self) -> zuko.transforms.ComposedTransform:
        outer = torch.distributions.AffineTransform(self.loc, self.scale, event_dim=1)
        return zuko.transforms.ComposedTransform(*self.couplings, outer)


class _Rescale(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor


def _ranked(draws: Tensor, quantiles: Sequence[float]) -> Tensor:
    return draws.sort(0).values[[round(float(q) * (len(draws) - 1)) for q in quantiles]]


def _stacked(values: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([value[name] for value in values]) for name in values[0]}


def _identity_flow(size: int, num_transforms: int, hidden_dim: int) -> nn.ModuleList:
    if size <= 1:
        return nn.ModuleList()  # A coupling needs two values. The location and scale remain.
    limits.MATRIX.check(
        num_transforms * hidden_dim * (hidden_dim + 3 * size // 2),
        f"The number of the flow's weights, for {size:,} latent values,",
        "Lower hidden_dim or num_transforms, or leave out guide= so that run_svi chooses one.",
    )
    flow = zuko.flows.RealNVP(
        size, transforms=num_transforms, hidden_features=(hidden_dim,) * 2, activation=nn.ELU
    )
    for coupling in flow.transform.transforms:
        layers: list[nn.Module] = []
        for layer in coupling.hyper:
            if isinstance(layer, zuko.nn.Linear):
                # Adam moves every weight alike. Weights of order one behind a fixed factor let one
                # learning rate serve ten latents or ten thousand.
                layers.append(_Rescale(layer.in_features**-0.5))
                nn.init.normal_(layer.weight)
            layers.append(layer)
        for parameter in layers[-1].parameters():
            nn.init.zeros_(parameter)
        coupling.hyper = nn.Sequential(*layers)
    return flow.transform.transforms
