"""What the tests of the width "auto" share."""

from functools import partial

import torch

from pyro_gpprior import GPPriorBNN
from tests import helpers
from tests.helpers import (
    NOISE,
    cached_transfer,
)

QUIET = {"disable_progbar": True}
DRAWS = 400
svi = partial(helpers.svi, num_samples=DRAWS)
GRID = torch.linspace(-4, 4, 17).double()


def auto(kernel, dim=1, name="f", **options):
    domain = (-6, 6) if dim == 1 else torch.tensor([[-6.0], [6.0]]).expand(2, dim).clone()
    return GPPriorBNN(cached_transfer(kernel, domain), "auto", name=name, **options)


def values(posterior, *args, name="f"):
    site = f"{name}.value"
    return posterior.predict(*args, return_sites=[site], **QUIET)[site].double()


def noisy(truth, noise=NOISE):
    return truth + noise * torch.randn_like(truth)
