// Make the compact forms of all columns of a part, as encodings.py defines them, and widen them again.
//
// A block takes a chunk of one column at a time. A sparse column's gaps depend on those before them, so one launch
// sums up each chunk and the next one uses those sums.

constexpr int RUN = 16;

struct Codes {
    const void* items;
    i64 item_bytes;
};

// Visit this thread block's share of the chunks of some columns. A chunk's number is `column * chunks + chunk`.
template <typename Visit>
DEVICE void for_chunks(i64 num_columns, i64 rows, Visit visit) {
    const i64 chunks = ceil_div(rows, CHUNK_ROWS);
    for (i64 number = blockIdx.x; number < num_columns * chunks; number += gridDim.x) {
        const i64 start = number % chunks * CHUNK_ROWS;
        visit(number / chunks, number, Span{start, least<i64>(start + CHUNK_ROWS, rows)});
    }
}

// Visit this thread's runs of a chunk, with their numbers and lengths. Neighbouring threads read neighbouring runs.
template <typename Code, typename Visit>
DEVICE void for_runs_of(const Code* codes, int rows, Visit visit) {
    for (int run = threadIdx.x; run * RUN < rows; run += blockDim.x) {
        const int available = rows - run * RUN;
        visit(run, available, load_run<RUN>(codes + run * RUN, available));
    }
}

template <typename Visit>
DEVICE void for_runs(const Codes& codes, Span chunk, Visit visit) {
    const int rows = int(chunk.stop - chunk.start);
    if (codes.item_bytes == 1) {
        for_runs_of(static_cast<const u8*>(codes.items) + chunk.start, rows, visit);
    } else if (codes.item_bytes == 2) {
        for_runs_of(static_cast<const u16*>(codes.items) + chunk.start, rows, visit);
    } else {
        for_runs_of(static_cast<const u32*>(codes.items) + chunk.start, rows, visit);
    }
}

template <typename T>
struct Joined {
    T before;
    T all;
};

// As `sum_over_block`, for values of 16 bytes that have a `then`.
template <typename T>
DEVICE Joined<T> join_over_block(T own) {
    T* each = reinterpret_cast<T*>(shared_memory);
    each[threadIdx.x] = own;
    __syncthreads();
    for (u32 step = 1; step < blockDim.x; step *= 2) {
        if (threadIdx.x >= step) own = each[threadIdx.x - step].then(own);
        __syncthreads();
        each[threadIdx.x] = own;
        __syncthreads();
    }
    const Joined<T> joined = {threadIdx.x ? each[threadIdx.x - 1] : T{}, each[blockDim.x - 1]};
    __syncthreads();
    return joined;
}

// Boyer and Moore's vote: unlike codes cancel, so a majority is what remains, in any order of counting.
struct Vote {
    u64 code;
    i64 lead;

    DEVICE Vote then(Vote next) const {
        const i64 left = lead + (next.code == code ? next.lead : -next.lead);
        return left < 0 ? Vote{next.code, -left} : Vote{code, left};
    }
};

KERNEL vote_codes(const Codes* columns, i64 num_columns, i64 rows, Vote* votes) {
    for_chunks(num_columns, rows, [&](i64 column, i64 number, Span chunk) {
        u32 code = 0;
        int lead = 0;
        for_runs(columns[column], chunk, [&](int, int available, const auto& run) {
#pragma unroll
            for (int i = 0; i < RUN; ++i) {
                if (lead == 0) code = run.get(i);
                if (i < available) lead += run.get(i) == code ? 1 : -1;
            }
        });
        const Vote all = join_over_block(Vote{code, lead}).all;
        if (threadIdx.x == 0) votes[number] = all;
    });
}

// Some rows of a chunk whose code is not the fill, counted from its start.
struct Others {
    int count;
    int first;
    int last;
    int longest_gap;

    DEVICE Others then(Others next) const {
        if (count == 0) return next;
        if (next.count == 0) return *this;
        const int longer = longest_gap > next.longest_gap ? longest_gap : next.longest_gap;
        return {count + next.count, first, next.last, next.first - last > longer ? next.first - last : longer};
    }
};

// A bit for each row of the chunk, in shared memory behind that of `join_over_block`.
DEVICE u16* other_bits() { return reinterpret_cast<u16*>(shared_memory + JOIN_BYTES); }

