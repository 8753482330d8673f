"""Once sampling or training has ended, nothing that goes wrong loses its result."""

import logging
from collections.abc import Callable
from typing import TypeVar

from .._util.warnings import PosteriorWarning, warn
from .posterior import Posterior, amend, fit_of

logger = logging.getLogger("pyro_gpprior")

T = TypeVar("T")


def kept(finish: Callable[[], T], *fallbacks: Callable[[], Posterior]) -> T | Posterior:
    """If ``finish`` is interrupted or fails, the first of the ``fallbacks`` that works stands in.

    After an interrupt it is returned. An error is raised with it as its ``posterior``.
    """
    try:
        return finish()
    except (Exception, KeyboardInterrupt) as error:
        if getattr(error, "posterior", None) is not None:
            raise
        if (posterior := _first_that_works(fallbacks)) is None:
            raise
        remark, is_stopped = fit_of(posterior).caveats[0], isinstance(error, KeyboardInterrupt)
        cause = "Interrupted" if is_stopped else f"Stopped by a {type(error).__name__}"
        amend(posterior, fit_of(posterior).unfinished(f"{cause}: the fit is unfinished."))
        if is_stopped:
            try:
                warn(f"Interrupted. {remark}", PosteriorWarning)
                return posterior
            except PosteriorWarning:  # The user has made warnings errors.
                pass
        error.posterior = posterior  # type: ignore[union-attr]
        error.add_note(f"The fit is kept as this error's .posterior. {remark}")
        raise


def _first_that_works(fallbacks: tuple[Callable[[], Posterior], ...]) -> Posterior | None:
    for fallback in fallbacks:
        try:
            return fallback()
        except (Exception, KeyboardInterrupt) as error:
            logger.info("One way to keep the fit failed: %r", error)
    return None
