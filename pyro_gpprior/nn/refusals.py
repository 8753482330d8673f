"""The misuses of a layer that its Pyro and NumPyro versions refuse in the same words."""

import math
from typing import Any

from .._util.checks import check_matrix_size
from ..network.network import Network


def check_marginal(row_plate: Any, is_masked: bool, network: Network) -> None:
    if row_plate is not None:
        raise ValueError(
            f"marginal couples all the rows, so it cannot be used inside the plate "
            f"{row_plate.name!r}. Call it outside; put a plate of groups at dim=-2."
        )
    if is_masked:
        raise ValueError(
            "marginal couples all the rows, so no mask or scale can act on single ones. "
            "Drop the rows beforehand: f.marginal(x[keep], noise)."
        )
    if network.output_dim is not None:
        raise ValueError("marginal needs a layer with one output. Use one layer for each.")


def check_marginal_size(plates_shape: tuple[int, ...], rows: int, network: Network) -> None:
    check_matrix_size(
        math.prod(plates_shape) * rows * sum(network.widths),
        "marginal's matrix of rows by width",
        "Observe Normal(f(x), noise) inside a plate over the rows, and fit it with "
        "run_svi(..., batch_size=1024).",
    )


def wrong_row_plate(name: str, size: int, rows: int) -> ValueError:
    return ValueError(
        f"The plate {name!r} at dim=-1 has size {size}, but x has {rows} rows. That dimension is "
        "for the rows: index x as the plate does, or, for one function a group, write "
        f"plate({name!r}, ..., dim=-2)."
    )


def wrong_draw(
    site: str, shape: tuple[int, ...], event: tuple[int, ...], plates_shape: tuple[int, ...]
) -> ValueError:
    return ValueError(
        f"{site} was given a value of shape {tuple(shape)}, but its event shape is {event} and its "
        f"plates have shape {plates_shape}. Use draws from a layer of the same prior and width, "
        "through Predictive or one at a time."
    )


def repeated_site(site: str) -> RuntimeError:
    return RuntimeError(
        f"Multiple sample sites named {site!r}. Give each layer its own name=, and use "
        ".sample_function() to evaluate one layer on several inputs."
    )