// Visit this thread's consecutive share of the rows that `find_others` has marked.
template <typename Visit>
DEVICE void for_own_others(Span chunk, Visit visit) {
    const Span runs = share_of(0, ceil_div(chunk.stop - chunk.start, RUN));
    for (int run = int(runs.start); run < runs.stop; ++run) {
        for (int bits = other_bits()[run]; bits; bits &= bits - 1) visit(run * RUN + __ffs(bits) - 1);
    }
}

DEVICE Joined<Others> find_others(const Codes& codes, Span chunk, u32 fill) {
    for_runs(codes, chunk, [&](int number, int available, const auto& run) {
        u32 bits = 0;
#pragma unroll
        for (int i = 0; i < RUN; ++i) bits |= u32(run.get(i) != fill) << i;
        other_bits()[number] = u16(bits & ((1u << least(available, RUN)) - 1));
    });
    __syncthreads();
    Others own = {};
    for_own_others(chunk, [&](int row) { own = own.then({1, row, row, 0}); });
    return join_over_block(own);
}

struct Dominant {
    u32 code;  // the column's: the one that over half its rows have, or any if there is none
    Others others;
};

KERNEL count_others(const Codes* columns, i64 num_columns, i64 rows, const Vote* votes, Dominant* dominants) {
    const i64 chunks = ceil_div(rows, CHUNK_ROWS);
    for_chunks(num_columns, rows, [&](i64 column, i64 number, Span chunk) {
        Vote own = {};
        for (i64 other = threadIdx.x; other < chunks; other += blockDim.x) own = own.then(votes[column * chunks + other]);
        const u32 code = u32(join_over_block(own).all.code);
        const Others all = find_others(columns[column], chunk, code).all;
        if (threadIdx.x == 0) dominants[number] = {code, all};
    });
}

// A column, and where its compact form lies in the bytes of a transfer.
struct Form {
    u8* codes;
    i64 code_bytes;
    i64 encoding;
    i64 items_at;
    i64 item_bytes;
    i64 gaps_at;
    i64 gap_bytes;
    i64 num_gaps;
    u64 fill;
};

// Of a column's other rows before a chunk: how many there are, and the last one or 0.
struct Earlier {
    i64 count;
    i64 last;
};

DEVICE void encode_sparse(const Form& form, Span chunk, Earlier earlier, u8* packed) {
    const Others before = find_others({form.codes, form.code_bytes}, chunk, u32(form.fill)).before;
    i64 place = earlier.count + before.count, last = before.count ? chunk.start + before.last : earlier.last;
    for_own_others(chunk, [&](int offset) {
        const i64 row = chunk.start + offset;
        store_item(packed + form.gaps_at, form.gap_bytes, place, row - last);
        store_item(packed + form.items_at, form.item_bytes, place++, load_item(form.codes, form.code_bytes, row));
        last = row;
    });
    __syncthreads();
}

DEVICE void encode_nibbles(const u8* codes, int rows, u8* items) {
    for_runs_of(codes, rows, [&](int number, int available, const Run<u8, RUN>& run) {
        Run<u8, RUN / 2> pairs = {};
#pragma unroll
        for (int i = 0; i < RUN / 2; ++i) pairs.put(i, u8(run.get(2 * i) | run.get(2 * i + 1) << 4));
        store_run(items + number * (RUN / 2), (available + 1) / 2, pairs);
    });
}

// `earlier` reaches as far as the last sparse form.
KERNEL encode_columns(const Form* forms, i64 num_forms, i64 rows, const Earlier* earlier, u8* packed) {
    for_chunks(num_forms, rows, [&](i64 column, i64 number, Span chunk) {
        const Form form = forms[column];
        const i64 at = chunk.start * form.code_bytes, length = chunk.stop - chunk.start;
        if (form.encoding == PLAIN) {
            copy_bytes(packed + form.items_at + at, form.codes + at, length * form.code_bytes);
        } else if (form.encoding == NIBBLES) {
            encode_nibbles(form.codes + at, int(length), packed + form.items_at + at / 2);
        } else {
            encode_sparse(form, chunk, earlier[number], packed);
        }
    });
}

