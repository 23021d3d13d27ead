"""Builds and launches a user's OpenCL kernel."""

import re
import warnings
from typing import Any

import pyopencl as cl

from anygemm.profiler.cases import Case
from anygemm.profiler.user_kernels.kernel import UserKernel
from anygemm.profiler.user_kernels.loaders import interface
from anygemm.profiler.user_kernels.loaders.interface import Addresses, BoundKernel, LoadedKernel
from anygemm.profiler.user_kernels.signatures import MATRICES
from anygemm.runtimes.runtime import Region, Runtime
from anygemm.support.errors import UnsupportedError


def load(kernel: UserKernel, runtime: Runtime) -> LoadedKernel:
    signature, queue = kernel.signature, runtime.stream
    assert signature
    try:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            program = cl.Program(queue.context, kernel.source).build(_include_options(kernel), cache_dir=False)
    except cl.Error as error:
        raise interface.compile_error(kernel, _with_own_lines(kernel, str(error))) from None
    if signature.entry not in program.kernel_names.split(";"):
        raise ValueError(f"{kernel.file}: {signature.entry} is not compiled; does an #if need a --define?")

    def bind(case: Case, addresses: Addresses) -> BoundKernel:
        function, (block, grid) = cl.Kernel(program, signature.entry), kernel.launch_sizes(case)
        arguments = [
            _buffer_at(addresses[each.role]) if each.role in MATRICES else interface.number_for(each, case)
            for each in signature.parameters
        ]
        for index, argument in enumerate(arguments):
            function.set_arg(index, argument)
        threads = tuple(count * size for count, size in zip(grid, block, strict=True))

        def launch() -> Any:
            try:
                cl.enqueue_nd_range_kernel(queue, function, threads, block)
            except cl.Error as error:
                if error.code in (cl.status_code.INVALID_WORK_GROUP_SIZE, cl.status_code.INVALID_WORK_ITEM_SIZE):
                    raise UnsupportedError(f"{runtime.device} cannot run it in blocks of {block}") from None
                raise
            return arguments  # which must live as long as this function does

        return BoundKernel(launch)

    return bind


def _with_own_lines(kernel: UserKernel, log: str) -> str:
    """NVIDIA's compiler ignores `#line`. This turns its positions in the whole source into those in the user's file."""
    added_lines = kernel.source.partition("#line")[0].count("\n") + 1
    return re.sub(r"<kernel>:(\d+)", lambda found: f"{kernel.path.name}:{int(found[1]) - added_lines}", log)


def _include_options(kernel: UserKernel) -> list[str]:
    """Lets a kernel include the files beside it. The option is left out otherwise, as drivers differ on quoting."""
    return ["-I", f'"{kernel.path.parent}"'] if "#include" in kernel.text else []


def _buffer_at(address: Region) -> Any:
    buffer, offset = address
    return buffer.get_sub_region(offset, buffer.size - offset) if offset else buffer
