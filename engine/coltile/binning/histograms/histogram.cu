// Add rows to the cells of all columns. A block takes one plane of a chunk of one column at a time.
//
// A plane is the count or one weight's sum. Taking them apart rereads the codes, which are small and
// cached, and in return the number of weights has no bearing on shared memory.
//
// Shared memory adds doubles only in a loop of compare and swap, and their sum depends on the order of the threads.
// So a weight is cut into two integer digits, below the greatest weight of its plane. One digit would lose the
// small weights. What even two cannot hold, which is rarely anything, is added to its cell as a double.

struct Column {
    const void* codes;
    i64 code_bytes;
    i64 first_cell;
    i64 num_cells;
};

DEVICE double power_of_two(i64 exponent) { return __longlong_as_double(exponent << 52); }

// The digits of a plane. Exponents are biased, as in a double.
struct Scale {
    i64 top;  // its power of two is above every weight that has digits
    i64 digit_bits;

    DEVICE Scale(u32 greatest, i64 bits) : top(least<i64>(greatest < 200 ? 200 : greatest + 1, 1980)), digit_bits(bits) {}

    DEVICE double unit(int digit) const { return power_of_two(top - (digit + 1) * digit_bits); }

    // Take a digit off a weight. A sum with 1.5 * 2**52 units rounds it to whole units, and has them in its low bits.
    DEVICE u64 take(int digit, double& weight) const {
        const double shift = 1.5 * power_of_two(top - (digit + 1) * digit_bits + 52);
        const double shifted = __dadd_rn(weight, shift);
        weight = __dadd_rn(weight, -__dadd_rn(shifted, -shift));
        return u64(__double_as_longlong(shifted)) - u64(__double_as_longlong(shift));
    }
};

// For each weight, the greatest exponent of its finite values.
KERNEL scale_weights(const u64* const* weights, i64 num_weights, i64 rows, u32* exponents) {
    const i64 chunks = ceil_div(rows, CHUNK_ROWS);
    for (i64 work = blockIdx.x; work < num_weights * chunks; work += gridDim.x) {
        const u64* values = weights[work / chunks];
        const i64 start = work % chunks * CHUNK_ROWS, stop = least<i64>(start + CHUNK_ROWS, rows);
        u32 greatest = 0;
        for (i64 row = start + threadIdx.x; row < stop; row += blockDim.x) {
            const u32 exponent = values[row] >> 52 & 2047;
            if (exponent > greatest && exponent < 2047) greatest = exponent;
        }
        atomicMax(exponents + work / chunks, greatest);
    }
}

// Visit this thread's rows of a chunk, with each one's code and weight. `weights` has the bits of doubles, or is null.
template <typename Code, typename Visit>
DEVICE void for_codes(const Column& column, const u64* weights, Span chunk, Visit visit) {
    for (i64 row = chunk.start + threadIdx.x * RUN_ROWS; row < chunk.stop; row += blockDim.x * RUN_ROWS) {
        const i64 available = chunk.stop - row;
        const auto codes = load_run<RUN_ROWS>(static_cast<const Code*>(column.codes) + row, available);
        Run<u64, RUN_ROWS> bits = {};
        if (weights) bits = load_run<RUN_ROWS>(weights + row, available);
#pragma unroll
        for (int i = 0; i < RUN_ROWS; ++i) {
            const u32 code = codes.get(i);
            if (i < available && code < column.num_cells) visit(code, __longlong_as_double(bits.get(i)));
        }
    }
}

template <typename Visit>
DEVICE void for_rows(const Column& column, const u64* weights, Span chunk, Visit visit) {
    if (column.code_bytes == 1) {
        for_codes<u8>(column, weights, chunk, visit);
    } else if (column.code_bytes == 2) {
        for_codes<u16>(column, weights, chunk, visit);
    } else {
        for_codes<u32>(column, weights, chunk, visit);
    }
}

// Empty words in shared memory: up to one copy for each lane, or a warp would queue at the cell of a common code.
// Returns how many copies, which is 0 if not even one fits.
DEVICE u32 clear_copies(i64 words, i64 shared_bytes) {
    u32 copies = 32;
    while (copies * words * 4 > shared_bytes) copies /= 2;
    for (u32 i = threadIdx.x; i < copies * words; i += blockDim.x) reinterpret_cast<u32*>(shared_memory)[i] = 0;
    __syncthreads();
    return copies;
}

// Each lane starts at another copy, and so at another bank.
DEVICE u64 sum_of_copies(const u32* first, u32 copies) {
    u64 total = 0;
    for (u32 i = 0; i < copies; ++i) total += first[(threadIdx.x + i) & (copies - 1)];
    return total;
}

