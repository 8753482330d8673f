import re
import runpy
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_the_demo_runs_outside_the_checkout_and_agrees_with_the_exact_gp(tmp_path):
    command = [sys.executable, "-m", "pyro_gpprior", "--num-samples", "50"]
    output = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    network, exact = (
        float(re.search(rf"{name} +(\S+)", output)[1]) for name in ("network", "exact GP")
    )
    assert abs(network / exact - 1) < 0.15
    assert "Prior report" in output and "r_hat" in output
    assert (tmp_path / "mauna_loa.png").read_bytes().startswith(b"\x89PNG")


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
