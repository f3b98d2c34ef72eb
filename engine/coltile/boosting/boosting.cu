// A GPU's work on one block of rows. All sums are integers, so they are the CPU's whatever the order of threads.
//
// The ranges of the nodes stay on the card. Each thread block reads them to find its share of the rows.

struct Column {
    i64 width;  // 0 if it is sparse
    i64 start;
    union {
        i64 stride;
        i64 stop;  // of a sparse one's entries
    };
};

struct Route {
    i64 parent;
    i64 left_child;
    i64 feature;
    i64 first_side;
};

struct Range {
    int start;
    int stop;
};

// Features whose cells lie side by side in shared memory. With no cells, one that is too large for it.
struct Group {
    i64 first_member;
    i64 stop_member;
    i64 cells;
};

struct Member {
    i64 feature;
    i64 first_cell;
    i64 first_shared_cell;
    i64 cells;
};

// Visit this thread block's share of some nodes: `pieces` times each chunk of each one's rows.
template <int ROWS, typename NodeOf, typename Visit>
DEVICE void for_chunks(const Range* ranges, i64 count, i64 pieces, NodeOf node_of, Visit visit) {
    i64 turn = blockIdx.x;
    for (i64 item = 0; item < count; ++item) {
        const Range range = ranges[node_of(item)];
        const i64 turns = ceil_div(range.stop - range.start, ROWS) * pieces;
        for (; turn < turns; turn += gridDim.x) {
            const i64 start = range.start + turn / pieces * ROWS;
            visit(item, turn % pieces, Span{start, least<i64>(start + ROWS, range.stop)});
        }
        turn -= turns;
    }
}

KERNEL store_gradients(const double* gradients, const double* hessians, const double* weights, i64 rows, float* out,
                       u64* exponents) {
    u32* counts = reinterpret_cast<u32*>(shared_memory);
    for (u32 i = threadIdx.x; i < 2 * EXPONENTS; i += blockDim.x) counts[i] = 0;
    __syncthreads();
    for (i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x; row < rows; row += i64(gridDim.x) * blockDim.x) {
        const double weight = weights ? weights[row] : 1.0;
        const float pair[2] = {to_float(gradients[row] * weight),
                               to_float(hessians ? hessians[row] * weight : weight)};
#pragma unroll
        for (int part = 0; part < 2; ++part) {
            out[2 * row + part] = pair[part];
            atomicAdd(counts + part * EXPONENTS + (__float_as_uint(pair[part]) >> 23 & 255), 1u);
        }
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < 2 * EXPONENTS; i += blockDim.x) {
        if (counts[i]) atomicAdd(exponents + i, u64(counts[i]));
    }
}

DEVICE u64 dense_code(const Column& column, const u8* dense, u32 row) {
    return load_item(dense + column.start + column.stride * row, column.width, 0);
}

