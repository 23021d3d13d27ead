"""A bad call raises, names its cause, and writes nothing."""

import subprocess
import sys

import numpy as np
import pytest

import anygemm as ag
from anygemm.support.extras import how_to_install
from tests.support import require

A, B = np.ones((3, 4), np.float32), np.ones((4, 5), np.float32)

BAD_CALLS = {
    "inner sizes": (ValueError, r"\(3, 4\).*\(3, 4\)", {"b": A}),
    "batches": (ValueError, "batch axes", {"a": np.ones((2, 3, 4)), "b": np.ones((3, 4, 5))}),
    "scalar": (ValueError, "a is a scalar", {"a": 2.0}),
    "None": (ValueError, "b is None", {"b": None}),
    "ragged": (ValueError, "a is not an array", {"a": [[1], [1, 2]]}),
    "strings": (TypeError, "a has type <U1", {"a": np.full((3, 4), "x")}),
    "dates": (TypeError, "b has type datetime64", {"b": np.zeros((4, 5), "M8[s]")}),
    "complex to real": (TypeError, "Cannot cast", {"a": A * 1j}),
    "complex to real by dtype": (TypeError, "complex", {"a": A * 1j, "dtype": "float32"}),
    "complex alpha": (TypeError, "complex", {"alpha": 1j}),
    "dtype": (TypeError, "'float33' is not a type", {"dtype": "float33"}),
    "unhashable dtype": (TypeError, "dtype", {"dtype": [1]}),
    "text dtype": (TypeError, "dtype has type <U", {"dtype": str}),
    "c": (ValueError, r"c has shape \(3, 4\)", {"c": A}),
    "c that is not read": (ValueError, "c has shape", {"c": A, "beta": 0}),
    "bias": (ValueError, r"bias has shape \(3,\)", {"bias": np.ones(3)}),
    "bias adds axes": (ValueError, "bias has shape", {"bias": np.ones((2, 3, 5))}),
    "scale_a": (ValueError, r"scale_a must .* \(\.\.\., 3, 1\)", {"scale_a": np.ones(3)}),
    "scale_b": (ValueError, "scale_b must", {"scale_b": np.ones((3, 5))}),
    "alpha array": (ValueError, "alpha must be a scalar", {"alpha": np.ones(5)}),
    "alpha text": (TypeError, "alpha has type", {"alpha": "2"}),
    "alpha None": (TypeError, "alpha is None", {"alpha": None}),
    "activation": (ValueError, "'rleu'; choose from relu", {"activation": "rleu"}),
    "operands alone": (ValueError, "no epilogue", {"operands": (A,)}),
    "operands untupled": (TypeError, r"operands=\(x,\)", {"epilogue": max, "operands": A}),
    "operand shape": (ValueError, r"operands\[0\] has shape", {"epilogue": lambda x, g: x * g, "operands": (A,)}),
    "kernel": (ValueError, "unknown kernel 'cpu.fastest'.*cpu.naive", {"kernel": "cpu.fastest"}),
    "parameter": (ValueError, "no parameter 'speed'", {"kernel": "cpu.naive:speed=11"}),
    "parameter's form": (ValueError, "parameter=number", {"kernel": "cpu.naive:fast"}),
    "device": (ValueError, "unknown device 'tpu'", {"device": "tpu"}),
    "device number": (ValueError, "no device 'cpu:3'", {"device": "cpu:3"}),
    "precision": (ValueError, "'fast'; choose from ieee", {"precision": "fast"}),
    "memory": (ValueError, "memory must be a positive", {"memory": -1}),
    "memory text": (TypeError, "number of bytes", {"memory": "1GB"}),
}


@pytest.mark.parametrize(("kind", "message", "arguments"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_refused_before_anything_is_written(kind, message, arguments):
    out = np.full((3, 5), 7, np.float32)
    with pytest.raises(kind, match=message):
        ag.gemm(**{"a": A, "b": B, "out": out, **arguments})
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("kind", "message", "out"),
    [
        (ValueError, "read-only", np.broadcast_to(np.float32(0), (3, 5))),
        (ValueError, r"shape \(5, 3\)", np.zeros((5, 3), np.float32)),
        (ValueError, r"shape \(5,\)", np.zeros(5, np.float32)),
        (TypeError, "pass dtype=int32", np.zeros((3, 5), np.int32)),
        (TypeError, "out must be an array", [[0.0] * 5] * 3),
    ],
)
def test_bad_out(kind, message, out):
    with pytest.raises(kind, match=message):
        ag.matmul(A, B, out=out)


def test_out_that_becomes_read_only_after_a_warm_call():
    out = np.zeros((3, 5), np.float32)
    for function in (ag.matmul, ag.gemm):
        out.flags.writeable = True
        function(A, B, out=out), function(A, B, out=out)
        out.flags.writeable = False
        with pytest.raises(ValueError, match="read-only"):
            function(A, B, out=out)


def test_operands_on_two_devices():
    gpu = ag.to_device(A, require("opencl"))
    with pytest.raises(ValueError, match="a is on opencl:0 but b is on cpu"):
        ag.matmul(gpu, B)
    with pytest.raises(ValueError, match="operands are on opencl:0"):
        ag.matmul(gpu, gpu.T, device="cpu")


@pytest.mark.parametrize(
    ("kind", "message", "offsets"),
    [
        (ValueError, "never decrease", [2, 1]),
        (ValueError, "never decrease", [-1, 1]),
        (ValueError, "passes the 3 rows", [1, 4]),
        (ValueError, "2 groups", [1, 2, 3]),
        (ValueError, "one dimension", [[1, 2]]),
        (TypeError, "integers", [1.0, 2.0]),
    ],
)
def test_bad_offsets(kind, message, offsets):
    with pytest.raises(kind, match=message):
        ag.grouped_matmul(A, np.stack([B, B]), offsets)


def test_a_result_too_large_for_memory():
    column = np.broadcast_to(np.float32(1), (2**24, 1))
    with pytest.raises(MemoryError):
        ag.matmul(column, column.T)
    assert (ag.matmul(A, B) == 4).all()


@pytest.mark.parametrize(("device", "module"), [("cuda", "cuda"), ("opencl", "pyopencl"), ("webgpu", "wgpu")])
def test_a_missing_extra_is_named(device, module):
    code = f"import sys; sys.modules[{module!r}] = None; import anygemm; anygemm.matmul([1.], [1.], device={device!r})"
    assert how_to_install(device) in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


def test_a_missing_driver_is_named():
    pytest.importorskip("cuda.core")
    code = "import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''; import anygemm; anygemm.to_device([1.], 'cuda')"
    assert (
        "install the NVIDIA driver"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )
