"""``Posterior``."""

import copy
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._util.checks import check_list
from .._util.display import html_table
from .._util.host import own_turn
from .._util.pyro_compat import validation
from .._util.random import seed_for, seeded
from .._util.warnings import PosteriorWarning, warn
from ..io import posterior as saved
from ..io.container import PathLike
from ..io.posterior import Fit
from ..nn.tags import is_weight
from ..program.arguments import Arguments, Model
from ..program.as_fitted import arguments_as_fitted
from ..program.identity import identified
from ..program.left_out import Signature
from ..program.likelihood import pointwise_log_likelihood, with_residuals
from ..program.replay import Replay, Values, function_values, join_draws
from ..program.sites import Run
from ..program.splitting import Reader
from . import diagnostics, export
from .function import PosteriorFunction, layer_function
from .predictor import Predictor
from .record import is_output
from .reductions import log_mean_exp, mean_and_sd
from .same_model import CheckedReader, check_loaded
from .update.api import unlike, updated
from .update.seen import Seen

if TYPE_CHECKING:
    import pandas

Keywords = Mapping[str, Any] | None


class Posterior:
    """The result of :func:`~pyro_gpprior.run_nuts` or :func:`~pyro_gpprior.run_svi`.

    The methods that run the model take its arguments, and share these options:

    - ``num_samples``: how many draws to use; by default all. The seed chooses them, spread over
      the chains and alike for any inputs. Beyond the number held, draws repeat with fresh noise.
    - ``batch_size``: runs that many rows at a time. A model that couples its rows is refused.
    - ``model_kwargs``: keyword arguments for the model.
    - ``seed``: repeats a call. Other inputs, or another fit, get other noise from the same seed.
      ``None`` takes a fresh one.

    A latent with one value for each training row is reused if the arguments are the fit's, and is
    otherwise drawn from its prior.
    """

    def __init__(
        self,
        model: Model,
        fit: Fit,
        data: Arguments | None = None,
        guide: Any = None,
        seen: Seen | None = None,
    ) -> None:
        self._seen = seen or (Seen.of(data) if data else Seen())
        if data and self._seen.batches:
            data = self._seen.batches[0]  # The user may go on to edit their own.
        if data and fit.row_sum is None and not fit.rows:
            fit = identified(fit, model, [data])
        self._model, self._data, self._guide = model, data, guide
        self._predictor = Predictor(model, fit, Replay.of(model, fit).bases)

    @property
    def _fit(self) -> Fit:
        return self._predictor.fit

    @property
    def samples(self) -> dict[str, Tensor]:
        """The latent sites' draws as ``(draws, ...)``, one chain after another."""
        return dict(self._fit.samples)

    @property
    def params(self) -> dict[str, Tensor]:
        """A snapshot of the optimised values, which prediction replays."""
        return dict(self._fit.params)

    @property
    def method(self) -> str:
        """How the posterior was fitted, with the guide that ``run_svi`` chose."""
        return self._fit.method

    @property
    def guide(self) -> Any:
        """The fitted guide, after SVI. It is not saved."""
        return self._guide

    @property
    def losses(self) -> Tensor | None:
        """The negative ELBO at each step, after SVI."""
        return self._fit.losses

    @property
    def validation_losses(self) -> dict[int, float]:
        """By step, the mean negative log predictive density of ``run_svi``'s ``validation``."""
        return dict(self._fit.validation_losses)

    def log_evidence(self) -> float:
        """The estimate of ``log p(y)``, with every latent integrated out, to compare models by.

        Point parameters stay at their fitted values. The priors' widths change the result.

        Raises:
            ValueError: The fit gave no estimate that can be trusted.
        """
        if self._fit.log_evidence is None:
            raise ValueError(
                f"This fit ({self.method}) has no log evidence. That takes run_svi's nested "
                "inference with beta=1 and no later update, proper priors, no trained network, one "
                "Gaussian mode of the latents, and anchors alone that suit all the rows. Compare "
                "log_predictive on held-out rows instead, or pass to_arviz() to arviz.compare."
            )
        return self._fit.log_evidence

    @own_turn()
    def predict(
        self,
        *args: Any,
        num_samples: int | None = None,
        return_sites: Sequence[str] | None = None,
        batch_size: int | None = None,
        model_kwargs: Keywords = None,
        seed: int | None = 0,
        disable_progbar: bool = False,
    ) -> dict[str, Tensor]:
        """Draws of the observed and deterministic sites, as ``(draws, ...)``.

        Observed sites are redrawn even if their values are passed. ``return_sites`` may also name
        latents, and ``<name>.value`` for a layer's result.
        """
        data, read = self._arguments(args, model_kwargs), self._site_reader(return_sites)
        options = num_samples, batch_size, seed, disable_progbar
        return self._predictor.reduced(data, read, join_draws, *options)

    @own_turn()
    def predict_moments(
        self,
        *args: Any,
        num_samples: int | None = None,
        return_sites: Sequence[str] | None = None,
        batch_size: int | None = None,
        model_kwargs: Keywords = None,
        seed: int | None = 0,
        disable_progbar: bool = False,
    ) -> dict[str, tuple[Tensor, Tensor]]:
        """The ``(mean, sd)`` of what :meth:`predict` returns, without holding the draws.

        The two agree within Monte Carlo error. Where no value joins the rows of a layer of width
        ``"auto"``, only that layer's marginal at each row is drawn, which is far faster.
        """
        data, read = self._arguments(args, model_kwargs), self._site_reader(return_sites)
        options = num_samples, batch_size, seed, disable_progbar
        moments = self._predictor.reduced(data, read, mean_and_sd, *options)
        return {name: (mean, sd) for name, (mean, sd) in moments.items()}

    @own_turn()
    def log_predictive(
        self,
        *args: Any,
        num_samples: int | None = None,
        sites: Sequence[str] | None = None,
        batch_size: int | None = None,
        model_kwargs: Keywords = None,
        seed: int | None = 0,
        disable_progbar: bool = False,
    ) -> Tensor:
        """For each row, the log of its mean density over the draws. Pass the targets too.

        The density is the joint one of the observed ``sites``, by default all of them. A
        ``pyro.factor`` in the rows' plate counts as part of it; one outside any plate does not.
        Where a lone ``Normal`` site has next to no noise, the gaps between the draws are smoothed.
        """

        def read(run: Run) -> dict[str, Tensor]:
            self._predictor.check_targets(run, "log_predictive")
            chosen = _chosen(pointwise_log_likelihood(run), sites, "sites")
            if len({value.shape for value in chosen.values()}) != 1:
                raise ValueError(
                    "log_predictive needs observed sites, or factors in a plate over the rows, all "
                    "of one shape. If the model has others, choose among them with sites=."
                )
            return {"": with_residuals(run, chosen)}

        data = self._arguments(args, model_kwargs)
        options = num_samples, batch_size, seed, disable_progbar
        return self._predictor.reduced(data, read, log_mean_exp, *options, redraw=False)[""]

    @torch.inference_mode(False)
    @own_turn()
    def function(
        self, name: str, *, num_samples: int | None = None, seed: int | None = 0
    ) -> PosteriorFunction:
        """Fixed draws of the layer ``name``, as a differentiable ``x -> (draws, rows)``.

        ``x`` is the layer's own input. The draws are those of :meth:`predict` with these options.
        """
        predictor = self._predictor
        indices = predictor.indices(predictor.count(num_samples), seed)
        return layer_function(predictor, self._own_rows(), name, indices)

    @torch.inference_mode(False)
    @own_turn()
    def update(
        self, *args: Any, model_kwargs: Keywords = None, disable_progbar: bool = False
    ) -> "Posterior":
        """A new posterior that has also seen these rows. Pass their targets too.

        The functions move, and so do latents with Normal priors that the mean is linear in. Every
        other latent and parameter is held. The noise must be Gaussian.

        Raises:
            ValueError: The result would not be that of a fit at the same hyperparameters.
        """
        fit, data = self._fit, self._arguments(args, model_kwargs)

        def check(run: Run) -> Values:
            self._predictor.check_targets(run, "update")
            return CheckedReader(fit, lambda _: {})(run)

        first = {name: value[0] for name, value in fit.samples.items()}
        seed = seed_for(0, first, data.values)
        with self._predictor.replaying(data) as replay, seeded(seed), validation(False):
            signature = Signature(self._model)
            fit, seen = updated(fit, self._seen, replay, signature, data, check, disable_progbar)
        return type(self)(
            self._model, fit, None if seen.batches[1:] else seen.batches[0], None, seen
        )

    @own_turn()
    def summary(
        self, *, weights: bool = False, disable_progbar: bool = False
    ) -> "pandas.DataFrame":
        """A table of the function values and your own sites, and the weights on request.

        A large site takes one row, with its average statistics and its worst diagnostics.
        The column ``edf`` has each layer's effective degrees of freedom, if the fit found them.
        Anything that makes the draws untrustworthy gets a warning with the remedy.
        """
        fit = self._track(disable_progbar)
        table = diagnostics.summarise(fit.diagnosed(weights=False), fit, disable_progbar)
        diagnostics.warn_about_sampling(table, fit)
        if weights:
            return diagnostics.summarise(fit.diagnosed(weights), fit, disable_progbar)
        return table

    @own_turn()
    def to_arviz(
        self,
        *args: Any,
        weights: bool = False,
        model_kwargs: Keywords = None,
        disable_progbar: bool = False,
    ) -> Any:
        """The fit as ArviZ data: an ``InferenceData``, or a ``DataTree`` from ArviZ 1.0 on.

        The log-likelihood, observed data and predictive draws are of the fit's rows, or of the
        arguments that are passed. A loaded posterior needs them here or in :meth:`load`. Missing
        and masked values are left out, and each of a row's outputs counts as an observation.

        Under ``marginal`` each row's log-likelihood and predictive draws are given the other rows,
        so ``p_loo`` counts only the other latents, and not the function.
        """
        self._track(disable_progbar)
        if given := self._arguments(args, model_kwargs) if args or model_kwargs else None:
            return export.exported(self._predictor, self._data, given, weights, disable_progbar)
        self._seen.check_unchanged()
        return export.exported(self._predictor, self._data, self._data, weights, disable_progbar)

    @own_turn()
    def save(self, path: PathLike) -> None:
        """Write the draws, parameters, diagnostics and each layer's fingerprint, without pickle.

        Share the file only as you would the training data. A layer of width ``"auto"``, or with
        none, stores some or all of the training inputs exactly. With neighbours or a local
        correction it stores, in effect, their targets too, and with neighbours their covariates
        and groups. The file also has the function values and deterministic sites at up to 1,000
        training rows, the tables' labels, and the values of optional arguments that have no rows.
        """
        saved.write(path, self._track(quiet=True))

    @classmethod
    @own_turn()
    def load(
        cls,
        path: PathLike,
        model: Model,
        *args: Any,
        model_kwargs: Keywords = None,
        device: torch.device | str = "cpu",
    ) -> "Posterior":
        """Read a saved posterior for ``model``, whose layers must be as they were in the fit.

        A file may hold training rows, as :meth:`save` says, but not as the model's arguments. To
        :meth:`update` it, pass all the rows that it has seen as ``args``.

        Raises:
            ValueError: The file is not sound, or the layers or the rows are not the fit's.
        """
        if not callable(model):
            raise TypeError(f"model must be the Pyro model of the fit, got {type(model).__name__}.")
        fit = saved.read(path, device)
        check_loaded(fit, model, device)
        if saved.UNFINISHED in fit.method:
            warn(" ".join([f"{path} is of an unfinished fit.", *fit.caveats]), PosteriorWarning)
        if not args and not model_kwargs:
            return cls(model, fit)
        if cause := unlike(fit, model, data := arguments_as_fitted(fit, model, args, model_kwargs)):
            raise ValueError(
                f"These are not the posterior's rows: {cause}. Pass all those of its fit and of "
                "any updates, or no arguments."
            )
        return cls(model, fit, data)

    def __reduce__(self) -> tuple[Any, ...]:
        """A guide, or an argument of the model, that cannot be pickled is left out."""
        fit, data, guide, seen = self._fit, self._data, self._guide, self._seen
        # With a model that needs another pickler, that one will take these too.
        if _can_pickle(self._model):
            values = (v for one in (data, *seen.batches) if one for v in one.values.values())
            if not all(torch.is_tensor(value) or _can_pickle(value) for value in values):
                fit, data, seen = self._track(True), None, Seen()
            lost = [key for key, value in fit.options.items() if not _can_pickle(value)]
            options = {key: value for key, value in fit.options.items() if key not in lost}
            fit = replace(fit, options=options, needed=[*fit.needed, *lost])
            guide = guide if _can_pickle(guide) else None
        return type(self), (self._model, fit, data, guide, seen)

    def __copy__(self) -> "Posterior":
        return type(self)(self._model, self._fit, self._data, self._guide, self._seen)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Posterior":
        own = self._model, self._fit, self._data, self._guide, self._seen
        return type(self)(*copy.deepcopy(own, memo))

    def __repr__(self) -> str:
        fit = self._fit
        own = [name for name in fit.samples if name not in fit.weight_sites]
        return (
            f"Posterior({fit.method}; {fit.num_draws} draws; "
            f"layers {list(fit.fingerprints)}; sites {own})"
        )

    def _repr_html_(self) -> str:
        fit = self._fit
        shapes = {name: tuple(value.shape[1:]) for name, value in fit.samples.items()}
        lines = {
            "method": fit.method,
            "draws": f"{fit.num_draws} in {fit.num_chains} chain(s)",
            "latent sites": ", ".join(f"{k} {v or ''}".strip() for k, v in shapes.items()),
            "parameters": ", ".join(fit.params),
            "predicts": ", ".join(fit.predicted),
        }
        return html_table("Posterior", {name: text for name, text in lines.items() if text})

    def _arguments(self, args: Sequence[Any], model_kwargs: Keywords) -> Arguments:
        return arguments_as_fitted(self._fit, self._model, args, model_kwargs)

    def _own_rows(self) -> Arguments | None:
        self._seen.check_unchanged()
        return next(iter(self._seen.batches), self._data)

    def _track(self, quiet: bool) -> Fit:
        """An update leaves its function values, which cost far more, until they are wanted."""
        fit, batches = self._fit, self._seen.batches
        if fit.rows and batches and fit.row_sum is None:
            amend(self, identified(fit, self._model, batches))
        if fit.rows and batches and not fit.tracked:
            amend(self, self._predictor.tracked_at(batches[0], quiet))
        return self._fit

    def _site_reader(self, return_sites: Sequence[str] | None) -> Reader:
        fit = self._fit

        def read(run: Run) -> dict[str, Tensor]:
            sites = run.where(lambda site: site["type"] == "sample")
            if return_sites is not None:
                values = {name: site["value"] for name, site in sites.items()}
                return _chosen(
                    function_values(run, every_name=True) | values, return_sites, "return_sites"
                )
            return {
                name: site["value"]
                for name, site in sites.items()
                if is_output(site) or (name in fit.predicted and not is_weight(site))
            }

        return read


