// Move a matrix of ITEMs from any order to any other, one tile column of 32 columns at a time.
//
// A block reads a tile column into shared memory in the source's sequence and writes it in the target's, so both
// sides are coalesced. The unit is the quad, four neighbours in a row, which every tiled order keeps whole.

using Quad = Run<ITEM, 4>;

constexpr int ROW_QUADS = 8;
constexpr int BAND_ROWS = 32;
constexpr int BAND_QUADS = BAND_ROWS * ROW_QUADS;
constexpr int QUADS = HEIGHT * ROW_QUADS;
// A thread moves 16 bytes at once: a strip of a column, or a piece of a tile.
constexpr int STRIP_ROWS = 16 / sizeof(ITEM);
constexpr int COLUMN_STRIPS = HEIGHT / STRIP_ROWS;
constexpr int PIECE_QUADS = sizeof(Quad) < 16 ? 16 / sizeof(Quad) : 1;
// A tile column is this many tasks. Each starts all its reads before it uses any, to keep the memory busy.
constexpr int TASKS = ROW_QUADS * COLUMN_STRIPS;

using Strip = Run<ITEM, STRIP_ROWS>;
using Piece = Run<ITEM, 4 * PIECE_QUADS>;

struct Matrix {
    void* data;  // the items, or with POINTERS the address of each column
    i64 kind;
    i64 ld;
    const u8* band;  // with TILES, 8 * row + quad for each quad of a band
};

struct TileColumn {
    i64 first_row;
    i64 first_column;
    int rows;  // inside the matrix; shared memory holds zeros beyond these
    int columns;
};

struct Place {
    int row;
    int quad;
};

// The gap after each strip makes the stride between lanes odd, and so free of bank conflicts.
DEVICE Quad& shared_quad(u32 row, u32 quad) {
    return reinterpret_cast<Quad*>(shared_memory)[quad * PITCH + row + row / STRIP_ROWS];
}

DEVICE ITEM shared_item(u32 row, u32 column) {
    return reinterpret_cast<const ITEM*>(&shared_quad(row, column / 4))[column % 4];
}

DEVICE ITEM* column_start(const Matrix& matrix, const TileColumn& tile_column, int column) {
    const i64 c = tile_column.first_column + column;
    if (matrix.kind == POINTERS) return static_cast<ITEM**>(matrix.data)[c] + tile_column.first_row;
    return static_cast<ITEM*>(matrix.data) + c * matrix.ld + tile_column.first_row;
}

DEVICE ITEM* row_start(const Matrix& matrix, const TileColumn& tile_column, int row) {
    return static_cast<ITEM*>(matrix.data) + (tile_column.first_row + row) * matrix.ld + tile_column.first_column;
}

DEVICE ITEM* tiles_start(const Matrix& matrix, const TileColumn& tile_column) {
    return static_cast<ITEM*>(matrix.data) + tile_column.first_column / 32 * matrix.ld + 32 * tile_column.first_row;
}

// From `tiles_start` to the end of the group, padding included.
DEVICE i64 tiles_left(const Matrix& matrix, const TileColumn& tile_column) {
    return matrix.ld - 32 * tile_column.first_row;
}

DEVICE Place place_in_tiles(const Matrix& matrix, u32 position) {
    const u32 entry = matrix.band[position % BAND_QUADS];
    return {int(position / BAND_QUADS * BAND_ROWS + entry / ROW_QUADS), int(entry % ROW_QUADS)};
}

DEVICE void read_columns(const Matrix& source, const TileColumn& tile_column, int task) {
    const int quad = task / COLUMN_STRIPS;
    const int row = task % COLUMN_STRIPS * STRIP_ROWS;
    Strip strips[4] = {};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
        if (4 * quad + k < tile_column.columns && row < tile_column.rows) {
            const ITEM* column = column_start(source, tile_column, 4 * quad + k);
            strips[k] = load_run<STRIP_ROWS>(column + row, tile_column.rows - row);
        }
    }
#pragma unroll
    for (int r = 0; r < STRIP_ROWS; ++r) {
        Quad across = {};
#pragma unroll
        for (int k = 0; k < 4; ++k) across.put(k, strips[k].get(r));
        shared_quad(row + r, quad) = across;
    }
}

DEVICE void write_columns(const Matrix& target, const TileColumn& tile_column, int task) {
    const int quad = task / COLUMN_STRIPS;
    const int row = task % COLUMN_STRIPS * STRIP_ROWS;
    if (row >= tile_column.rows) return;
    Strip strips[4] = {};
#pragma unroll
    for (int r = 0; r < STRIP_ROWS; ++r) {
        const Quad across = shared_quad(row + r, quad);
#pragma unroll
        for (int k = 0; k < 4; ++k) strips[k].put(r, across.get(k));
    }
#pragma unroll
    for (int k = 0; k < 4; ++k) {
        if (4 * quad + k < tile_column.columns) {
            store_run(column_start(target, tile_column, 4 * quad + k) + row, tile_column.rows - row, strips[k]);
        }
    }
}

DEVICE void read_rows(const Matrix& source, const TileColumn& tile_column, int task) {
    const int quad = task % ROW_QUADS;
    Quad quads[QUADS / TASKS] = {};
#pragma unroll
    for (int i = 0; i < QUADS / TASKS; ++i) {
        const int row = (i * TASKS + task) / ROW_QUADS;
        if (row < tile_column.rows && 4 * quad < tile_column.columns) {
            quads[i] = load_run<4>(row_start(source, tile_column, row) + 4 * quad, tile_column.columns - 4 * quad);
        }
    }
#pragma unroll
    for (int i = 0; i < QUADS / TASKS; ++i) {
        shared_quad((i * TASKS + task) / ROW_QUADS, quad) = quads[i];
    }
}

