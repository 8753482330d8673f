"""The code in the README and the manual, run as written.

After a change to an example, ``python -m tests.test_examples PAGE ...`` rewrites its outputs.
"""

import contextlib
import io
import re
import shlex
import sys
import tempfile
import tomllib
from pathlib import Path

import matplotlib
import numpy as np
import pyro
import pytest
import torch
from torch.distributed.run import get_args_parser

from tests.helpers import assert_finds_the_noise, rms

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
FENCE = re.compile(r"^```(\S*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
# A block of text is the output of the Python before it.
EXAMPLE = re.compile(
    r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE
)
NUMBER = re.compile(r"(-?\d+(?:\.\d*)?)(?= ± ([\d.]+)|)")
# What torchrun gives a lone rank. Its sockets stay on the loopback interface, on free ports.
ONE_RANK = {
    "RANK": "0",
    "WORLD_SIZE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
}
CHECKS = {}


def run(page):
    """In order and in one namespace. Returns that, and what each block printed."""
    matplotlib.use("agg")
    names, outputs = {"__name__": "example"}, []
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        pytest.MonkeyPatch.context() as patch,
    ):
        for variable, value in ONE_RANK.items():
            patch.setenv(variable, value)
        patch.setattr(sys, "excepthook", sys.excepthook)  # A process group replaces it.
        for match in EXAMPLE.finditer(PAGES[page]):
            blank = "\n" * PAGES[page].count("\n", 0, match.start(1))  # For true line numbers.
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(blank + match[1], ROOT / page, "exec"), names)
            outputs.append(printed.getvalue())
        names["files"] = {path.name: path.read_bytes() for path in Path().iterdir()}
    return names, outputs


def is_alike(shown, printed):
    """The same words. A number may be off by 15%, two in its last digit, and any sd after it."""
    if NUMBER.sub("#", shown).split() != NUMBER.sub("#", printed).split():
        return False
    for (a, sd), (b, _) in zip(NUMBER.findall(shown), NUMBER.findall(printed), strict=True):
        digit = 10 ** -len(a.partition(".")[2])
        if abs(float(a) - float(b)) > 0.15 * abs(float(a)) + 2.01 * digit + float(sd or 0):
            return False
    return True


def test_outputs_may_differ_only_by_a_little():
    assert is_alike("sd 0.10 of 200\n", "sd  0.12 of 210")
    assert is_alike("0.00 ± 0.50", "0.40 ± 0.50") and not is_alike("0.00 ± 0.50", "0.60 ± 0.50")
    assert not any(is_alike("sd 0.10", other) for other in ("sd 0.2", "sd -0.10", "mean 0.10", ""))


@pytest.mark.parametrize("page", PAGES)
def test_no_block_escapes_the_tests(page):
    text = PAGES[page]
    languages = [language for language, _ in FENCE.findall(text)]
    assert set(languages) <= {"python", "text", "sh", "{toctree}", "{eval-rst}"}
    assert len(re.findall(r"```+|~~~+", text)) == 2 * len(languages)
    assert languages.count("text") == sum(m[2] is not None for m in EXAMPLE.finditer(text))
    if "how_to" in page:
        assert page in CHECKS and "\n## Options\n" in text.split("\n## Limits\n")[0]


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```sh" in text])
def test_shell_commands_name_what_exists(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text("utf-8"), re.MULTILINE)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    blocks = [code for language, code in FENCE.findall(PAGES[page]) if language == "sh"]
    for line in "".join(blocks).replace("\\\n", " ").splitlines():
        match shlex.split(line, comments=True):
            case ["make", *words]:
                assert {word for word in words if "=" not in word} <= set(targets)
            case ["torchrun", *words]:
                assert get_args_parser().parse_args(words).training_script.endswith(".py")
            case [python, "-m", module, *_] if "python" in python and "." in module:
                assert (ROOT / f"{module.replace('.', '/')}.py").exists()
        for extras in re.findall(r"\.\[([\w,]+)\]", line):
            assert set(extras.split(",")) <= set(project["optional-dependencies"])


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if EXAMPLE.search(text)])
def test_example(page, request):
    code = "".join(match[1] for match in EXAMPLE.finditer(PAGES[page]))
    for extra in ("botorch", "numpyro", "sklearn"):
        if f"pyro_gpprior.{extra}" in code:
            pytest.importorskip(extra)
    if "run_nuts(" in code or page.endswith("uncertain_inputs.md"):
        request.getfixturevalue("xla")
    names, outputs = run(page)
    for match, printed in zip(EXAMPLE.finditer(PAGES[page]), outputs, strict=True):
        if match[2] is not None or page != "README.md":
            assert is_alike(match[2] or "", printed), printed
    if page in CHECKS:
        wanted = CHECKS[page].__code__.co_varnames[: CHECKS[page].__code__.co_argcount]
        CHECKS[page](*(names[name] for name in wanted))


def checks(page):
    """The function takes the page's variables by name, and the ``files`` that it wrote."""
    assert page in PAGES
    return lambda function: CHECKS.setdefault(page, function)


@checks("README.md")
def _(x, y, posterior, draws, levels):
    steps = levels.diff()
    assert ((steps.mean(0) - 0.3).abs() < 3.5 * steps.std(0)).all() and steps.std(0).max() < 0.25
    assert_finds_the_noise(posterior.samples["noise"], y - torch.sin(2 * x))
    new = torch.linspace(-4, 4, 200)
    assert draws["y"].shape == (1000, 200)
    # Closer to the truth than the data is. The prior's mean is 0.7 away.
    assert rms((draws["f.value"].mean(0) - torch.sin(2 * new))[new.abs() < 3]) < 0.1


@checks("docs/quick_start.md")
def _(posterior, new, mean, sd, files):
    low, high = posterior.samples["noise"].quantile(torch.tensor([0.05, 0.95]))
    assert low < 0.1 < high < 2 * low
    assert ((mean - torch.sin(2 * new)).abs() < 3 * sd).all()
    assert sd[:2].max() < 0.1 and abs(sd[2] - 1) < 0.15
    assert files["fit.png"].startswith(b"\x89PNG")


@checks("docs/how_to/regression.md")
def _(posterior, truth, y, mean, sd):
    assert rms(mean - truth[300:]) < 0.1
    assert 0.8 < rms((mean - y[300:]) / sd) < 1.2
    assert posterior.samples["f.lengthscale"].mean(0).argsort().tolist() == [0, 1, 2]


@checks("docs/how_to/counts_and_classes.md")
def _(true_rate, mean, sd, probabilities, true_probabilities):
    assert rms((mean / true_rate).log()) < 0.15 and rms((mean - true_rate) / sd) < 2
    assert rms(probabilities - true_probabilities) < rms(1 / 3 - true_probabilities) / 3


@checks("docs/how_to/kernels.md")
def _(forecast):
    assert abs(forecast["season"][0].diff() - 1) < 0.1
    assert rms(forecast["y"][0] - torch.tensor([0.3 * 5.75 - 0.5, 0.3 * 6.25 + 0.5])) < 0.2


@checks("docs/how_to/hyperparameters.md")
def _(posterior):
    for name, truth in {"f.lengthscale": 0.8, "noise": 0.1}.items():
        draws = posterior.samples[name]
        assert abs(draws.mean() - truth) < 3 * draws.std() < truth / 2


@checks("docs/how_to/random_effects.md")
def _(posterior, spread, true_levels):
    assert "integrated out" in posterior.method
    assert abs(spread.mean() - true_levels.std()) < 2 * spread.std() < true_levels.std() / 2
    # The levels share their mean with the layer, so only their differences are known.
    assert (posterior.samples["level"].mean(0) - true_levels).std() < true_levels.std() / 2


@checks("docs/how_to/survival.md")
def _(shape, lives):
    assert abs(shape.mean() - 1.5) < 3 * shape.std() < 0.3
    medians = torch.tensor([1.0, -1.0]).sin().exp() * np.log(2) ** (1 / 1.5)
    # The function's sd there is about 0.06, and that of a median of 1,000 draws 0.03.
    assert (lives.median(0).values / medians).log().abs().max() < 0.2


@checks("docs/how_to/maps.md")
def _(mean, sd, true_rate, count, area):
    assert 0.4 < rms((mean - true_rate) / sd) < 1.3
    assert rms(mean - true_rate) < rms(count / area - true_rate) / 2


@checks("docs/how_to/aggregated.md")
def _(daily, truth, weekly):
    assert rms((daily.mean(0) - truth) / daily.std(0)) < 1.6
    assert rms(daily.mean(0) - truth) < rms(weekly.repeat_interleave(7) - truth) / 3


@checks("docs/how_to/uncertain_inputs.md")
def _(posterior, found, true_x, measured):
    assert rms(found - true_x) < 0.85 * rms(measured - true_x)
    assert rms((found - true_x) / posterior.samples["x"].std(0)) < 1.5


@checks("docs/how_to/monotone.md")
def _(curves):
    truth = 2 * torch.sigmoid(2 * (torch.linspace(0, 4, 5) - 2))
    assert (curves.diff() > 0).all() and ((curves.mean(0) - truth).abs() < 3 * curves.std(0)).all()


@checks("docs/how_to/deep_kernel.md")
def _(mean, y):
    assert rms(mean - y[200:]) < y.std() / 3


@checks("docs/how_to/comparing.md")
def _(x, y, line, log_factor):
    # The line's evidence by quadrature, over the slope's sd and the noise.
    grid = torch.arange(0.005, 4, 0.01, dtype=torch.float64)
    amplitude, noise = torch.cartesian_prod(grid, grid).T
    along, size = (x @ y) ** 2 / (x @ x), noise**2 + amplitude**2 * (x @ x)
    squares = (y @ y - along) / noise**2 + along / size + amplitude**2 + noise**2
    density = -(squares + size.log() + 60 * np.log(2 * np.pi)) / 2 - 59 * noise.log()
    assert abs(line.log_evidence() - density.logsumexp(0) - np.log(2e-4 / np.pi)) < 0.2
    assert log_factor > 3


@checks("docs/how_to/groups.md")
def _(posterior, y, truth, known, new):
    assert_finds_the_noise(posterior.samples["noise"], y - truth)
    assert known.mean() < new.mean() / 2


@checks("docs/how_to/tables.md")
def _(mean, sd):
    south = 300 - 40 * 3 + 95 / 3
    assert rms(mean[:2] - [south + 50, south]) < 5 and sd[2] > 1.5 * sd[:2].max()


@checks("docs/how_to/large_data.md")
def _(mean, x, together, files):
    assert rms(mean.numpy() - np.sin(2 * np.array(x))) < 0.02
    assert abs(together.samples["noise"].mean() - 0.5) < 0.01 and files["fit.safetensors"]


@checks("docs/how_to/checking.md")
def _(coverage, score, right, files):
    # The true function's mean log density is 0.19.
    assert abs(coverage - 0.9) < 0.05 and abs(score - 0.19) < 0.15
    age, effect = right.lines[0].get_data()
    assert np.std((effect - np.sin(age))[np.abs(age) < 2]) < 0.06
    assert files["checks.png"].startswith(b"\x89PNG")


@checks("docs/how_to/predicting.md")
def _(posterior, new, draws):
    torch.testing.assert_close(draws, posterior.predict(new, return_sites=list(draws)))
    assert rms(draws["f.value"].mean(0) - new.sin()) < 0.1


@checks("docs/how_to/functions.md")
def _(best, slopes):
    # The experiment peaks at 0.748.
    assert abs(best - 0.748) < 0.15 and slopes.std() < 0.5
    assert abs(slopes.mean() - (2 * (2 * best).cos() - 0.2 * best)) < 3 * slopes.std()


@checks("docs/how_to/devices.md")
def _(draws):
    grid = torch.linspace(-4, 4, 200)[25:175]
    assert rms(draws.mean(0).cpu()[25:175] - (2 * grid).sin()) < 0.1


@checks("docs/how_to/numpyro.md")
def _(x, y, samples, draws):
    assert_finds_the_noise(np.array(samples["noise"]), y - np.sin(2 * x))
    assert rms(draws["f.value"].mean(0) - np.sin(2 * x)) < 0.08


@checks("docs/how_to/botorch.md")
def _(candidates):
    assert (candidates - 0.7).abs().min() < 0.1


@checks("docs/reference/fitting.md")
def _(posterior, y):
    # The exact posterior of the rate is a Gamma.
    exact, draws = torch.distributions.Gamma(1 + y.sum(), 1 + len(y)), posterior.samples["rate"]
    assert abs(draws.mean() - exact.mean) < 0.2 * exact.stddev
    assert abs(draws.std() / exact.stddev - 1) < 0.2


@checks("docs/reference/priors.md")
def _(shop_prior, mixed_prior, prior, matern):
    rows = torch.tensor([[0.0, 0], [0.0, 1]])
    assert rms(shop_prior.covariance(rows) - torch.tensor([[2.0, 1], [1, 2]])) < 0.01
    lengthscales = torch.distributions.LogNormal(0.0, 0.5).sample((10_000,))
    wanted = (-0.5 / lengthscales**2).exp().mean()
    assert abs(mixed_prior.covariance([0.0, 1.0])[0, 1] - wanted) < 0.05
    x = torch.linspace(0, 2, 5)
    wanted = matern(2.5)(x).to_dense().detach()
    assert rms(prior.covariance(x, nu=2.5) - wanted) < rms(prior.covariance(x, nu=1.5) - wanted) / 2


def rewrite_outputs(page):
    pyro.set_rng_seed(0)
    outputs = iter(run(page)[1])

    def rewritten(match):
        printed = next(outputs)
        shown = f"\n```text\n{printed}```\n" if printed else ""
        return f"```python\n{match[1]}```\n{shown}"

    (ROOT / page).write_text(EXAMPLE.sub(rewritten, PAGES[page]), "utf-8")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        rewrite_outputs(name)
