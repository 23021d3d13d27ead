"""`anygemm explain` prints the plan for one problem, or its generated code, without running it."""

from typing import Annotated

from typer import Option

from anygemm.cli import options
from anygemm.profiler.plans import plan_of
from anygemm.runtimes.registry import runtime_for


def explain(
    device: options.DeviceName = "cpu",
    m: options.M = None,
    n: options.N = None,
    k: options.K = None,
    batch: options.Batch = None,
    a: options.A = None,
    b: options.B = None,
    c: options.C = None,
    alpha: options.Alpha = None,
    beta: options.Beta = None,
    bias: options.Bias = False,
    symmetric: options.Symmetric = False,
    activation: options.Activations = None,
    precision: options.Precisions = None,
    einsum: options.EinsumSpec = None,
    sizes: options.Sizes = None,
    kernel: options.Kernel = None,
    threads: options.Threads = None,
    source: Annotated[bool, Option("--source", help="Print the generated code in place of the plan.")] = False,
) -> None:
    """Say which kernel runs a product, and why.

    The steps and the workspace are listed too. A size that is not given is 1024.
    """
    case = options.single_case(dict(locals()))
    options.limit_threads(threads)
    print(plan_of(case, runtime_for(device), kernel).describe(source))
