"""Two gloo processes on this machine, started by torchrun, against one process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import assert_matches, gp_posterior, gram, matern, normal_mean, rbf, rms, svi
from tests.infer.ranks_script import MANY_X, MANY_Y, RESUMABLE, X, Y, one_gradient
from tests.infer.test_training import acting_at, crash


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.filterwarnings("ignore:There are fewer than")
@pytest.mark.slow
def test_two_ranks_fit_as_one_process_does_and_survive_a_death(rbf_prior, tmp_path):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    finished = subprocess.run(
        [sys.executable, *launch, "-m", "tests.infer.ranks_script", tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert finished.returncode != 0 and (tmp_path / "rank1").exists(), finished.stderr
    first, second = (torch.load(tmp_path / f"rank{rank}") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)

    alone = one_gradient(rbf_prior, X, Y, num_samples=1)
    for cut in (15, 4):
        torch.testing.assert_close(first[f"cut {cut}"], alone)
    assert_matches(first["batches"]["mu"], 60 / 40, 40**-0.5, ess=200)
    exact = gp_posterior(gram(rbf(), X).repeat(2, 2), Y)
    assert_matches(first["default"]["mean"], *exact, ess=400)
    assert_matches(first["auto"]["mean"], *exact, ess=400)
    mean, sd = gp_posterior(gram(rbf(), torch.cat([MANY_X, X])), MANY_Y)
    assert_matches(first["streamed"]["mean"], mean, sd, ess=400)
    rough = gp_posterior(gram(matern(0.5), torch.cat([MANY_X, X])), MANY_Y)
    assert_matches(first["neighbours"]["mean"], *rough, ess=400)
    # Another basis has another posterior, but either rank alone would miss the other's range.
    assert rms(first["learned"]["mean"].mean(0) - mean) < 2 * rms(sd)

    _, (rest, resumed), (count, whole) = first["searches"]
    assert rest < count - 2 and torch.equal(resumed, whole)
    assert torch.equal(first["interrupted"], first["whole"][:5])
    assert torch.equal(first["resumed"], first["whole"])
    # The survivor saved step 13, and one process with all the rows can go on from it.
    model = acting_at(30 - 13 + 1, crash, normal_mean)
    losses = svi(model, Y, checkpoint=tmp_path / "lost", **RESUMABLE).losses
    assert len(losses) == 30 and torch.equal(losses[:13], first["whole"][:13])


def test_asking_for_ranks_without_a_group_names_the_fix():
    with pytest.raises(ValueError, match="init_process_group"):
        svi(normal_mean, Y, distributed=True)
