"""This package is the `anygemm` command. Each subcommand has a module of its name, and `commands.py` lists them."""

import sys

from anygemm.cli.program import Invocation


def main(arguments: list[str] | None = None) -> None:
    """Runs the command line.

    The exit status is 0 for success, 1 for a wrong result or a regression, 2 for bad input, and 130 after Ctrl-C.
    `anygemm run` exits with its program's status instead. It is dispatched here, so that the program does not wait for
    the other subcommands to be imported.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments[:1] == ["run"] and (invocation := Invocation.of(arguments[1:])):
        invocation.run()
    else:
        from anygemm.cli.commands import execute

        execute(arguments)
