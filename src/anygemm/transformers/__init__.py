"""Loads Hugging Face models onto anygemm's quantised kernels: `AnygemmConfig` quantises one, and `load` opens one.

Importing this package registers the method "anygemm" with transformers, so that `from_pretrained` also opens the
checkpoints that `save_pretrained` writes for such a model, and takes `experts_implementation="anygemm"`.
"""

try:
    import gguf as _gguf  # noqa: F401
    import torch as _torch  # noqa: F401
    import transformers as _transformers  # noqa: F401
except ModuleNotFoundError as error:
    from anygemm.support.extras import how_to_install

    raise ModuleNotFoundError(
        f"anygemm.transformers needs {error.name}: {how_to_install('transformers')}", name=error.name
    ) from error

from anygemm.torch import experts as _experts  # noqa: F401
from anygemm.torch.pretrained import AnygemmConfig
from anygemm.transformers.loading import load

__all__ = ["AnygemmConfig", "load"]
