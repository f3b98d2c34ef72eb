// Add rows to the cells of all columns. A block takes one plane of a chunk of one column at a time.
//
// A plane is the count or one weight's sum. Taking them apart rereads the codes, which are small and
// cached, and in return the number of weights has no bearing on shared memory.

struct Column {
    const void* codes;
    i64 code_bytes;
    i64 first_cell;
    i64 num_cells;
};

struct Chunk {
    Column column;
    const u64* weights;  // the bits of doubles, or null for the count
    i64 start;
    i64 stop;
};

template <typename Code, typename Total>
DEVICE void add_codes(const Chunk& chunk, Total* totals, i64 stride) {
    const Code* column = static_cast<const Code*>(chunk.column.codes);
    for (i64 row = chunk.start + threadIdx.x * RUN_ROWS; row < chunk.stop; row += blockDim.x * RUN_ROWS) {
        const i64 available = chunk.stop - row;
        const auto codes = load_run<RUN_ROWS>(column + row, available);
        Run<u64, RUN_ROWS> weights = {};
        const bool weighted = sizeof(Total) == 8 && chunk.weights;
        if (weighted) weights = load_run<RUN_ROWS>(chunk.weights + row, available);
#pragma unroll
        for (int i = 0; i < RUN_ROWS; ++i) {
            const i64 code = codes.get(i);
            if (i < available && code < chunk.column.num_cells) {
                const Total amount = weighted ? Total(__longlong_as_double(weights.get(i))) : Total(1);
                atomicAdd(totals + code * stride, amount);
            }
        }
    }
}

// Adds to totals[code * stride].
template <typename Total>
DEVICE void add_chunk(const Chunk& chunk, Total* totals, i64 stride) {
    if (chunk.column.code_bytes == 1) {
        add_codes<u8>(chunk, totals, stride);
    } else if (chunk.column.code_bytes == 2) {
        add_codes<u16>(chunk, totals, stride);
    } else {
        add_codes<u32>(chunk, totals, stride);
    }
}

template <typename Total>
DEVICE void add_through_shared(const Chunk& chunk, double* cells, i64 stride, i64 shared_bytes) {
    Total* totals = reinterpret_cast<Total*>(shared_memory);
    const u32 num_cells = u32(chunk.column.num_cells);
    // Up to one copy for each lane, or a warp would queue at the cell of a common code.
    u32 copies = 32;
    while (i64(copies * num_cells * sizeof(Total)) > shared_bytes) copies /= 2;

    for (u32 i = threadIdx.x; i < copies * num_cells; i += blockDim.x) totals[i] = 0;
    __syncthreads();
    add_chunk(chunk, totals + threadIdx.x % copies, copies);
    __syncthreads();
    for (u32 code = threadIdx.x; code < num_cells; code += blockDim.x) {
        Total total = 0;
        // Each lane starts at another copy, and so at another bank.
        for (u32 i = 0; i < copies; ++i) total += totals[code * copies + ((code + i) & (copies - 1))];
        if (total != 0) atomicAdd(cells + code * stride, double(total));
    }
    __syncthreads();
}

KERNEL add_rows(const Column* columns, i64 num_columns, const u64* const* planes, i64 num_planes, i64 rows,
                double* cells, i64 shared_bytes) {
    // Neighbouring blocks take the same rows, so that the weights come from the cache for all but one.
    const i64 per_chunk = num_columns * num_planes;
    for (i64 work = blockIdx.x; work < per_chunk * ceil_div(rows, CHUNK_ROWS); work += gridDim.x) {
        const i64 plane = work % per_chunk / num_columns;
        const i64 start = work / per_chunk * CHUNK_ROWS;
        const i64 stop = least<i64>(start + CHUNK_ROWS, rows);
        const Chunk chunk = {columns[work % num_columns], planes[plane], start, stop};
        double* first = cells + chunk.column.first_cell * num_planes + plane;
        if (chunk.column.num_cells * (chunk.weights ? 8 : 4) > shared_bytes) {
            add_chunk(chunk, first, num_planes);
        } else if (chunk.weights) {
            add_through_shared<double>(chunk, first, num_planes, shared_bytes);
        } else {
            add_through_shared<u32>(chunk, first, num_planes, shared_bytes);
        }
    }
}
