"""Every kernel that the backend can launch, and the sizes that launch code and source share."""

from coltile.kernels.cuda.panels import panel_pitch, panel_rows
from coltile.kernels.cuda.runtime import Kernel

RUN_ROWS = 8
"""The consecutive rows that a thread takes at once when it bins, gathers or counts."""
BIN_CHUNK_ROWS = 2**14
GATHER_COLUMNS = 32
"""The columns that share one read of the row numbers."""
HISTOGRAM_CHUNK_ROWS = 2**15
PIECE_STEPS = 8
"""The values of a window that are reduced to one for the next level."""

# How a matrix is addressed.
POINTERS, COLUMNS, ROWS, TILES = range(4)

_ITEMS = {1: "u8", 2: "u16", 4: "u32", 8: "u64"}
_REDUCTIONS = ("sum", "min", "max")


def _kernel(file: str, name: str, **macros: int | str) -> Kernel:
    return Kernel(file, name, tuple(macros.items()))


BIN = {
    (kind, size): _kernel(
        "bin.cu",
        "bin_columns",
        BITS=_ITEMS[size],
        KEY=_ITEMS[max(size, 4)],
        KIND=f"'{kind}'",
        RUN_ROWS=RUN_ROWS,
        CHUNK_ROWS=BIN_CHUNK_ROWS,
    )
    for kind, sizes in {"u": (1, 2, 4, 8), "i": (1, 2, 4, 8), "f": (4, 8)}.items()
    for size in sizes
}
GATHER = _kernel("gather.cu", "gather_rows", RUN_ROWS=RUN_ROWS, GATHER_COLUMNS=GATHER_COLUMNS)
LAYOUT = {
    size: _kernel(
        "layout.cu",
        "lay_out",
        ITEM=item,
        PANEL_ROWS=panel_rows(size),
        PITCH=panel_pitch(size),
        POINTERS=POINTERS,
        COLUMNS=COLUMNS,
        ROWS=ROWS,
        TILES=TILES,
    )
    for size, item in _ITEMS.items()
}
HISTOGRAM = _kernel("histogram.cu", "add_rows", RUN_ROWS=RUN_ROWS, CHUNK_ROWS=HISTOGRAM_CHUNK_ROWS)
PIECES = {
    name: _kernel("rolling.cu", "reduce_pieces", COMBINE=f"{name}_of", PIECE_STEPS=PIECE_STEPS)
    for name in _REDUCTIONS
}
WINDOWS = {
    name: _kernel("rolling.cu", "reduce_windows", COMBINE=f"{name}_of", PIECE_STEPS=PIECE_STEPS)
    for name in _REDUCTIONS
}
FOREST = {size: _kernel("forest.cu", "add_leaves", VALUE=name) for size, name in {4: "float", 8: "double"}.items()}

KERNELS = (
    *BIN.values(),
    GATHER,
    *LAYOUT.values(),
    HISTOGRAM,
    *PIECES.values(),
    *WINDOWS.values(),
    *FOREST.values(),
)