DEVICE void write_rows(const Matrix& target, const TileColumn& tile_column, int task) {
    const int quad = task % ROW_QUADS;
    if (4 * quad >= tile_column.columns) return;
    for (int row = task / ROW_QUADS; row < tile_column.rows; row += TASKS / ROW_QUADS) {
        const Quad across = shared_quad(row, quad);
        store_run(row_start(target, tile_column, row) + 4 * quad, tile_column.columns - 4 * quad, across);
    }
}

// The source's padding is not trusted to be zero.
DEVICE Quad without_padding(const Quad& across, const TileColumn& tile_column, Place place) {
    const int inside = place.row < tile_column.rows ? tile_column.columns - 4 * place.quad : 0;
    if (inside >= 4) return across;
    Quad kept = {};
#pragma unroll
    for (int k = 0; k < 3; ++k) kept.put(k, k < inside ? across.get(k) : ITEM(0));
    return kept;
}

DEVICE void read_tiles(const Matrix& source, const TileColumn& tile_column, int task) {
    constexpr int PIECES = QUADS / PIECE_QUADS / TASKS;
    Piece pieces[PIECES] = {};
#pragma unroll
    for (int i = 0; i < PIECES; ++i) {
        const int position = (i * TASKS + task) * PIECE_QUADS;
        if (4 * position < tiles_left(source, tile_column)) {
            pieces[i] = load_run<4 * PIECE_QUADS>(tiles_start(source, tile_column) + 4 * position, 4 * PIECE_QUADS);
        }
    }
#pragma unroll
    for (int i = 0; i < PIECES; ++i) {
#pragma unroll
        for (int q = 0; q < PIECE_QUADS; ++q) {
            Quad across;
#pragma unroll
            for (int w = 0; w < Quad::WORDS; ++w) across.word[w] = pieces[i].word[q * Quad::WORDS + w];
            const Place place = place_in_tiles(source, (i * TASKS + task) * PIECE_QUADS + q);
            shared_quad(place.row, place.quad) = without_padding(across, tile_column, place);
        }
    }
}

DEVICE void write_tiles(const Matrix& target, const TileColumn& tile_column, int task) {
    const int quads = int(least<i64>(QUADS, tiles_left(target, tile_column) / 4));
    for (int position = task * PIECE_QUADS; position < quads; position += TASKS * PIECE_QUADS) {
        Piece piece;
#pragma unroll
        for (int q = 0; q < PIECE_QUADS; ++q) {
            const Place place = place_in_tiles(target, position + q);
            const Quad across = shared_quad(place.row, place.quad);
#pragma unroll
            for (int w = 0; w < Quad::WORDS; ++w) piece.word[q * Quad::WORDS + w] = across.word[w];
        }
        store_run(tiles_start(target, tile_column) + 4 * position, 4 * PIECE_QUADS, piece);
    }
}

// Where lines start off the alignment of a wide store, neighbouring lanes write neighbouring items instead.
// Reads need no such path: the cache joins their pieces.
DEVICE void write_column_items(const Matrix& target, const TileColumn& tile_column, int task) {
    for (int column = task / 32; column < tile_column.columns; column += TASKS / 32) {
        ITEM* to = column_start(target, tile_column, column);
        for (int row = task % 32; row < tile_column.rows; row += 32) to[row] = shared_item(row, column);
    }
}

DEVICE void write_row_items(const Matrix& target, const TileColumn& tile_column, int task) {
    const int column = task % 32;
    if (column >= tile_column.columns) return;
    for (int row = task / 32; row < tile_column.rows; row += TASKS / 32) {
        row_start(target, tile_column, row)[column] = shared_item(row, column);
    }
}

DEVICE bool lines_are_aligned(const Matrix& matrix, u64 bytes) {
    return is_aligned(matrix.data, bytes) && matrix.ld * sizeof(ITEM) % bytes == 0;
}

DEVICE void read_part(const Matrix& source, const TileColumn& tile_column, int task) {
    if (source.kind == TILES) return read_tiles(source, tile_column, task);
    if (source.kind == ROWS) return read_rows(source, tile_column, task);
    read_columns(source, tile_column, task);
}

DEVICE void write_part(const Matrix& target, const TileColumn& tile_column, int task) {
    if (target.kind == TILES) return write_tiles(target, tile_column, task);
    if (target.kind == COLUMNS) {
        if (lines_are_aligned(target, alignof(Strip))) return write_columns(target, tile_column, task);
        return write_column_items(target, tile_column, task);
    }
    if (lines_are_aligned(target, alignof(Quad))) return write_rows(target, tile_column, task);
    write_row_items(target, tile_column, task);
}

KERNEL lay_out(void* source_data, i64 source_kind, i64 source_ld, const u8* source_band, void* target_data,
               i64 target_kind, i64 target_ld, const u8* target_band, i64 rows, i64 columns) {
    const Matrix source = {source_data, source_kind, source_ld, source_band};
    const Matrix target = {target_data, target_kind, target_ld, target_band};
    // Neighbouring blocks take the same rows, whose pieces share cache lines in row order.
    const i64 groups = ceil_div(columns, 32);
    for (i64 work = blockIdx.x; work < groups * ceil_div(rows, HEIGHT); work += gridDim.x) {
        const i64 row = work / groups * HEIGHT;
        const i64 column = work % groups * 32;
        const TileColumn tile_column = {
            row, column, int(least<i64>(HEIGHT, rows - row)), int(least<i64>(32, columns - column))};
        for (u32 task = threadIdx.x; task < TASKS; task += blockDim.x) read_part(source, tile_column, task);
        __syncthreads();
        for (u32 task = threadIdx.x; task < TASKS; task += blockDim.x) write_part(target, tile_column, task);
        __syncthreads();
    }
}
