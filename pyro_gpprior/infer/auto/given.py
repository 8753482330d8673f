"""What the wide limit does for layers of a given width: a start, and a learned hidden layer."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..._util.progress import progress
from ..._util.random import seeded
from ...io.posterior import Fit
from ...network.learned import LearnedBasis, is_learnable
from ...program.arguments import Arguments, Model
from ...program.summary import Program
from ..posterior import Posterior
from ..svi.options import Options
from ..width import too_narrow
from . import verdict
from .evidence import Likelihood
from .fit import AutoFit, Draws
from .held_out import HeldOut
from .learning import Learning
from .pilot import MOST_VALUES, Pilot, feature_columns
from .problem import Problem, can_be_split
from .rows import Rows

_STREAM = 2**23
ROWS_FOR_A_START = 4096
# With fewer, too few can be held out to tell whether learning helped.
_FEWEST_ROWS_TO_LEARN = 1000


def wide_start(model: Model, rows: Rows, beta: float) -> dict[str, Tensor] | None:
    """Latents at the wide limit's mode on some of the rows. It moves the parameters there too.

    On minibatches the weights settle on the lengthscales that they start with, and then hold them.
    """
    with seeded(0, _STREAM), warnings.catch_warnings(action="ignore"):
        program = Program.start(model, rows.sample(ROWS_FOR_A_START))
        likelihood = Likelihood.of(program, beta, is_all_wide=True)
        if likelihood is None or len(likelihood.density.start) > MOST_VALUES:
            return None
        density, theta = likelihood.density, likelihood.density.start
        try:
            (pilot := Pilot.start(likelihood, tqdm(disable=True))).climb(is_rough=True)
        except (FloatingPointError, ValueError, torch.linalg.LinAlgError):  # The fit will say why.
            density(theta, likelihood.data)
            return None
        # A joint mode may be a funnel's neck, which the user's own latents should not start in.
        is_safe = not density.is_hierarchical(likelihood.data)
        theta = torch.where(feature_columns(likelihood, theta) | is_safe, pilot.search.theta, theta)
        theta = rows.ranks.gather(theta)[0]
        return {name: v.detach() for name, v in density(theta, likelihood.data).values.items()}


def with_learned_layers(
    model: Model, data: Arguments, options: Options, loss: Callable[[Arguments], Tensor]
) -> Posterior | None:
    """``None`` unless it predicts held-out rows better than the fit that gives them ``loss``."""
    try:
        with seeded(options.seed, _STREAM), torch.enable_grad():
            return _learned(
                model, Rows.of(data, options.row_args, options.ranks, options.seed), options, loss
            )
    except (KeyboardInterrupt, FloatingPointError, torch.linalg.LinAlgError):  # That fit stands.
        return None


def _learned(
    model: Model, rows: Rows, options: Options, loss: Callable[[Arguments], Tensor]
) -> Posterior | None:
    if rows.total < _FEWEST_ROWS_TO_LEARN or not can_be_split(model, rows):
        return None
    problem = Problem.of(model, rows)
    for layer in problem.program.run.layers.used.values():
        architecture = layer.network.architecture
        is_learned = all(is_learnable(architecture, block) for block in architecture.blocks)
        if layer.num_groups or not (
            layer.may_freeze and is_learned and min(layer.network.widths) >= 2
        ):
            return None
    with warnings.catch_warnings(action="ignore"):  # The first fit has given them.
        likelihood = problem.likelihood(options.beta, is_all_wide=True)
    if likelihood is None:
        return None
    return _LearnedFit(problem, likelihood, replace(options, file=None)).beside(loss)


class _LearnedFit(AutoFit):
    title = "Learning the hidden layer"

    def beside(self, loss: Callable[[Arguments], Tensor]) -> Posterior | None:
        with progress(desc=self.title, quiet=self.options.quiet) as bar:
            pilot = Pilot.at(self.likelihood, self.search(bar))
        layers = self.density.layers
        counts = {name: [w // 2 for w in layer.network.widths] for name, layer in layers.items()}
        learning = Learning(HeldOut.of(pilot, self.rows), counts)
        learner = self.train(learning)
        if not all("frequencies" in state for b in learner.bases().values() for state in b.states):
            return None
        learned, held_out = learning.finish(learner), learning.held_out.likelihood
        is_better = learned.log_density > -float(loss(held_out.data).sum())
        if not self.rows.ranks.gather(is_better)[0]:
            return None
        held, count = learned.held, self.options.num_samples
        is_free = ~feature_columns(self.likelihood, held.theta)
        samples = held.draw(held_out, learned.layout, learned.covariance, count, is_free)
        for name, layer in layers.items():
            basis = LearnedBasis(layer.network.architecture, layer.network.widths)
            hidden, bias, output = (
                self.density.weight_site(name, attribute)
                for attribute in ("hidden_weight", "hidden_bias", "output_weight")
            )
            packed = basis.packed([state["frequencies"] for state in learned.bases[name].states])
            samples[hidden["name"]] = (
                packed.to(hidden["value"]).expand(count, *hidden["value"].shape).clone()
            )
            samples[bias["name"]] = torch.empty(count, 0)
            axis = -len(layer.network.shapes["output_weight"])
            samples[output["name"]] = basis.padded(samples[output["name"]], axis)
        faults = verdict.about_calibration(held_out, held.theta, learned.predicted)
        caveats = [
            "The learned hidden layer holds the kernel's hyperparameters at their mode, so their "
            'draws have no spread. To infer them, give the layer the width "auto".'
        ] * (not is_free.all())
        method = f"a learned hidden layer for {', '.join(map(repr, layers))}"
        return self.recorded(Draws(samples, {}, held.theta, faults, caveats), method)

    def climb(self, pilot: Pilot) -> None:
        pilot.climb(is_rough=True)

    def complaints(self, fit: Fit) -> list[str]:
        return list(too_narrow(self.problem.model, fit, self.feed.shown, is_settled=True).values())
