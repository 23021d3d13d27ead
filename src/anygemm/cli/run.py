"""This module gives `anygemm run` its help and its usage errors.

A well-formed command never arrives here: `main` passes it straight to `program.py`.
"""

from typing import Annotated

from typer import Argument, Option


def run(
    program: Annotated[
        list[str] | None, Argument(metavar="SCRIPT [ARGS]...", help="A file, a folder or -, and its own arguments.")
    ] = None,
    report: Annotated[bool, Option("--report", help="At the end, list the products and who ran them.")] = False,
    module: Annotated[str | None, Option("-m", metavar="MODULE", help="Run a module in place of a script.")] = None,
    code: Annotated[str | None, Option("-c", metavar="CODE", help="Run this text in place of a script.")] = None,
) -> None:
    """Run a Python program with faster matrix products.

    anygemm takes over NumPy's and PyTorch's products where it expects a gain. Options of python, such as -u, -i and
    -W, go before the program's name.
    """
    raise ValueError("name a script, or give -m MODULE or -c CODE")
