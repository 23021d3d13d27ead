"""Compiles and dispatches a user's WGSL kernel."""

import functools
from typing import Any

import wgpu

from anygemm.profiler.cases import Case
from anygemm.profiler.user_kernels.kernel import UserKernel
from anygemm.profiler.user_kernels.loaders import interface
from anygemm.profiler.user_kernels.loaders.interface import Addresses, BoundKernel, LoadedKernel
from anygemm.profiler.user_kernels.signatures import MATRICES, BufferBinding
from anygemm.runtimes.runtime import Runtime
from anygemm.runtimes.webgpu import WebGpuRuntime
from anygemm.support.errors import UnsupportedError
from anygemm.support.sizes import round_up


def load(kernel: UserKernel, runtime: Runtime) -> LoadedKernel:
    assert isinstance(runtime, WebGpuRuntime) and kernel.signature
    gpu, bindings = runtime.gpu, kernel.signature.bindings
    groups = [[each for each in bindings if each.group == at] for at in range(max(b.group for b in bindings) + 1)]
    visibility = wgpu.ShaderStage.COMPUTE
    try:
        module = gpu.create_shader_module(code=kernel.source)
        layouts = [
            gpu.create_bind_group_layout(
                entries=[{"binding": b.number, "visibility": visibility, "buffer": {"type": b.kind}} for b in group]
            )
            for group in groups
        ]
        pipeline = gpu.create_compute_pipeline(
            layout=gpu.create_pipeline_layout(bind_group_layouts=layouts),
            compute={"module": module, "entry_point": kernel.signature.entry},
        )
    except wgpu.GPUError as error:
        raise interface.compile_error(kernel, str(error), "wgsl") from None

    def resource(binding: BufferBinding, case: Case, addresses: Addresses) -> dict[str, Any]:
        if (role := binding.parameters[0].role) not in MATRICES:
            content = b"".join(interface.number_for(each, case).tobytes() for each in binding.parameters)
            usage = wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.STORAGE
            padded = content.ljust(round_up(len(content), 16), b"\0")
            return {"buffer": gpu.create_buffer_with_data(data=padded, usage=usage)}
        # WebGPU hides an access past a binding's end, so the binding includes any guard border that follows the
        # matrix, unless the kernel asks for the binding's length.
        buffer, offset = addresses[role]
        exact = round_up(case.arrays["out" if role == "c" else role].span[1], 4)
        size = exact if "arrayLength" in kernel.text else buffer.size - offset
        return {"buffer": buffer, "offset": offset, "size": size}

    def bind(case: Case, addresses: Addresses) -> BoundKernel:
        _, grid = kernel.launch_sizes(case)
        if max(grid) > runtime.device.max_grid[0]:
            raise UnsupportedError(f"its grid {grid} is past the {runtime.device.max_grid[0]} that WebGPU allows")
        entries = [[{"binding": b.number, "resource": resource(b, case, addresses)} for b in group] for group in groups]
        bound = [gpu.create_bind_group(layout=at, entries=each) for at, each in zip(layouts, entries, strict=True)]
        return BoundKernel(functools.partial(runtime.dispatch, pipeline, bound, grid))

    return bind
