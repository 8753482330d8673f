"""What the wide limit does for layers of a given width: a start, and a learned hidden layer."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..._util.progress import progress
from ..._util.random import seeded
from ...io.posterior import Fit
from ...latent.joint import Unsuited
from ...latent.model import LatentModel
from ...network.learned import LearnedBasis, is_learnable
from ...nn.events import ZeroResults
from ...program.arguments import Arguments, Model
from ...program.summary import Program
from ..data.rows import Rows
from ..learned.held_out import HeldOut
from ..learned.learning import Learning
from ..nested.mode import Mode, rough_mode
from ..posterior import Posterior
from ..width import too_narrow
from .nested_fit import NestedFit
from .options import Options
from .plan import listed
from .problem import Problem, can_be_split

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
        try:
            wide = LatentModel.find(program, beta, wide=program.run.layers.used.keys())
            mode = rough_mode(wide)
        except (Unsuited, ValueError, torch.linalg.LinAlgError):  # The fit will say why.
            return None
        joint, theta = wide.joint, rows.ranks.gather(mode.theta)[0]
        joint.set_parameters(theta)
        with torch.no_grad():
            run = joint.run(wide.data, joint.split(theta)[0], joint.no_effects(), ZeroResults.zeros)
        return {name: run.values[name] for name in joint.latents.slices}


def with_learned_layers(
    problem: Problem, options: Options, loss: Callable[[Arguments], Tensor]
) -> Posterior | None:
    """``None`` unless it predicts held-out rows better than the fit that gives them ``loss``."""
    try:
        with seeded(options.seed, _STREAM), torch.enable_grad():
            return _learned(problem, options, loss)
    except (KeyboardInterrupt, Unsuited, FloatingPointError, torch.linalg.LinAlgError):
        return None  # That fit stands.


def _learned(
    problem: Problem, options: Options, loss: Callable[[Arguments], Tensor]
) -> Posterior | None:
    if problem.rows.total < _FEWEST_ROWS_TO_LEARN or not can_be_split(problem.model, problem.rows):
        return None
    for layer in problem.program.run.layers.used.values():
        architecture = layer.network.architecture
        is_learned = all(is_learnable(architecture, block) for block in architecture.blocks)
        if (
            layer.is_auto
            or layer.num_groups
            or not (layer.may_freeze and is_learned and min(layer.network.widths) >= 2)
        ):
            return None
    wide = LatentModel.find(
        problem.program, options.beta, wide=problem.program.run.layers.used.keys()
    )
    return _LearnedFit(problem, wide, replace(options, file=None)).beside(loss)


class _LearnedFit(NestedFit):
    title = "Learning the hidden layer"

    def beside(self, loss: Callable[[Arguments], Tensor]) -> Posterior | None:
        with progress(desc=self.title, quiet=self.options.quiet) as bar:
            mode = Mode.at(self.model, self.search(bar))
        joint = self.model.joint
        layers = joint.layers
        counts = {name: [w // 2 for w in layer.network.widths] for name, layer in layers.items()}
        learning = Learning(HeldOut.of(mode, self.rows), counts)
        learner = self.train(learning)
        if not learner or not all(
            "frequencies" in state for b in learner.bases().values() for state in b.states
        ):
            return None
        learned, held_out = learning.finish(learner), learning.held_out.model
        is_better = learned.log_density > -float(loss(held_out.data).sum())
        if not self.rows.ranks.gather(is_better)[0]:
            return None
        draws = self.of_learned(learning, learned, mode.moving_features())
        count = self.options.num_samples
        samples = draws.samples
        for name, layer in layers.items():
            basis = LearnedBasis(layer.network.architecture, layer.network.widths)
            hidden, bias, output = (
                joint.weight_site(name, attribute)
                for attribute in ("hidden_weight", "hidden_bias", "output_weight")
            )
            packed = basis.packed([state["frequencies"] for state in learned.bases[name].states])
            samples[hidden["name"]] = (
                packed.to(hidden["value"]).expand(count, *hidden["value"].shape).clone()
            )
            samples[bias["name"]] = torch.empty(count, 0)
            axis = -len(layer.network.shapes["output_weight"])
            samples[output["name"]] = basis.padded(samples[output["name"]], axis)
        caveats = [
            "The learned hidden layer holds the kernel's hyperparameters at their mode, so their "
            'draws have no spread. To infer them, give the layer the width "auto".'
        ][: len(draws.caveats)]
        method = f"a learned hidden layer for {listed(list(layers))}"
        return self.recorded(replace(draws, bases={}, method=method, caveats=caveats))

    def climb(self, mode: Mode) -> Mode:
        mode.climb()
        return mode

    def complaints(self, fit: Fit) -> list[str]:
        return list(too_narrow(self.problem.model, fit, self.feed.shown, is_settled=True).values())
