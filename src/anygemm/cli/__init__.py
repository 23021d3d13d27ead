"""The `anygemm` command."""

import sys

from anygemm.cli.program import Invocation


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0, with 1 for a wrong result or a regression, with 2 for bad input, or with 130 on Ctrl-C.

    A program that is run gives its own status, and does not wait for the other commands to be imported.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments[:1] == ["run"] and (invocation := Invocation.of(arguments[1:])):
        invocation.run()
    else:
        from anygemm.cli.commands import execute

        execute(arguments)
