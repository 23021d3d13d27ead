"""Products of CPU tensors run on PyTorch's OpenMP threads."""

import subprocess
import sys

import pytest

import anygemm as ag
from tests.support import on_linux

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_any_size_of_team_gives_the_same_bits(threads):
    a, b = torch.randn((2, 300, 300), generator=torch.Generator().manual_seed(0))
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        result = ag.matmul(a, b)
    finally:
        torch.set_num_threads(before)
    assert result.numpy().tobytes() == ag.matmul(a.numpy(), b.numpy()).tobytes()


@on_linux
@pytest.mark.parametrize("in_parent", ["anygemm.matmul(x, x)", "x.exp()"])
def test_a_forked_child_does_not_wait_for_its_parents_team(in_parent):
    script = f"""if True:
        import os, signal, anygemm, torch
        x = torch.ones(512, 512)
        {in_parent}
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(int((anygemm.matmul(x, x).numpy() != 512).any()))
        assert os.wait()[1] == 0
    """
    subprocess.run([sys.executable, "-c", script], check=True)
