"""What a fit remembers of its model and arguments, so that prediction runs the same model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ..io.posterior import Fit
from .arguments import Arguments, Model
from .summary import Program


def remember(fit: Fit, model: Model, program: Program, data: Arguments) -> Fit:
    return fit


def arguments_as_fitted(
    fit: Fit, model: Model, args: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> Arguments:
    return Arguments.of(args, kwargs)


@contextmanager
def model_as_fitted(fit: Fit, model: Model) -> Iterator[Model]:
    yield model