DEVICE u64 sparse_code(const Column& column, const u32* entry_rows, const u8* entry_codes, u32 row, i64 otherwise) {
    i64 low = column.start, high = column.stop;
    while (low < high) {
        const i64 middle = (low + high) / 2;
        if (entry_rows[middle] < row) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low < column.stop && entry_rows[low] == row ? entry_codes[low] : otherwise;
}

// Each chunk takes room for its left rows from the start of its parent's range, and for the others from the end.
KERNEL scatter_rows(const Column* columns, const u8* dense, const u32* entry_rows, const u8* entry_codes,
                    const i64* defaults, const Route* routes, i64 num_routes, const u8* sides, const u32* order,
                    const Range* ranges, u32* taken, u32* spare) {
    u32* firsts = reinterpret_cast<u32*>(shared_memory + SUMS_BYTES);
    u8* goes_left = shared_memory + SUMS_BYTES + 16;
    const auto parent_of = [&](i64 item) { return routes[item].parent; };
    for_chunks<SPLIT_ROWS>(ranges, num_routes, 1, parent_of, [&](i64 item, i64, Span chunk) {
        const Route route = routes[item];
        const Column column = columns[route.feature];
        for (i64 place = chunk.start + threadIdx.x; place < chunk.stop; place += blockDim.x) {
            const u32 row = order[place];
            const u64 code = column.width ? dense_code(column, dense, row)
                                          : sparse_code(column, entry_rows, entry_codes, row, defaults[item]);
            goes_left[place - chunk.start] = sides[route.first_side + code];
        }
        __syncthreads();
        // Neighbouring rows stay neighbours, so that later reads of their codes share lines of the cache.
        const Span own = share_of(chunk.start, chunk.stop);
        i64 lefts = 0;
        for (i64 place = own.start; place < own.stop; ++place) lefts += goes_left[place - chunk.start];
        const Sums sums = sum_over_block(lefts);
        if (threadIdx.x == 0) {
            const u32 rights = u32(chunk.stop - chunk.start - sums.total);
            firsts[0] = ranges[route.parent].start + atomicAdd(taken + 2 * item, u32(sums.total));
            firsts[1] = ranges[route.parent].stop - atomicAdd(taken + 2 * item + 1, rights) - rights;
        }
        __syncthreads();
        i64 left = firsts[0] + sums.before, right = firsts[1] + (own.start - chunk.start - sums.before);
        for (i64 place = own.start; place < own.stop; ++place) {
            spare[goes_left[place - chunk.start] ? left++ : right++] = order[place];
        }
        __syncthreads();
    });
}

KERNEL settle_rows(const Route* routes, i64 num_routes, const u32* taken, const u32* spare, u32* order, Range* ranges) {
    const auto parent_of = [&](i64 item) { return routes[item].parent; };
    for_chunks<SPLIT_ROWS>(ranges, num_routes, 1, parent_of, [&](i64, i64, Span chunk) {
        for (i64 place = chunk.start + threadIdx.x; place < chunk.stop; place += blockDim.x) order[place] = spare[place];
    });
    for (i64 item = i64(blockIdx.x) * blockDim.x + threadIdx.x; item < num_routes; item += i64(gridDim.x) * blockDim.x) {
        const Range parent = ranges[routes[item].parent];
        const int middle = parent.start + int(taken[2 * item]);
        ranges[routes[item].left_child] = {parent.start, middle};
        ranges[routes[item].left_child + 1] = {middle, parent.stop};
    }
}

// Shared memory adds 32 bits in one step, but 64 only in a loop of compare and swap.
DEVICE void add_in_halves(u64* total, u64 amount) {
    u32* halves = reinterpret_cast<u32*>(total);
    const u32 low = u32(amount);
    const u32 high = u32(amount >> 32) + (atomicAdd(halves, low) > ~low);
    if (high) atomicAdd(halves + 1, high);
}

// A chunk has a piece for each group of dense features, and a last one for the sparse ones and the node's totals.
KERNEL sum_rows(const Column* columns, const u8* dense, const u32* row_starts, const u32* row_cells,
                const Group* groups, i64 num_groups, const Member* members, const i64* nodes, i64 num_nodes,
                const double* scales, const float* gradients, const u32* order, const Range* ranges, u64* histograms,
                i64 num_cells) {
    u64* shared = reinterpret_cast<u64*>(shared_memory);
    const auto fixed = [&](u32 row, int part) {
        return u64(__double2ll_rn(to_double(gradients[2 * i64(row) + part]) * scales[part]));
    };
    const auto node_of = [&](i64 item) { return nodes[item]; };
    for_chunks<SUM_ROWS>(ranges, num_nodes, num_groups + 1, node_of, [&](i64 item, i64 piece, Span chunk) {
        u64* cells = histograms + 2 * item * num_cells;
        if (piece == num_groups) {
            u64 totals[2] = {};
            for (i64 place = chunk.start + threadIdx.x; place < chunk.stop; place += blockDim.x) {
                const u32 row = order[place];
                const u64 gradient = fixed(row, 0), hessian = fixed(row, 1);
                totals[0] += gradient;
                totals[1] += hessian;
                if (!row_starts) continue;
                for (u32 entry = row_starts[row]; entry < row_starts[row + 1]; ++entry) {
                    atomicAdd(cells + 2 * i64(row_cells[entry]), gradient);
                    atomicAdd(cells + 2 * i64(row_cells[entry]) + 1, hessian);
                }
            }
#pragma unroll
            for (int part = 0; part < 2; ++part) {
                const i64 total = sum_over_block(i64(totals[part])).total;
                if (threadIdx.x == 0) atomicAdd(cells + 2 * SUMS + part, u64(total));
            }
            if (threadIdx.x == 0) atomicAdd(cells + 2 * ROW_COUNT, u64(chunk.stop - chunk.start));
            return;
        }
        const Group group = groups[piece];
        for (i64 i = threadIdx.x; i < 2 * group.cells; i += blockDim.x) shared[i] = 0;
        __syncthreads();
        for (i64 place = chunk.start + threadIdx.x; place < chunk.stop; place += blockDim.x) {
            const u32 row = order[place];
            const u64 gradient = fixed(row, 0), hessian = fixed(row, 1);
            for (i64 number = group.first_member; number < group.stop_member; ++number) {
                const Member member = members[number];
                const Column column = columns[member.feature];
                if (!column.width) continue;
                const i64 code = dense_code(column, dense, row);
                if (group.cells) {
                    add_in_halves(shared + 2 * (member.first_shared_cell + code), gradient);
                    add_in_halves(shared + 2 * (member.first_shared_cell + code) + 1, hessian);
                } else {
                    atomicAdd(cells + 2 * (member.first_cell + code), gradient);
                    atomicAdd(cells + 2 * (member.first_cell + code) + 1, hessian);
                }
            }
        }
        __syncthreads();
        for (i64 number = group.first_member; group.cells && number < group.stop_member; ++number) {
            const Member member = members[number];
            for (i64 i = threadIdx.x; i < 2 * member.cells; i += blockDim.x) {
                const u64 total = shared[2 * member.first_shared_cell + i];
                if (total) atomicAdd(cells + 2 * member.first_cell + i, total);
            }
        }
        __syncthreads();
    });
}

KERNEL raise_leaves(const i64* leaves, i64 num_leaves, const double* values, const u32* order, const Range* ranges,
                    double* margins) {
    const auto leaf_of = [&](i64 item) { return leaves[item]; };
    for_chunks<SPLIT_ROWS>(ranges, num_leaves, 1, leaf_of, [&](i64 item, i64, Span chunk) {
        for (i64 place = chunk.start + threadIdx.x; place < chunk.stop; place += blockDim.x) {
            margins[order[place]] += values[item];
        }
    });
}