def mean_over_draws(
    posterior: Posterior,
    read: Reader,
    args: Sequence[Any],
    model_kwargs: Keywords,
    num_samples: int | None,
    seed: int | None,
) -> tuple[Values, int]:
    """Of what ``read`` gives, with the targets left as they are; and the number of draws."""
    data, predictor = posterior._arguments(args, model_kwargs), posterior._predictor
    moments = predictor.reduced(data, read, mean_and_sd, num_samples, None, seed, redraw=False)
    return {name: mean for name, (mean, _) in moments.items()}, predictor.count(num_samples)


@own_turn()
def pointwise_function(posterior: Posterior, name: str, *, averaged: bool) -> PosteriorFunction:
    """All of a layer's draws, right at each row by itself. ``averaged`` allows just their mean."""
    indices, data = range(posterior._fit.num_draws), posterior._own_rows()
    return layer_function(posterior._predictor, data, name, indices, True, averaged)


def fit_of(posterior: Posterior) -> Fit:
    return posterior._fit


def amend(posterior: Posterior, fit: Fit) -> None:
    """For a runner that has more to say of a posterior before it hands it out."""
    posterior._predictor = replace(posterior._predictor, fit=fit)


def with_objective(posterior: Posterior, beta: float, *, is_sharded: bool) -> Posterior:
    """An update must weigh its rows as the fit did, and needs those of all the ranks."""
    amend(posterior, replace(posterior._fit, beta=beta))
    if is_sharded:
        posterior._seen = Seen()
        amend(posterior, replace(posterior._fit, digests={}, row_sum=None))
    return posterior


def _can_pickle(value: Any) -> bool:
    try:
        pickle.dumps(value)
    except Exception:  # Each object fails in its own way.
        return False
    return True


def _chosen(
    values: dict[str, Tensor], names: Sequence[str] | None, option: str
) -> dict[str, Tensor]:
    if names is None:
        return values
    names = [names] if isinstance(names, str) else check_list(names, option)
    if unknown := [name for name in names if name not in values]:
        raise ValueError(f"{option} names {unknown}, but the choices here are {list(values)}.")
    return {name: values[name] for name in names}
