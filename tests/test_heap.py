import weakref

import pytest
import torch

from pyro_gpprior._util.heap import join_rows, total_memory


def test_the_memory_is_known_without_sysconf(monkeypatch):
    wanted = total_memory(torch.device("cpu"))
    monkeypatch.delattr("os.sysconf", raising=False)
    assert 2**28 < total_memory(torch.device("cpu")) == wanted < 2**50


def test_parts_are_joined_without_being_kept():
    whole, seen = torch.randn(2, 23), []

    def parts():
        for index, piece in enumerate(whole.split(4, -1)):
            assert all(earlier() is None for earlier in seen[:-1])
            part = piece.clone()
            seen.append(weakref.ref(part))
            yield {"by_row": part, "shared": torch.tensor(index)}

    joined = join_rows(parts(), {"by_row": -1}, 21)
    assert torch.equal(joined["by_row"], whole[:, :21]) and joined["shared"] == 0


# The tracer takes the comparisons of sizes for constants, which they are.
@pytest.mark.filterwarnings("ignore:`torch.jit.trace` is deprecated")
@pytest.mark.filterwarnings("ignore:Converting a tensor to a Python boolean")
def test_gradients_pass_through_the_join():
    def join(whole):
        return join_rows(({"f": piece.sin()} for piece in whole.split(2)), {"f": 0}, 5)["f"]

    whole = torch.randn(5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(join, whole) and torch.autograd.gradgradcheck(join, whole)
    assert torch.equal(torch.jit.trace(join, whole)(2 * whole), join(2 * whole))