DEVICE void fill_codes(u8* codes, i64 size, i64 code_bytes, u64 fill) {
    for (i64 bytes = code_bytes; bytes < 8; bytes *= 2) fill |= fill << 8 * bytes;
    const Run<u8, RUN> run = {{u32(fill), u32(fill >> 32), u32(fill), u32(fill >> 32)}};
    for (i64 at = threadIdx.x * RUN; at < size; at += blockDim.x * RUN) store_run(codes + at, size - at, run);
}

DEVICE void widen_nibbles(const u8* items, i64 rows, u8* codes) {
    for (i64 row = threadIdx.x * RUN; row < rows; row += blockDim.x * RUN) {
        const auto pairs = load_run<RUN / 2>(items + row / 2, (rows - row + 1) / 2);
        Run<u8, RUN> run = {};
#pragma unroll
        for (int i = 0; i < RUN; ++i) run.put(i, pairs.get(i / 2) >> (i % 2 * 4) & 15);
        store_run(codes + row, rows - row, run);
    }
}

// A column's gaps are dealt evenly to its chunks, whatever rows they lead to.
DEVICE Span gaps_of(const Form& form, Span chunk, i64 rows) {
    const i64 each = ceil_div(form.num_gaps, ceil_div(rows, CHUNK_ROWS)), start = chunk.start / CHUNK_ROWS * each;
    return {least(start, form.num_gaps), least(start + each, form.num_gaps)};
}

DEVICE i64 sum_gaps(const Form& form, const u8* packed, Span places, i64 step) {
    i64 distance = 0;
    for (i64 place = places.start; place < places.stop; place += step) {
        distance += load_item(packed + form.gaps_at, form.gap_bytes, place);
    }
    return distance;
}

// A sparse column gets only its fill here, and each of its chunks the sum of its gaps in `distances`.
KERNEL widen_columns(const Form* forms, i64 num_forms, i64 rows, const u8* packed, i64* distances) {
    for_chunks(num_forms, rows, [&](i64 column, i64 number, Span chunk) {
        const Form form = forms[column];
        const u8* items = packed + form.items_at;
        const i64 at = chunk.start * form.code_bytes, size = (chunk.stop - chunk.start) * form.code_bytes;
        if (form.encoding == SPARSE) {
            fill_codes(form.codes + at, size, form.code_bytes, form.fill);
            const Span gaps = gaps_of(form, chunk, rows);
            const i64 own = sum_gaps(form, packed, {gaps.start + threadIdx.x, gaps.stop}, blockDim.x);
            const i64 distance = sum_over_block(own).total;
            if (threadIdx.x == 0) distances[number] = distance;
        } else if (form.encoding == PLAIN && form.item_bytes == form.code_bytes) {
            copy_bytes(form.codes + at, items + at, size);
        } else if (form.encoding == NIBBLES && form.code_bytes == 1) {
            widen_nibbles(items + at / 2, size, form.codes + at);
        } else {
            for (i64 row = chunk.start + threadIdx.x; row < chunk.stop; row += blockDim.x) {
                const u64 code = form.encoding == NIBBLES ? items[row / 2] >> (row % 2 * 4) & 15
                                                          : load_item(items, form.item_bytes, row);
                store_item(form.codes, form.code_bytes, row, code);
            }
        }
    });
}

// The caller has checked that the gaps stay within the rows.
KERNEL scatter_others(const Form* forms, i64 num_forms, i64 rows, const u8* packed, const i64* distances) {
    for_chunks(num_forms, rows, [&](i64 column, i64 number, Span chunk) {
        const Form form = forms[column];
        if (form.encoding != SPARSE) return;
        i64 earlier = 0;
        for (i64 back = 1 + threadIdx.x; back <= chunk.start / CHUNK_ROWS; back += blockDim.x) {
            earlier += distances[number - back];
        }
        const u8* gaps = packed + form.gaps_at;
        const Span all = gaps_of(form, chunk, rows), own = share_of(all.start, all.stop);
        i64 row = sum_over_block(earlier).total;
        row += sum_over_block(sum_gaps(form, packed, own, 1)).before;
        for (i64 place = own.start; place < own.stop; ++place) {
            row += load_item(gaps, form.gap_bytes, place);
            // Of several codes for one row, the last counts.
            if (place + 1 < form.num_gaps && load_item(gaps, form.gap_bytes, place + 1) == 0) continue;
            store_item(form.codes, form.code_bytes, row, load_item(packed + form.items_at, form.item_bytes, place));
        }
    });
}
