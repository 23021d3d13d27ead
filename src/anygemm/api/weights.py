"""The public functions that prepare a matrix of weights for many products."""

from typing import Any, overload

from anygemm.ops.matmul import packing
from anygemm.ops.quantised import weights
from anygemm.ops.quantised.weights import Quantized, WeightFormat


@overload
def pack(b: Quantized) -> Quantized: ...
@overload
def pack(b: Any) -> packing.Packed: ...


def pack(b: Any) -> packing.Packed | Quantized:
    """Copies `b` once into the layout that its device's kernels read fastest.

    Packing pays when the same weights multiply a few rows many times. Later changes to `b` do not affect the copy.

    Args:
        b: An array (..., K, N) or a vector (K,), on any device. For `nearest` and `distances`, their `y`.

    Returns:
        A `Packed` on the same device, to pass in place of `b`. A `Packed` or a `Quantized` is returned as it is.

    Raises:
        ValueError: `b` is a scalar.
        TypeError: `b` is a Dask array, or has a type that no kernel reads, such as `object`.

    Example:
        >>> weights = ag.pack(np.array([[1.0, 2.0], [3.0, 4.0]]))
        >>> ag.matmul(np.array([[1.0, 1.0]]), weights).tolist()
        [[4.0, 6.0]]
    """
    return b if isinstance(b, Quantized) else packing.pack(b)


def quantize(weight: Any, format: WeightFormat, group: int | None = None) -> Quantized:
    """Quantises a matrix of weights to 4 or 8 bits.

    Each group's scale is chosen by search, for the least error, and each weight is rounded to the nearest level. A
    CUDA tensor is quantised on its GPU.

    Args:
        weight: A matrix (N, K) of real numbers, with a row for each output, as in `torch.nn.Linear`. Or a stack
            (E, N, K) of a layer's experts, each of which is quantised by itself.
        format: "int8" (symmetric about zero), "int4" (with a zero point for each group), "nf4" (QLoRA's NormalFloat),
            "mxfp4" or "nvfp4" (4-bit floats), or "fp8" (float8 e4m3).
        group: The number of consecutive weights along K that share a scale. K need not be a multiple of it. The
            default is 128, except that "mxfp4" always has 32 and "nvfp4" 16.

    Returns:
        A `Quantized` of the same shape, on the device of `weight`. Pass its `.T` as the `b` of a product, or a
        stack's `.mT` as the `b` of `grouped_matmul`.

    Raises:
        ValueError: `format` is unknown, `group` does not suit it, or `weight` has another shape or holds NaN,
            infinity or a magnitude above 2**126.
        TypeError: `group` is not an integer, or `weight` is complex or a Dask array.

    Example:
        >>> w = ag.quantize(np.array([[0.0, 5.01, 15.0], [30.0, 7.99, 0.0]]), "int4")
        >>> w.dequantize().tolist()
        [[0.0, 5.0, 15.0], [30.0, 8.0, 0.0]]
        >>> ag.matmul(np.ones(3, np.float32), w.T).tolist()
        [20.0, 38.0]
    """
    return weights.rounded(weight, format, group)
