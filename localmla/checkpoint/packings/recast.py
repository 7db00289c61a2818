"""The same weights in another format."""

import torch
from torch import Tensor

from localmla.checkpoint.packings import bits
from localmla.formats.format import Float, Format
from localmla.formats.matrix import Matrix

_WEIGHTS_AT_A_TIME = 2**22


def recast(matrix: Matrix, format: Format) -> Matrix:
    """Keeps every level. The format may have more bits, or finer groups and bands."""
    if matrix.format == format:
        return matrix
    _, columns, old = matrix.layout
    assert matrix.scales is not None
    codes = bits.repacked(matrix.codes, old.bits, columns, format)
    scales = _regridded(matrix.scales, matrix, format).to(getattr(torch, format.scale))
    zeros = None
    if matrix.zeros is not None:
        zeros = bits.recentred(_regridded(matrix.zeros, matrix, format), old.bits, format)
    return Matrix(codes, scales, format, zeros, matrix.order)


def expanded(matrix: Matrix, columns: int, dtype: Float) -> Matrix:
    """As floats, without the columns that only fill up a row's last word."""
    if matrix.scales is None:
        return Matrix.plain(matrix.codes.to(getattr(torch, dtype)))
    by_row = matrix if matrix.format.block or matrix.format.has_trellis else _by_row(matrix)
    inputs = slice(columns) if matrix.order is None else matrix.order.argsort()
    weights = torch.empty(len(matrix.codes), columns, dtype=getattr(torch, dtype))
    for rows in row_runs(*weights.shape):
        weights[rows] = by_row[rows].expand()[:, inputs]
    return Matrix.plain(weights)


def row_runs(rows: int, columns: int) -> list[slice]:
    """Pieces of a matrix that take little memory in float32."""
    step = max(1, _WEIGHTS_AT_A_TIME // columns)
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def _by_row(matrix: Matrix) -> Matrix:
    """With scales for each row, and its columns as they are stored."""
    assert matrix.scales is not None
    format = matrix.format._replace(band=1, ordered=False)
    zeros = None if matrix.zeros is None else _regridded(matrix.zeros, matrix, format)
    return Matrix(matrix.codes, _regridded(matrix.scales, matrix, format), format, zeros)


def _regridded(grid: Tensor, matrix: Matrix, format: Format) -> Tensor:
    rows, columns, old = matrix.layout
    bands = torch.arange(0, rows, format.band) // old.band
    groups = torch.arange(0, columns, format.group) // old.group
    return grid[bands][:, groups.clamp_(max=grid.shape[1] - 1)]
