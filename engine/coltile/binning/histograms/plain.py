"""Count codes and sum their weights."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from coltile.devices import jit
from coltile.devices.jit import Input, Output


def histogram(
    columns: Sequence[NDArray[Any]], spans: Sequence[range], weights: Sequence[NDArray[Any]], cells: NDArray[Any]
) -> None:
    for codes, span in zip(columns, spans, strict=True):
        own_cells = cells[span.start : span.stop]
        _count(codes, own_cells)
        for slot, weight in enumerate(weights, 1):
            _sum(codes, weight, slot, own_cells)


@jit.loop
def _count(codes: Input, cells: Output) -> None:
    for row in range(len(codes)):
        if codes[row] < len(cells):
            cells[codes[row], 0] += 1


@jit.loop
def _sum(codes: Input, weight: Input, slot: int, cells: Output) -> None:
    for row in range(len(codes)):
        if codes[row] < len(cells):
            cells[codes[row], slot] += weight[row]
