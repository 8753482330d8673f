"""NumPyro's NUTS on a twin, recording every value that is compared."""

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.infer import NUTS, init_to_median

from . import twins
from .twins.gaussian import Curve

_BLOCK = 250
_MOST_INPUTS = 100
# Few coordinates, strongly correlated.
_DENSE_MASS = {"bounded_tail", "recursion"}


def _spread_rows(curve):
    """The rows of up to 100 distinct inputs, evenly spread over their order."""
    rows = np.unique(curve.x, axis=0, return_index=True)[1]
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), _MOST_INPUTS)).round().astype(int)]


class Chains:
    """Warmed-up chains that compile once and advance 250 draws at a time. Use double precision.

    Attributes:
        inputs: For each layer, the arguments at which its values are recorded.
        positive: The sites that are scales.
    """

    def __init__(self, name, folder, count=1, warmup=1000, **options):
        self.inputs, self.positive = {}, set()
        self._twin = twins.build(name, folder)
        self._kernel = NUTS(
            self._twin, init_strategy=init_to_median, dense_mass=name in _DENSE_MASS, **options
        )
        keys = jax.random.split(jax.random.PRNGKey(0), count)
        states = [self._kernel.init(key, warmup, None, (), {}) for key in keys]
        self._states = jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)
        if jax.default_backend() == "gpu":
            self._advance = jax.jit(jax.vmap(self._block))
        elif 1 < count <= jax.local_device_count():
            self._advance = jax.pmap(self._block)
        else:
            self._advance = jax.jit(lambda states: jax.lax.map(self._block, states))
        self.draw(warmup)

    def draw(self, count):
        """Each site as ``(chains, draws, values)``, and the number of divergences."""
        blocks, divergences = [], 0
        for _ in range(count // _BLOCK):
            self._states, (values, diverging) = self._advance(self._states)
            blocks.append(jax.device_get(values))
            divergences += int(np.sum(diverging))
        return jax.tree.map(lambda *parts: np.concatenate(parts, 1), *blocks), divergences

    def _block(self, state):
        def step(state, _):
            state = self._kernel.sample(state, (), {})
            return state, (self._values(state), state.diverging)

        return jax.lax.scan(step, state, length=_BLOCK)

    def _values(self, state):
        sampled = self._kernel.postprocess_fn((), {})(state.z)
        with handlers.trace() as trace, handlers.substitute(data=sampled):
            returned = self._twin()
        if callable(returned):
            returned = returned(jax.random.fold_in(state.rng_key, 1000))
        values = {site: value for site, value in sampled.items() if not site.startswith("_")}
        self.positive = {
            site for site in values if trace[site]["fn"].support is constraints.positive
        }
        for site, value in returned.items():
            if isinstance(value, Curve):
                rows = _spread_rows(value)
                self.inputs[site] = {"x": value.x[rows]}
                if value.group is not None:
                    self.inputs[site]["group"] = value.group[rows]
                value = value.values[rows]
            values[site] = value
        return {site: value.ravel() for site, value in values.items()}
