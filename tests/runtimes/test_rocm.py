"""PyTorch gives AMD's GPUs the interface of NVIDIA's, so the ROCm runtime is tested on whichever is here."""

import numpy as np
import pytest

from anygemm.core.normalise import CallArrays, normalise_matmul
from anygemm.core.options import Options
from anygemm.core.views import View
from anygemm.epilogue.formula import PLAIN
from anygemm.generators.family import Workspace
from anygemm.planning.choice import choose
from anygemm.runtimes.registry import runtime_for
from anygemm.support.errors import UnavailableError
from tests.support import exact_product, small_integers

torch = pytest.importorskip("torch")


@pytest.fixture
def runtime():
    from anygemm.runtimes.rocm import RocmRuntime

    if not torch.cuda.is_available():
        pytest.skip("no CUDA or ROCm device")
    return RocmRuntime(runtime_for("rocm" if torch.version.hip else "cuda").device)


def test_its_absence_says_what_to_install():
    if torch.version.hip:
        pytest.skip("this is PyTorch's ROCm build")
    with pytest.raises(UnavailableError, match="ROCm build"):
        runtime_for("rocm")


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_a_product_from_upload_to_download(runtime, on_side_stream):
    side = torch.cuda.Stream()
    stream = side.cuda_stream if on_side_stream else runtime.stream
    a, b, out = small_integers((20, 24), np.float16, 1), small_integers((24, 8), np.float16, 2), np.ones((20, 8), "f2")
    problem = normalise_matmul(
        PLAIN, Options(), CallArrays((View.dense(a.dtype, a.shape), View.dense(b.dtype, b.shape), None))
    ).problem
    choice = choose(problem, runtime.device, "triton.pointer")
    (launch,) = map(runtime.load, choice.family.emit(problem, choice.config, Workspace(3)))
    memory = [runtime.allocate(x.nbytes, stream) for x in (a, b, out)]
    addresses = [each.address for each in memory]
    for address, x in zip(addresses, (a, b, out), strict=True):
        runtime.upload(address, x.view(np.uint8), stream)
    launch(addresses, (), stream)
    runtime.download(out.view(np.uint8), addresses[2], stream)
    np.testing.assert_array_equal(out, exact_product(a, b))
    assert runtime.time(lambda: launch(addresses, (), runtime.stream)) > 0


def test_running_out_of_memory(runtime):
    with pytest.raises(MemoryError):
        runtime.allocate(2 * runtime.device.memory, runtime.stream)
    assert runtime.allocate(16, runtime.stream).address


def test_work_keeps_its_order_with_the_callers_stream(runtime):
    x, side, other = torch.zeros(1000, dtype=torch.uint8, device="cuda"), torch.cuda.Stream(), torch.cuda.Stream()
    seen = np.empty(1000, np.uint8)
    for value in (1, 2, 3):
        with torch.cuda.stream(side):
            torch.cuda._sleep(50_000_000)
            x.fill_(value)
            runtime.follow_all(other.cuda_stream)
        runtime.download(seen, x.data_ptr(), other.cuda_stream)
        assert (seen == value).all()
