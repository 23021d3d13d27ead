"""A `Norm` describes the LayerNorm or RMSNorm that a kernel applies to the rows of A as it reads them."""

from typing import NamedTuple

from anygemm.core.matrix import Matrix


class Norm(NamedTuple):
    """Each row x becomes `x / sqrt(mean(x ** 2) + epsilon) * weight + bias`, rounded once to A's type."""

    is_centred: bool  # whether the row's mean is subtracted first, as in LayerNorm
    epsilon: float
    vectors: tuple[Matrix, ...] = ()  # the weight and then the bias, as far as there are any. Each is one row of K.
