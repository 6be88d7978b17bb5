"""The order in which the programs of a large matrix product take their tiles."""

import triton
import triton.language as tl

_BAND = tl.constexpr(8)


@triton.jit
def tile_of_program(num_rows, num_columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's rows and columns. Its neighbours take the same band of rows, which stays in the cache."""
    band_size = _BAND * tl.cdiv(num_columns, COLUMNS)
    band = tl.program_id(0) // band_size
    band_height = tl.minimum(tl.cdiv(num_rows, ROWS) - band * _BAND, _BAND)
    place = tl.program_id(0) % band_size
    row = (band * _BAND + place % band_height) * ROWS + tl.arange(0, ROWS)
    return row, place // band_height * COLUMNS + tl.arange(0, COLUMNS)
