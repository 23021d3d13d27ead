"""This module reads PyTorch's current stream on a GPU. PyTorch must be imported, with its GPU support initialised."""

import functools
import sys
from collections.abc import Callable

from anygemm.support import probing


@functools.cache
def stream_reader(index: int) -> Callable[[], int]:
    """Returns a function that gives the handle of PyTorch's current stream on GPU `index`.

    PyTorch's public function takes a third of the host time of a whole product. So the private one that Triton calls
    is used instead, provided that it exists and gives the same answer.
    """
    torch = sys.modules["torch"]

    def public() -> int:
        return torch.cuda.current_stream(index).cuda_stream

    is_sound = probing.holds(lambda: torch._C._cuda_getCurrentRawStream(index) == public())
    return functools.partial(torch._C._cuda_getCurrentRawStream, index) if is_sound else public
