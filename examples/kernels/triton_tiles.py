"""A @ B in Triton, with one program for each tile of the result: anygemm check triton_tiles.py:multiply"""

import torch
import triton
import triton.language as tl

TILE = 32


@triton.jit
def tile_of_product(a, b, c, m, n, k, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    sums = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, TILE):
        depths = start + tl.arange(0, TILE)
        a_tile = tl.load(a + rows * k + depths[None, :], (rows < m) & (depths[None, :] < k), other=0)
        b_tile = tl.load(b + depths[:, None] * n + columns, (depths[:, None] < k) & (columns < n), other=0)
        sums = tl.dot(a_tile, b_tile, sums, input_precision="ieee")
    tl.store(c + rows * n + columns, sums, (rows < m) & (columns < n))


def multiply(a, b):
    (m, k), n = a.shape, b.shape[1]
    c = torch.empty((m, n), dtype=a.dtype, device=a.device)
    tile_of_product[triton.cdiv(m, TILE), triton.cdiv(n, TILE)](a.contiguous(), b.contiguous(), c, m, n, k, TILE)
    return c
