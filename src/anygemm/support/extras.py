"""This module words the command that installs an optional part of anygemm, which is called an extra.

The command names the extra's own packages and the running interpreter. It therefore works from any folder, whether
anygemm came from an index, a wheel or a clone, and whether or not its virtual environment is activated.
"""

import sys

# The extras that a message may ask for. A test holds this table to pyproject.toml, which a wheel does not include.
REQUIREMENTS = {
    "cuda": ("cuda-core>=1.2", "cuda-bindings>=13.0.3,<14", "nvidia-cuda-nvrtc>=13.0,<14"),
    "cuda12": ("cuda-core>=1.2", "cuda-bindings>=12.9.4,<13", "nvidia-cuda-nvrtc-cu12>=12.9,<13"),
    "opencl": ("pyopencl>=2025.1",),
    "webgpu": ("wgpu>=0.31",),
    "triton": ("triton>=3.6", "torch>=2.11"),
    "transformers": ("transformers>=5.17,<6", "torch>=2.9", "accelerate>=1.1", "gguf>=0.17"),
    "plot": ("matplotlib>=3.9",),
}
_BEFORE_COMMAND = " with: "
ALTERNATIVE = " ; "  # follows a command in a message that goes on to offer another


def how_to_install(extra: str) -> str:
    """Returns a clause for an error message, which names the extra and ends with the command."""
    python = sys.executable or "python"  # an embedded interpreter may not know its own path
    python = f'"{python}"' if " " in python else python
    packages = " ".join(f'"{requirement}"' for requirement in REQUIREMENTS[extra])
    return f"install the extra [{extra}]{_BEFORE_COMMAND}{python} -m pip install {packages}"


def prose_and_commands(message: str) -> list[tuple[str, str]]:
    """Splits a message into its prose and the install command, if any, that follows each piece of that prose."""
    pieces = (piece.partition(_BEFORE_COMMAND) for piece in message.split(ALTERNATIVE))
    return [(prose + joint.rstrip(), command) for prose, joint, command in pieces]
