"""Every kernel that the backend can launch, and the sizes that launch code and source share."""

from coltile.columns.layout.panels import panel_pitch, panel_rows
from coltile.devices.cuda.runtime import BLOCK_THREADS, Kernel

RUN_ROWS = 8
"""The consecutive rows that a thread takes at once when it bins, gathers or counts."""
BIN_CHUNK_ROWS = 2**14
GATHER_COLUMNS = 32
"""The columns that share one read of the row numbers."""
HISTOGRAM_CHUNK_ROWS = 2**15
PIECE_STEPS = 8
"""The values of a window that are reduced to one for the next level."""
COPY_CHUNK_BYTES = 2**16
SELECT_CHUNK_ROWS = 2**13
ENCODE_CHUNK_ROWS = 2**14
SKETCH_CHUNK_ROWS = 2**14
PIECE_ROWS = 2**12
"""The rows of a Parquet page that one block expands."""

# The shared memory of `sum_over_block` in common.cu, and of `joined` in encode.cu.
SUMS_BYTES = 8 * BLOCK_THREADS
OTHERS_BYTES = 32 * BLOCK_THREADS
EXPAND_BYTES = SUMS_BYTES + (4 + 2) * PIECE_ROWS
"""With an index and a place for each row."""

ENCODINGS = {"plain": 0, "nibbles": 1, "sparse": 2}

# How a matrix is addressed.
POINTERS, COLUMNS, ROWS, TILES = range(4)

_ITEMS = {1: "u8", 2: "u16", 4: "u32", 8: "u64"}
_REDUCTIONS = ("sum", "min", "max")


def _kernel(file: str, name: str, **macros: int | str) -> Kernel:
    return Kernel(file, name, tuple(macros.items()))


BIN = {
    (kind, size): _kernel(
        "binning/search/bin.cu",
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
GATHER = _kernel("columns/subrow/gather.cu", "gather_rows", RUN_ROWS=RUN_ROWS, GATHER_COLUMNS=GATHER_COLUMNS)
LAYOUT = {
    size: _kernel(
        "columns/layout/layout.cu",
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
HISTOGRAM = _kernel(
    "binning/histograms/histogram.cu", "add_rows", RUN_ROWS=RUN_ROWS, CHUNK_ROWS=HISTOGRAM_CHUNK_ROWS
)
PIECES = {
    name: _kernel("expr/rolling.cu", "reduce_pieces", COMBINE=f"{name}_of", PIECE_STEPS=PIECE_STEPS)
    for name in _REDUCTIONS
}
WINDOWS = {
    name: _kernel("expr/rolling.cu", "reduce_windows", COMBINE=f"{name}_of", PIECE_STEPS=PIECE_STEPS)
    for name in _REDUCTIONS
}
FOREST = {
    size: _kernel("models/forest/forest.cu", "add_leaves", VALUE=name)
    for size, name in {4: "float", 8: "double"}.items()
}
COPY = _kernel("devices/cuda/copy.cu", "copy_arrays", CHUNK_BYTES=COPY_CHUNK_BYTES)
MIX, COUNT_ROWS, LIST_ROWS = (
    _kernel("columns/subrow/select.cu", name, CHUNK_ROWS=SELECT_CHUNK_ROWS)
    for name in ("mix_keys", "count_rows", "list_rows")
)
SURVEY, ENCODE, WIDEN = (
    _kernel(
        "columns/encoding/encode.cu",
        name,
        CHUNK_ROWS=ENCODE_CHUNK_ROWS,
        **{key.upper(): n for key, n in ENCODINGS.items()},
    )
    for name in ("survey_codes", "encode_columns", "widen_columns")
)
TALLY, PICK = (
    _kernel("binning/fitting/sketch.cu", name, CHUNK_ROWS=SKETCH_CHUNK_ROWS)
    for name in ("tally_columns", "pick_rows")
)
EXPAND = _kernel("io/parquet/pages/pages.cu", "expand_pieces", PIECE_ROWS=PIECE_ROWS, SUMS_BYTES=SUMS_BYTES)

KERNELS = (
    *BIN.values(),
    GATHER,
    *LAYOUT.values(),
    HISTOGRAM,
    *PIECES.values(),
    *WINDOWS.values(),
    *FOREST.values(),
    COPY,
    MIX,
    COUNT_ROWS,
    LIST_ROWS,
    SURVEY,
    ENCODE,
    WIDEN,
    TALLY,
    PICK,
    EXPAND,
)
