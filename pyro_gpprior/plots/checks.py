"""Pictures that say whether a fit can be trusted."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from .._util.checks import as_tensor, from_array
from .._util.host import own_turn
from .._util.tables import columns_by_name
from ..infer.places import places
from ..infer.posterior import Posterior
from ..prior.learned import LearnedPrior
from .canvas import BLUE, ORANGE, axes_of, plain_legend, style_of
from .inputs import check_type

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEVELS = np.linspace(0, 1, 41)


@own_turn()
def losses(fit: LearnedPrior | Posterior, *, ax: "Axes | None" = None) -> "Axes":
    """The loss at each step of ``transfer_prior`` or ``run_svi``.

    A prior's curve jumps at each restart, added term or next part of the kernel. An SVI curve's
    vertical range leaves out its highest 5%, which would hide whether the rest has settled. Any
    validation losses have their own scale, on the right.

    Args:
        fit: A prior, or a posterior from ``run_svi``.
    """
    check_type(fit, "fit", LearnedPrior, Posterior)
    is_prior = isinstance(fit, LearnedPrior)
    curve = fit.report.losses if isinstance(fit, LearnedPrior) else fit.losses
    if curve is None or len(curve) == 0:
        raise ValueError(
            "This fit has no loss curve, because nothing was optimised. "
            "For a posterior from run_nuts, read .summary() instead."
        )
    values = as_tensor(curve, "losses").detach().cpu().double().numpy()
    (ax,) = axes_of(ax, 1)
    ax.plot(values, color=BLUE, linewidth=1.2 if is_prior else 0.6)
    if is_prior:
        scale = "log" if values.min() > 0 else "linear"
        ax.set(xlabel="step", ylabel="loss", title="Prior transfer", yscale=scale)
    else:
        ax.set(xlabel="step", ylabel="negative ELBO", title="SVI")
        low, high = np.quantile(values[np.isfinite(values)], [0, 0.95])
        if high > low:
            ax.set_ylim(low - 0.05 * (high - low), high)
    if isinstance(fit, Posterior) and (scores := fit.validation_losses):
        twin = ax.twinx()
        twin.plot(list(scores), list(scores.values()), "o-", color=ORANGE, markersize=3)
        twin.set_ylabel("validation loss, for each row", color=ORANGE)
        entries = [(ax.lines[-1], "training"), (twin.lines[0], "validation")]
        plain_legend(twin, entries, loc="upper center", ncols=2, framealpha=1)
        twin.margins(y=0.15)
    return ax


@own_turn()
def calibration(
    posterior: Posterior,
    *args: Any,
    num_samples: int | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    seed: int | None = 0,
    ax: "Axes | None" = None,
) -> "Axes":
    """Nominal against observed coverage. A curve below the diagonal is overconfident.

    Numbers get central intervals, and classes get sets of the likeliest ones. A count or a class
    on the edge of one is covered in part, so a right model lies on the diagonal for those too.

    Args:
        posterior: The fit.
        *args: The model's arguments with the targets, best of rows that the fit never saw.
        num_samples: The draws to use; by default all.
        model_kwargs: Keyword arguments for the model.
        seed: Seeds the predictions. ``None`` takes a fresh one.
    """
    from scipy.stats import binom

    check_type(posterior, "posterior", Posterior)
    given, curves = [*args, *(model_kwargs or {}).values()], []
    for site, place in places(posterior, args, model_kwargs, num_samples, seed).items():
        for label, part in _named_parts(site, place.value, given):
            if count := int((own := place.take(part)).value.numel()):
                curves.append((label, count, [own.coverage(level) for level in _LEVELS]))
    if not curves:
        raise ValueError("calibration needs observed values, but all are masked or missing.")
    (ax,) = axes_of(ax, 1)
    entries: list[tuple[Any, str]] = []
    for index, (label, _, observed) in enumerate(curves):
        entries.append((ax.plot(_LEVELS, observed, label=label, **style_of(index))[0], label))
    fewest = min(count for _, count, _ in curves)
    low, high = (binom.ppf(tail, fewest, _LEVELS) / fewest for tail in (0.025, 0.975))
    band = ax.fill_between(_LEVELS, low, high, color="0.88", linewidth=0)
    ax.plot([0, 1], [0, 1], color="0.5", linewidth=0.8, zorder=1)
    entries.append((band, f"95% range by chance, on {fewest:,} values"))
    ax.set(xlabel="nominal coverage", ylabel="observed coverage", xlim=(0, 1), ylim=(0, 1))
    plain_legend(ax, entries, loc="best")
    return ax


def _named_parts(site: str, value: Tensor, given: Sequence[Any]) -> list[tuple[str, Any]]:
    """A site's columns, if each is a named column of the arguments. Otherwise all of it."""
    columns = {k: from_array(v) for one in given for k, v in columns_by_name(one).items()}

    def name_of(own: Tensor) -> str | None:
        alike = {k: v for k, v in columns.items() if v is not None and v.shape == own.shape}
        same = (k for k, v in alike.items() if (own.isclose(v.to(own)) | own.isnan()).all())
        return next(same, None)

    parts: list[Any] = (
        [(..., i) for i in range(value.shape[1])] if value.ndim == 2 and columns else [...]
    )
    names = [name_of(value[part]) for part in parts]
    return list(zip(map(str, names), parts, strict=True)) if all(names) else [(site, ...)]
