"""3x3 convolution of stride 1 and padding 1 by Winograd's minimal filtering (Lavin and Gray, 2015).

A tile of 4x4 outputs takes 36 multiplications for each pair of channels, not 144. Moving pixels into and out of
the tiles' domain is a sparse matrix times rows of channels, which `embedding_bag` does in one pass.
"""

from collections.abc import Iterator
from functools import cache, lru_cache
from math import ceil
from typing import NamedTuple

import torch
from torch.nn import functional as F

# With 2/3 and 3/2 in place of the textbook 1 and 2, the rounding error stays near that of a direct convolution.
_POINTS = {2: [0, 1, -1], 4: [0, 2 / 3, -2 / 3, 3 / 2, -3 / 2]}
_CHUNK_PIXELS = 2048  # bounds the scratch memory
_LARGE_TILE_PIXELS = 512  # below this, transforming the weights for 4x4 tiles costs more than it saves


class _Sparse(NamedTuple):
    columns: torch.Tensor
    row_starts: torch.Tensor
    values: torch.Tensor

    def __matmul__(self, dense: torch.Tensor) -> torch.Tensor:
        return F.embedding_bag(self.columns, dense, self.row_starts, mode="sum", per_sample_weights=self.values)


def conv3x3(x: torch.Tensor, taps: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`taps` is the weight as (3, 3, in, out). It is transformed at each call, so that no larger copy is kept."""
    count, _, height, width = x.shape
    inputs, outputs = taps.shape[2:]
    tile = 4 if count * height * width >= _LARGE_TILE_PIXELS else 2
    filters = (_transforms(tile)[1] @ taps.view(9, -1)).view(-1, inputs, outputs)
    pixels = x.permute(0, 2, 3, 1).contiguous()
    result = x.new_empty(count, height, width, outputs)
    for images, top, bottom in _chunks(count, height, width, tile):
        source, target = pixels[images, max(top - 1, 0) : bottom + 1], result[images, top:bottom]
        gather, scatter = _plan(tile, len(source), bottom - top, width, top > 0, bottom < height)
        products = torch.bmm((gather @ source.view(-1, inputs)).view(len(filters), -1, inputs), filters)
        torch.add(scatter @ products.view(-1, outputs), 0 if bias is None else bias, out=target.view(-1, outputs))
    return result.permute(0, 3, 1, 2)


def _chunks(count: int, height: int, width: int, tile: int) -> Iterator[tuple[slice, int, int]]:
    """Several whole images at a time, or bands of rows of one."""
    images = max(1, _CHUNK_PIXELS // (height * width))
    rows = height if images > 1 else tile * ceil(_CHUNK_PIXELS / (width * tile))
    for first in range(0, count, images):
        for top in range(0, height, rows):
            yield slice(first, first + images), top, min(top + rows, height)


@cache
def _transforms(tile: int) -> list[torch.Tensor]:
    """For the input, the filter and the output, each over both axes: Toom-Cook at `_POINTS` and infinity."""

    def evaluation(terms: int) -> torch.Tensor:
        powers = torch.tensor(_POINTS[tile], dtype=torch.float64)[:, None] ** torch.arange(terms)
        return torch.cat([powers, torch.eye(terms)[-1:]])

    one_axis = (evaluation(tile + 2).inverse().T, evaluation(3), evaluation(tile).T)
    return [torch.kron(matrix.contiguous(), matrix.contiguous()).float() for matrix in one_axis]


@lru_cache(maxsize=32)
def _plan(tile: int, count: int, rows: int, width: int, row_above: bool, row_below: bool) -> tuple[_Sparse, _Sparse]:
    """The matrices from pixels to (frequency, tile), and from those to output pixels. Padding is left out of them."""
    to_tiles, _, to_pixels = _transforms(tile)
    side, source_rows = tile + 2, rows + row_above + row_below
    pixel = torch.arange(count * source_rows * width, dtype=torch.int32).view(count, source_rows, width)
    pixel = F.pad(pixel, (1, 1 + -width % tile, 1 - row_above, 1 - row_below + -rows % tile), value=-1)
    windows = pixel.unfold(1, side, tile).unfold(2, side, tile)
    gather = _sparse(windows.reshape(1, -1, side * side), to_tiles[:, None])

    tile_ids = torch.arange(windows.shape[:3].numel(), dtype=torch.int32).view(windows.shape[:3])
    y, x = torch.arange(rows)[:, None], torch.arange(width)
    frequency_starts = torch.arange(side * side, dtype=torch.int32) * tile_ids.numel()
    return gather, _sparse(
        tile_ids[:, y // tile, x // tile, None] + frequency_starts, to_pixels[y % tile * tile + x % tile]
    )


def _sparse(columns: torch.Tensor, values: torch.Tensor) -> _Sparse:
    """The last axis holds one row's entries. Zeros, and columns below 0, are dropped."""
    columns, values = torch.broadcast_tensors(columns, values)
    kept = (columns >= 0) & (values.abs() > 1e-9)
    lengths = kept.sum(-1).flatten()
    return _Sparse(columns[kept], (lengths.cumsum(0) - lengths).int(), values[kept])
