"""An argument of another rank or dtype than the fit's must neither broadcast nor round."""

import torch
from torch import Tensor

from .._util.checks import exceeds_float32, is_coarse
from .._util.warnings import InputWarning, warn


def conformed(value: Tensor, fitted: Tensor, what: str) -> Tensor:
    """Only the shape and dtype of ``fitted`` count."""
    if value.ndim and fitted.ndim:
        value = _in_rank(value, fitted, what)
    if value.dtype == fitted.dtype or not value.numel():
        return value
    if value.is_floating_point():
        is_narrower = fitted.is_floating_point() and value.itemsize < fitted.itemsize
        if is_narrower and is_coarse(value, value.dtype):
            warn(
                f"{what} is in {value.dtype}, which has rounded its values, but the fit's was in "
                f"{fitted.dtype}. Keep it in that dtype from the start.",
                InputWarning,
            )
        return value
    if fitted.is_floating_point():
        return value.to(torch.float64 if exceeds_float32(value) else fitted.dtype)
    # As an index, booleans are a mask and integers are positions.
    if value.dtype == torch.bool or (fitted.dtype == torch.bool and value.eq(value.bool()).all()):
        return value.to(fitted.dtype)
    return value


def _in_rank(value: Tensor, fitted: Tensor, what: str) -> Tensor:
    if value.shape[1:] == (1,) and fitted.ndim == 1:
        return value[:, 0]
    if fitted.shape[1:] == (1,) and value.ndim == 1:
        return value[:, None]
    lost_its_columns = value.shape[1:] == (1,) != fitted.shape[1:]
    if value.ndim != fitted.ndim or lost_its_columns:
        raise other_shape(value, fitted, what)
    return value


def other_shape(value: Tensor, fitted: Tensor, what: str) -> ValueError:
    return ValueError(
        f"{what} has shape {tuple(value.shape)}, but the fit's had {tuple(fitted.shape)}, so the "
        "model may broadcast it. Give it the same dimensions, with any number of rows."
    )
