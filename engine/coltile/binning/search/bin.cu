// Bin all the columns of one value type. A block takes a chunk of one column at a time.
//
// BITS is the unsigned type as wide as a value, and KIND its NumPy kind. Values are compared as integers
// of type KEY: CuPy compiles with -ftz=true, under which a comparison takes a subnormal float for zero.

struct Job {
    const BITS* values;
    const u8* valid;
    i64 tree_at;
    void* out;
    i64 code_bytes;
    i64 levels;
    i64 num_edges;
    i64 zero_as_missing;
};

constexpr u32 NODE_BYTES = sizeof(KEY);
constexpr KEY SIGN = KEY(1) << (8 * sizeof(BITS) - 1);
constexpr KEY INFINITE = KEY(sizeof(BITS) == 8 ? 0x7ff0000000000000ull : 0x7f800000ull);

// Sorts as the values do, and gives -0.0 the key of 0.0.
DEVICE KEY key_of(KEY bits) {
    if (KIND == 'f') return bits & SIGN ? SIGN - (bits & ~SIGN) : SIGN + bits;
    return KIND == 'i' ? bits ^ SIGN : bits;
}

DEVICE bool is_nan(KEY bits) { return KIND == 'f' && (bits & ~SIGN) > INFINITE; }

// A thread's searches go down together, so that their reads overlap. A node is kept as its offset in bytes,
// which a load takes as it is.
DEVICE void descend(const KEY* tree, int levels, const KEY (&keys)[RUN_ROWS], u32 (&nodes)[RUN_ROWS]) {
    const u8* bytes = reinterpret_cast<const u8*>(tree);
    for (int level = 0; level < levels; ++level) {
#pragma unroll
        for (int i = 0; i < RUN_ROWS; ++i) {
            const KEY edge = *reinterpret_cast<const KEY*>(bytes + nodes[i]);
            nodes[i] *= 2;
            if (edge <= keys[i]) nodes[i] += NODE_BYTES;
        }
    }
}

template <typename Code>
DEVICE void store_codes(void* out, i64 row, i64 available, const u32 (&codes)[RUN_ROWS]) {
    Run<Code, RUN_ROWS> run = {};
#pragma unroll
    for (int i = 0; i < RUN_ROWS; ++i) run.put(i, Code(codes[i]));
    store_run(static_cast<Code*>(out) + row, available, run);
}

DEVICE void bin_run(const Job& job, const KEY* tree, const KEY* top, int top_levels, i64 row, i64 available) {
    const auto values = load_run<RUN_ROWS>(job.values + row, available);
    Run<u8, RUN_ROWS> valid = {};
    if (job.valid) valid = load_run<RUN_ROWS>(job.valid + row, available);

    KEY keys[RUN_ROWS];
    u32 nodes[RUN_ROWS];
#pragma unroll
    for (int i = 0; i < RUN_ROWS; ++i) {
        keys[i] = key_of(values.get(i));
        nodes[i] = NODE_BYTES;
    }
    descend(top, top_levels, keys, nodes);
    descend(tree, int(job.levels) - top_levels, keys, nodes);

    u32 codes[RUN_ROWS];
#pragma unroll
    for (int i = 0; i < RUN_ROWS; ++i) {
        const bool missing = (job.valid && !valid.get(i)) || is_nan(values.get(i)) ||
                             (job.zero_as_missing && keys[i] == key_of(0));
        // The largest key passes the tree's padding as well as its edges.
        codes[i] = missing ? 0 : 1 + least(nodes[i] / NODE_BYTES - (1u << job.levels), u32(job.num_edges));
    }
    if (job.code_bytes == 1) {
        store_codes<u8>(job.out, row, available, codes);
    } else if (job.code_bytes == 2) {
        store_codes<u16>(job.out, row, available, codes);
    } else {
        store_codes<u32>(job.out, row, available, codes);
    }
}

// Shared memory holds the first `shared_levels` levels of a tree. Any others are read where they are.
KERNEL bin_columns(const Job* jobs, i64 num_jobs, const u8* trees, i64 rows, i64 shared_levels) {
    KEY* top = reinterpret_cast<KEY*>(shared_memory);
    const i64 chunks = ceil_div(rows, CHUNK_ROWS);
    for (i64 work = blockIdx.x; work < num_jobs * chunks; work += gridDim.x) {
        const Job job = jobs[work / chunks];
        const KEY* tree = reinterpret_cast<const KEY*>(trees + job.tree_at);
        const int top_levels = int(least(job.levels, shared_levels));
        for (u32 node = threadIdx.x; node < 1u << top_levels; node += blockDim.x) top[node] = tree[node];
        __syncthreads();

        const i64 start = work % chunks * CHUNK_ROWS;
        const i64 stop = least<i64>(start + CHUNK_ROWS, rows);
        for (i64 row = start + threadIdx.x * RUN_ROWS; row < stop; row += blockDim.x * RUN_ROWS) {
            bin_run(job, tree, top, top_levels, row, stop - row);
        }
        __syncthreads();
    }
}
