"""`anygemm devices` lists each device with its limits, types, kernels and peers."""

import dataclasses

from anygemm.cli.terminal import say, say_wrapped
from anygemm.generators.registry import families
from anygemm.profiler import peers
from anygemm.profiler.cases import SHORT_TYPES, Case
from anygemm.profiler.plans import CasePlan
from anygemm.runtimes.registry import KINDS, runtimes_of
from anygemm.runtimes.runtime import Runtime
from anygemm.support.errors import UnavailableError, UnsupportedError
from anygemm.support.extras import prose_and_commands

_IN_HEADING = ("kind", "index", "name")  # the fields of a device that its heading already shows


def devices() -> None:
    """List the devices, and what each can do.

    For a kind of device that cannot be used, the list says what is missing.
    """
    for kind in KINDS:
        try:
            found = runtimes_of(kind)
        except UnavailableError as error:
            say((kind, "bold"), "  not available")
            for prose, command in prose_and_commands(" ".join(str(error).split())):
                say_wrapped("  ", prose)
                if command:
                    say("    ", command)  # unwrapped, so that it can be pasted
            continue
        for runtime in found:
            say((str(runtime.device), "bold"), f"  {runtime.device.name}")
            for topic, items in _facts(runtime).items():
                say_wrapped((f"  {topic:<9}", "dim"), ", ".join(items) or "none")


def _facts(runtime: Runtime) -> dict[str, list[str]]:
    device = runtime.device
    values = {each.name: getattr(device, each.name) for each in dataclasses.fields(device)}
    plain = {name: value for name, value in values.items() if isinstance(value, int | float | str)}
    return {
        "limits": [f"{name}={_show(value)}" for name, value in plain.items() if name not in _IN_HEADING],
        "types": [name for name in SHORT_TYPES if _multiplies(runtime, name)],
        "kernels": [family.name for family in families(device)],
        "peers": [name for name, _ in peers.choose(runtime)],
    }


def _multiplies(runtime: Runtime, type_name: str) -> bool:
    try:
        CasePlan(Case.of(64, 64, 64, type_name), runtime)
    except UnsupportedError:
        return False
    return True


def _show(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
