// Hash the keys by which rows are drawn, and copy chosen rows of all columns.

KERNEL mix_keys(const u64* keys, i64 rows, i64 salt, u64* hashes) {
    for (i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x; row < rows; row += i64(gridDim.x) * blockDim.x) {
        hashes[row] = mix(keys[row], u64(salt));
    }
}

struct Column {
    const void* source;
    void* out;
    i64 item_bytes;
};

template <typename T>
DEVICE void gather_run(const Column& column, const Run<u64, RUN_ROWS>& rows, i64 start, i64 available) {
    const T* source = static_cast<const T*>(column.source);
    Run<T, RUN_ROWS> run = {};
    // Past the end the row numbers are zero, and row 0 exists, so the reads need no test.
#pragma unroll
    for (int i = 0; i < RUN_ROWS; ++i) run.put(i, source[rows.get(i)]);
    store_run(static_cast<T*>(column.out) + start, available, run);
}

// A thread keeps a run of row numbers in registers for many columns.
KERNEL gather_rows(const Column* columns, i64 num_columns, const u64* rows, i64 num_rows) {
    const i64 chunks = ceil_div(num_rows, blockDim.x * RUN_ROWS);
    const i64 groups = ceil_div(num_columns, GATHER_COLUMNS);
    // Neighbouring blocks take the same columns, which keeps unsorted reads within the least memory.
    for (i64 work = blockIdx.x; work < groups * chunks; work += gridDim.x) {
        const i64 start = (work % chunks * blockDim.x + threadIdx.x) * RUN_ROWS;
        const i64 available = num_rows - start;
        if (available <= 0) continue;
        const auto chosen = load_run<RUN_ROWS>(rows + start, available);

        const i64 first = work / chunks * GATHER_COLUMNS;
        const i64 last = least<i64>(first + GATHER_COLUMNS, num_columns);
        for (i64 c = first; c < last; ++c) {
            const Column column = columns[c];
            if (column.item_bytes == 1) {
                gather_run<u8>(column, chosen, start, available);
            } else if (column.item_bytes == 2) {
                gather_run<u16>(column, chosen, start, available);
            } else if (column.item_bytes == 4) {
                gather_run<u32>(column, chosen, start, available);
            } else {
                gather_run<u64>(column, chosen, start, available);
            }
        }
    }
}
