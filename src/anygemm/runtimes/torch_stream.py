"""PyTorch's current stream on a GPU. PyTorch must be imported, and have started on the GPU."""

import functools
import sys
from collections.abc import Callable

from anygemm.support import probing


@functools.cache
def stream_reader(index: int) -> Callable[[], int]:
    """PyTorch's public function takes a third of a whole call's time, so this prefers the one that Triton calls."""
    torch = sys.modules["torch"]

    def public() -> int:
        return torch.cuda.current_stream(index).cuda_stream

    is_sound = probing.holds(lambda: torch._C._cuda_getCurrentRawStream(index) == public())
    return functools.partial(torch._C._cuda_getCurrentRawStream, index) if is_sound else public