// A code's count is cells[code * stride].
DEVICE void count_chunk(const Column& column, Span chunk, double* cells, i64 stride, i64 shared_bytes) {
    u32* counts = reinterpret_cast<u32*>(shared_memory);
    const u32 copies = clear_copies(column.num_cells, shared_bytes);
    if (!copies) return for_rows(column, nullptr, chunk, [&](u32 code, double) { atomicAdd(cells + code * stride, 1.0); });
    u32* own = counts + threadIdx.x % copies;
    for_rows(column, nullptr, chunk, [&](u32 code, double) { atomicAdd(own + code * copies, 1u); });
    __syncthreads();
    for (u32 code = threadIdx.x; code < column.num_cells; code += blockDim.x) {
        if (const u64 count = sum_of_copies(counts + code * copies, copies)) atomicAdd(cells + code * stride, double(count));
    }
    __syncthreads();
}

// Shared memory adds 32 bits in one step. A label has only one half of one digit that is not zero.
DEVICE void add_halves(u32* lows, u32* highs, u64 amount) {
    const u32 low = u32(amount);
    const u32 high = u32(amount >> 32) + (low && atomicAdd(lows, low) > ~low);
    if (high) atomicAdd(highs, high);
}

// The sums of a code's digits are sums[2 * code] and the next.
DEVICE void sum_chunk(const Column& column, const u64* weights, Scale scale, Span chunk, u64* sums, double* cells,
                      i64 stride, i64 shared_bytes) {
    // The low halves of both digits of all codes come first, and then the high halves.
    const u32 copies = clear_copies(4 * column.num_cells, shared_bytes);
    u32* lows = reinterpret_cast<u32*>(shared_memory);
    u32* highs = lows + 2 * column.num_cells * copies;
    const u32 own = threadIdx.x & (copies - 1), num_cells = u32(column.num_cells);
    const double limit = power_of_two(scale.top);
    for_rows(column, weights, chunk, [&](u32 code, double weight) {
        const bool has_digits = -limit < weight && weight < limit;
#pragma unroll
        for (int digit = 0; digit < 2; ++digit) {
            const u64 amount = has_digits ? scale.take(digit, weight) : 0;
            const u32 place = (digit * num_cells + code) * copies + own;
            if (copies) {
                add_halves(lows + place, highs + place, amount);
            } else if (amount) {
                atomicAdd(sums + 2 * i64(code) + digit, amount);
            }
        }
        if (weight != 0) atomicAdd(cells + code * stride, weight);
    });
    __syncthreads();
    for (u32 i = threadIdx.x; copies && i < 2 * num_cells; i += blockDim.x) {
        const u64 total = sum_of_copies(lows + i * copies, copies) + (sum_of_copies(highs + i * copies, copies) << 32);
        if (total) atomicAdd(sums + 2 * (i % num_cells) + i / num_cells, total);
    }
    __syncthreads();
}

// `sums` has two digits for each of the `num_cells` of each weight.
KERNEL add_rows(const Column* columns, i64 num_columns, const u64* const* weights, i64 num_weights, i64 rows,
                const u32* exponents, i64 digit_bits, u64* sums, double* cells, i64 num_cells, i64 shared_bytes) {
    // Neighbouring blocks take the same rows, so that the weights come from the cache for all but one.
    const i64 planes = 1 + num_weights, per_chunk = num_columns * planes;
    for (i64 work = blockIdx.x; work < per_chunk * ceil_div(rows, CHUNK_ROWS); work += gridDim.x) {
        const i64 plane = work % per_chunk / num_columns, start = work / per_chunk * CHUNK_ROWS;
        const Span chunk = {start, least<i64>(start + CHUNK_ROWS, rows)};
        const Column column = columns[work % num_columns];
        double* first = cells + column.first_cell * planes + plane;
        if (plane == 0) {
            count_chunk(column, chunk, first, planes, shared_bytes);
        } else {
            const i64 weight = plane - 1;
            u64* own_sums = sums + 2 * (weight * num_cells + column.first_cell);
            sum_chunk(column, weights[weight], {exponents[weight], digit_bits}, chunk, own_sums, first, planes, shared_bytes);
        }
    }
}

KERNEL settle_sums(i64 num_weights, const u32* exponents, i64 digit_bits, const i64* sums, double* cells, i64 num_cells) {
    for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < num_weights * num_cells; i += i64(gridDim.x) * blockDim.x) {
        const i64 weight = i / num_cells;
        const Scale scale = {exponents[weight], digit_bits};
        cells[i % num_cells * (1 + num_weights) + 1 + weight] += sums[2 * i] * scale.unit(0) + sums[2 * i + 1] * scale.unit(1);
    }
}
