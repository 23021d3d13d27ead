"""A command says on a terminal that it is compiling, and says nothing of it anywhere else."""

import contextlib
import os
import subprocess
import sys

import pytest

from anygemm.cli.status_line import COMPILING

RUN = ["run", "-c", "import numpy as np; a = np.ones((300, 300), int); print((a @ a).max())"]
BENCH = ["bench", "--m=33", "--n=20", "--k=50", "--iterations=1", "--peers=none"]
LADDER = ["ladder", "--m=33", "--n=20", "--k=50", "--profiling-duration=1", "--peers=none"]


def start(words, cache, stderr):
    environment = os.environ | {"ANYGEMM_CACHE_DIR": str(cache), "TERM": "xterm"}
    command = [sys.executable, "-m", "anygemm", *words]
    return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=stderr)


def on_a_terminal(words, cache):
    """What the command writes to standard error."""
    ours, theirs = os.openpty()
    process, written = start(words, cache, theirs), b""
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):  # Linux ends a terminal with EIO
        while piece := terminal.read(4096):
            written += piece
    assert process.wait() == 0
    return written.decode()


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
@pytest.mark.parametrize("words", [RUN, BENCH, LADDER], ids=lambda words: words[0])
def test_a_terminal_is_told_of_compiling_only_while_the_cache_is_empty(words, tmp_path):
    cold, warm = (on_a_terminal(words, tmp_path) for _ in range(2))
    assert COMPILING in cold and COMPILING not in warm
    assert "K" in cold.rpartition(COMPILING)[2]  # the escape sequences that erase a line end in K


def test_a_pipe_is_told_nothing(tmp_path):
    process = start(RUN, tmp_path, subprocess.PIPE)
    assert (process.communicate()[1], process.returncode) == (b"", 0)
