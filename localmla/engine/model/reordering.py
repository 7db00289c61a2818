"""Undoes GPTQ's reordering of a matrix's columns, by reordering the rows that make its input."""

from torch import Tensor

from localmla.errors import ModelError
from localmla.formats.matrix import Matrix


def sort_rows(matrix: Matrix, first: int, order: Tensor) -> None:
    """Puts the rows from `first` on into `order`, in place."""
    if matrix.format.band > 1:
        raise ModelError(
            "This model mixes block fp8 with reordered columns. Quantize it again with "
            "`localmla quantize --scheme int4`."
        )
    rows = matrix[first : first + len(order)]
    rows.copy_(rows[order.to(matrix.codes.device)])
