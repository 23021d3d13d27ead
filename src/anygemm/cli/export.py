"""`anygemm export` writes a product's kernels for use without Python. The work is done in the package `export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from anygemm.cli import options
from anygemm.cli.terminal import say_wrapped

_PAGE_SIZES = (256, 1024, 2048)  # the squares that the page offers, unless a size is given


def export(
    target: Annotated[
        str, Option(metavar="NAME", help="cpu, cpu:avx2, cuda:sm_90 and the like, opencl, webgpu or page.")
    ] = "cpu",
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
    activation: options.Activations = None,
    precision: options.Precisions = None,
    kernel: options.Kernel = None,
    name: Annotated[str, Option("--name", metavar="NAME", help="The name of the function and its files.")] = "gemm",
    output: Annotated[
        Path | None, Option(metavar="FOLDER", help="Where to write; for a page, a file.  [default: NAME, ladder.html]")
    ] = None,
) -> None:
    """Write a product's kernels as C, CUDA or JavaScript.

    The folder also gets an example that runs the product and checks it. A size that is not given is 1024.
    """
    typed = dict(locals())
    from anygemm.export import files, page, product, targets  # imported here because they load LLVM

    with options.blaming("target"):
        device = targets.device_for(target)
    if target.strip().lower() == "page":
        output = output or Path("ladder.html")
        if kernel or output.suffix.lower() not in (".html", ".htm"):
            raise ValueError("a page takes no --kernel, and its --output must end in .html")
        sizes = _PAGE_SIZES if m is None and n is None and k is None else (1024,)
        files.write({output.name: page.page_for([options.single_case(typed, size) for size in sizes])}, output.parent)
        return say_wrapped(f"The page is in {output}")
    exported = product.ExportedProduct(options.single_case(typed), device, name, kernel)
    contents, folder = files.files_of(exported), output or Path(name)
    files.write(contents, folder)
    say_wrapped(f"{exported.case}, planned for {device.name} ({device.architecture})")
    if getattr(device, "emulated", False):
        say_wrapped(("That driver runs on the CPU. To plan for a GPU, pass --target=opencl:generic.", "yellow"))
    say_wrapped(f"{folder} holds {', '.join(contents)}")
