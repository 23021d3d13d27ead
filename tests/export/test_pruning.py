"""Pruned source holds nothing unused, and compiles to the same kernel."""

import re
import subprocess

import pytest

from anygemm.export import targets
from anygemm.export.product import ExportedProduct
from anygemm.export.pruning import pruned
from anygemm.generators.registry import families
from anygemm.profiler.cases import Case
from anygemm.support import c_source
from tests.export.test_native import CASES, LARGE
from tests.support import cuda_compiler, program

SOURCE = """typedef int used;
typedef int unused;
#define ON 1
#define SIZE 4
#if !ON
inline int chosen() { return 1; }
#elif SIZE * ON > 3
// The right branch.
inline int chosen() { return 2; }
#else
#if UNKNOWN
#endif
inline int chosen() { return 3; }
#endif
// Nothing calls this one }.
inline int idle() { return chosen(); }
inline int twin(used x) { return x; }
inline int twin(unused x) { return x; }
#ifdef UNKNOWN
#define LEFT 1
#else
#define LEFT 2
#endif
__kernel void entry(used x) { twin(chosen() + LEFT + x.idle); }
"""
PRUNED = """typedef int used;
// The right branch.
inline int chosen() { return 2; }
inline int twin(used x) { return x; }
#ifdef UNKNOWN
#define LEFT 1
#else
#define LEFT 2
#endif
__kernel void entry(used x) { twin(chosen() + LEFT + x.idle); }
"""


def test_what_is_kept():
    assert pruned(SOURCE) == PRUNED


def sources_of(case, device, kernel=None):
    return {each.launch.source for each in ExportedProduct(case, device, "layer", kernel).launches}


@pytest.mark.parametrize("device", [targets.BROWSER, targets.ANY_OPENCL, targets.typical_nvidia(90)], ids=str)
def test_every_function_that_is_left_is_called(device):
    rungs = [family.name for family in families(device) if family.rung is not None]
    sources = [sources_of(Case.of(64, 64, 64), device, rung) for rung in rungs]
    sources += [sources_of(CASES[name], device) for name in ("epilogue", "deep", "bytes", "weights")]
    for source in set().union(*sources):
        code = c_source.bare(pruned(source, {"__CUDA_ARCH__": 900}))
        functions = re.findall(
            r"^(?:fn|static inline \w+|(?:DEVICE|__device__ __forceinline__) \w+) (\w+)\(", code, re.M
        )
        assert functions and "e5m2" not in code and "accurate_sin" not in code
        assert [name for name in functions if len(re.findall(rf"\b{name}\b", code)) < 2] in (
            [],
            re.findall(r"fn (anygemm_\w+)", code),
        )


@pytest.mark.parametrize("name", ["tiles", "float8", "complex", "weights", "bytes"])
def test_pruned_cuda_has_the_same_instructions(name, tmp_path):
    def instructions(source):
        (path := tmp_path / "kernel.cubin").write_bytes(cuda_compiler().compile_cubin(source, 90))
        entry = re.search(rb"\.text\.\w+", path.read_bytes())[0].decode()
        return subprocess.run([program("readelf"), "-x", entry, path], capture_output=True).stdout

    for source in sources_of((CASES | LARGE)[name], targets.typical_nvidia(90)):
        whole = instructions(source)
        assert len(whole) > 1000 and instructions(pruned(source, {"__CUDA_ARCH__": 900})) == whole
