import re
import runpy
import subprocess
import sys

import pytest

WITHOUT_EXTRAS = """
import runpy, sys
sys.modules.update(botorch=None, jax=None, numpyro=None, sklearn=None)
runpy.run_module("pyro_gpprior", run_name="__main__")
"""


def printed_by(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0 and "Warning:" not in done.stderr, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_demo_runs_outside_the_checkout_and_agrees_with_the_exact_gp(tmp_path):
    output = printed_by(tmp_path, "-m", "pyro_gpprior")
    network, exact = (
        list(map(float, re.search(rf"^{name} +(\S+) +(\S+)$", output, re.M).groups()))
        for name in ("network", "exact GP")
    )
    assert network == pytest.approx(exact, rel=0.1)
    assert "Prior report" in output and "anchors" in output
    assert (tmp_path / "mauna_loa.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_demo_takes_its_options_and_needs_no_extra(tmp_path):
    printed_by(tmp_path, "-c", WITHOUT_EXTRAS, "--num-samples", "4", "--output", "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("option", "message"),
    [("--num-samples=3", "at least 4"), ("--output=absent/plot.png", "absent does not exist")],
)
def test_bad_options_are_named_before_the_fit(option, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["demo", option])
    monkeypatch.delitem(sys.modules, "pyro_gpprior.__main__", raising=False)
    with pytest.raises(SystemExit, match="2"):
        runpy.run_module("pyro_gpprior", run_name="__main__")
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out
