"""Prints and parses kernel names, such as `cuda.wgmma:tile_m=128:tile_n=256`.

A name is a family's name, or a glob over such names, followed by any number of `:parameter=number` settings.
"""

import dataclasses
import re
from typing import Any, NamedTuple

from anygemm.generators.family import Family

MAX_NAME_LENGTH = 500  # in characters


class KernelName(NamedTuple):
    pattern: str  # a family's name, or a glob over families' names
    parameters: dict[str, int]


def _parameters_of(config: Any) -> dict[str, int]:
    return {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}


def format_name(family: Family[Any], config: Any) -> str:
    return family.name + "".join(f":{key}={int(value)}" for key, value in _parameters_of(config).items())


def parse_name(name: str) -> KernelName:
    if len(name) > MAX_NAME_LENGTH:
        raise ValueError(f"a kernel's name has at most {MAX_NAME_LENGTH} characters, not {len(name)}")
    pattern, *settings = (part.strip() for part in name.split(":"))
    parameters = {}
    for setting in settings:
        parts = re.fullmatch(r"([a-z_][a-z0-9_]*) *= *([0-9]{1,9})", setting)
        if not parts:
            raise ValueError(f"kernel {name!r}: {setting!r} is not of the form parameter=number")
        if parts[1] in parameters:
            raise ValueError(f"kernel {name!r} sets {parts[1]} twice")
        parameters[parts[1]] = int(parts[2])
    return KernelName(pattern, parameters)


def with_parameters(family: Family[Any], config: Any, parameters: dict[str, int]) -> Any:
    """Returns `config` with the given parameters replaced. Raises ValueError for an unknown name or a bad bool."""
    known = _parameters_of(config)
    for key, value in parameters.items():
        if key not in known:
            raise ValueError(f"kernel {family} has no parameter {key!r}; it has {', '.join(known) or 'none'}")
        if isinstance(known[key], bool) and value > 1:
            raise ValueError(f"kernel {family}: {key} is 0 or 1, not {value}")
    return dataclasses.replace(config, **{key: type(known[key])(value) for key, value in parameters.items()})
