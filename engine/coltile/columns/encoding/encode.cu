// Make the compact forms of all columns of a part, as columns/encoding/encodings.py defines them, and widen them again.
//
// A sparse column is one block's work, since each of its gaps depends on those before it. A part is short.

struct Codes {
    const void* items;
    i64 item_bytes;
};

// Of the rows in a span whose code is not the fill.
struct Others {
    i64 count;
    i64 first;
    i64 last;
    i64 longest_gap;
};

DEVICE Others find_others(const Codes& codes, Span span, u64 fill) {
    Others others = {};
    for (i64 row = span.start; row < span.stop; ++row) {
        if (load_item(codes.items, codes.item_bytes, row) == fill) continue;
        if (others.count++ == 0) others.first = others.last = row;
        if (row - others.last > others.longest_gap) others.longest_gap = row - others.last;
        others.last = row;
    }
    return others;
}

// Those of all threads before `stop_thread`, with the first gap counted from row 0.
DEVICE Others joined(const Others& own, u32 stop_thread) {
    Others* each = reinterpret_cast<Others*>(shared_memory);
    each[threadIdx.x] = own;
    __syncthreads();
    Others all = {};
    for (u32 thread = 0; thread < stop_thread; ++thread) {
        const Others next = each[thread];
        if (next.count == 0) continue;
        if (next.first - all.last > all.longest_gap) all.longest_gap = next.first - all.last;
        if (next.longest_gap > all.longest_gap) all.longest_gap = next.longest_gap;
        all.count += next.count;
        all.last = next.last;
    }
    __syncthreads();
    return all;
}

// Boyer and Moore's vote: unlike codes cancel, so a majority is what remains, in any order of counting.
struct Vote {
    u64 code;
    i64 lead;

    DEVICE void add(u64 other, i64 votes) {
        lead += other == code ? votes : -votes;
        if (lead < 0) *this = {other, -lead};
    }
};

// The code that over half the rows have. Any code if there is none.
DEVICE u64 majority(const Codes& codes, i64 rows) {
    Vote* each = reinterpret_cast<Vote*>(shared_memory);
    Vote own = {}, all = {};
    for (i64 row = threadIdx.x; row < rows; row += blockDim.x) {
        own.add(load_item(codes.items, codes.item_bytes, row), 1);
    }
    each[threadIdx.x] = own;
    __syncthreads();
    for (u32 thread = 0; thread < blockDim.x; ++thread) all.add(each[thread].code, each[thread].lead);
    __syncthreads();
    return all.code;
}

struct Survey {
    i64 code;
    i64 other_rows;
    i64 longest_gap;
};

KERNEL survey_codes(const Codes* columns, i64 num_columns, i64 rows, Survey* surveys) {
    for (i64 c = blockIdx.x; c < num_columns; c += gridDim.x) {
        const Codes codes = columns[c];
        const u64 code = majority(codes, rows);
        const Others all = joined(find_others(codes, share_of(0, rows), code), threadIdx.x ? 0 : blockDim.x);
        if (threadIdx.x == 0) surveys[c] = {i64(code), all.count, all.longest_gap};
    }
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

DEVICE void encode_sparse(const Form& form, i64 rows, u8* packed) {
    const Span own = share_of(0, rows);
    const Others before = joined(find_others({form.codes, form.code_bytes}, own, form.fill), threadIdx.x);
    i64 place = before.count, last = before.last;
    for (i64 row = own.start; row < own.stop; ++row) {
        const u64 code = load_item(form.codes, form.code_bytes, row);
        if (code == form.fill) continue;
        store_item(packed + form.gaps_at, form.gap_bytes, place, row - last);
        store_item(packed + form.items_at, form.item_bytes, place++, code);
        last = row;
    }
}

KERNEL encode_columns(const Form* forms, i64 num_forms, i64 rows, u8* packed) {
    const i64 chunks = ceil_div(rows, CHUNK_ROWS);
    for (i64 work = blockIdx.x; work < num_forms * chunks; work += gridDim.x) {
        const Form form = forms[work % num_forms];
        const i64 start = work / num_forms * CHUNK_ROWS, stop = least<i64>(start + CHUNK_ROWS, rows);
        u8* items = packed + form.items_at;
        if (form.encoding == PLAIN) {
            const i64 at = start * form.code_bytes;
            copy_bytes(items + at, form.codes + at, (stop - start) * form.code_bytes);
        } else if (form.encoding == NIBBLES) {
            for (i64 row = start + 2 * threadIdx.x; row < stop; row += 2 * blockDim.x) {
                items[row / 2] = u8(form.codes[row] | (row + 1 < stop ? form.codes[row + 1] << 4 : 0));
            }
        } else if (start == 0) {
            encode_sparse(form, rows, packed);
        }
    }
}

// The caller has checked that the gaps stay within the rows.
DEVICE void widen_sparse(const Form& form, i64 rows, const u8* packed) {
    for (i64 row = threadIdx.x; row < rows; row += blockDim.x) {
        store_item(form.codes, form.code_bytes, row, form.fill);
    }
    const u8* gaps = packed + form.gaps_at;
    const Span own = share_of(0, form.num_gaps);
    i64 distance = 0;
    for (i64 place = own.start; place < own.stop; ++place) distance += load_item(gaps, form.gap_bytes, place);
    // Its barriers also put the filling before what follows.
    i64 row = sum_over_block(distance).before;
    for (i64 place = own.start; place < own.stop; ++place) {
        row += load_item(gaps, form.gap_bytes, place);
        // Of several codes for one row, the last counts.
        if (place + 1 < form.num_gaps && load_item(gaps, form.gap_bytes, place + 1) == 0) continue;
        store_item(form.codes, form.code_bytes, row, load_item(packed + form.items_at, form.item_bytes, place));
    }
}

KERNEL widen_columns(const Form* forms, i64 num_forms, i64 rows, const u8* packed) {
    const i64 chunks = ceil_div(rows, CHUNK_ROWS);
    for (i64 work = blockIdx.x; work < num_forms * chunks; work += gridDim.x) {
        const Form form = forms[work % num_forms];
        const i64 start = work / num_forms * CHUNK_ROWS, stop = least<i64>(start + CHUNK_ROWS, rows);
        const u8* items = packed + form.items_at;
        if (form.encoding == SPARSE) {
            if (start == 0) widen_sparse(form, rows, packed);
        } else if (form.encoding == PLAIN && form.item_bytes == form.code_bytes) {
            const i64 at = start * form.code_bytes;
            copy_bytes(form.codes + at, items + at, (stop - start) * form.code_bytes);
        } else {
            for (i64 row = start + threadIdx.x; row < stop; row += blockDim.x) {
                const u64 code = form.encoding == NIBBLES ? items[row / 2] >> (row % 2 * 4) & 15
                                                          : load_item(items, form.item_bytes, row);
                store_item(form.codes, form.code_bytes, row, code);
            }
        }
    }
}
