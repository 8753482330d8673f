import re
import subprocess
import sys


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
