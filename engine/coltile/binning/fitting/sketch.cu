// What a fit needs of all numeric columns of a batch. A block takes a chunk of one column at a time.
//
// Values are bit patterns. An ordinary one is neither zero nor NaN, as in cpu/plain/tally.py.

struct Values {
    const void* items;
    const u8* valid;
    i64 item_bytes;
    u64 magnitude;
    u64 greatest;
};

enum Kind { ORDINARY, ZERO, NOT_A_NUMBER, ABSENT };

DEVICE Kind kind_of(const Values& values, i64 row, u64 item) {
    if (values.valid && !values.valid[row]) return ABSENT;
    const u64 magnitude = item & values.magnitude;
    return magnitude == 0 ? ZERO : magnitude > values.greatest ? NOT_A_NUMBER : ORDINARY;
}

struct Tally {
    Values values;
    u64* slots;  // A hash table in which 0 marks a free slot. Null if distinct values are not wanted.
    i64 slot_bits;
    u64 limit;
};

struct Counts {
    u64 ordinary;
    u64 zeros;
    u64 nans;
    u64 found;
};

// Other threads write it.
DEVICE u64 current(const u64* word) { return *static_cast<const volatile u64*>(word); }

// False once there are more than the limit. That also ends a search in a table that threads have filled.
DEVICE bool insert(const Tally& tally, u64 item, u64* found) {
    const u64 last_slot = (1ull << tally.slot_bits) - 1;
    for (u64 slot = item * 0x9E3779B97F4A7C15ull >> (64 - tally.slot_bits);; slot = (slot + 1) & last_slot) {
        // A slot is written once, so a cached read can only be a stale 0.
        u64 held = tally.slots[slot];
        if (held == item) return true;
        if (current(found) > tally.limit) return false;
        if (held == 0) held = atomicCAS(tally.slots + slot, 0ull, item);
        if (held == 0) return atomicAdd(found, 1ull) < tally.limit;
        if (held == item) return true;
    }
}

DEVICE void add_over_block(u64* total, i64 amount) {
    const i64 sum = sum_over_block(amount).total;
    if (threadIdx.x == 0 && sum) atomicAdd(total, u64(sum));
}

KERNEL tally_columns(const Tally* tallies, i64 num_columns, i64 rows, Counts* counts) {
    for (i64 work = blockIdx.x; work < num_columns * ceil_div(rows, CHUNK_ROWS); work += gridDim.x) {
        const Tally tally = tallies[work % num_columns];
        Counts* total = counts + work % num_columns;
        const i64 start = work / num_columns * CHUNK_ROWS, stop = least<i64>(start + CHUNK_ROWS, rows);
        i64 ordinary = 0, zeros = 0, nans = 0;
        bool collecting = tally.slots != nullptr;
        for (i64 row = start + threadIdx.x; row < stop; row += blockDim.x) {
            const u64 item = load_item(tally.values.items, tally.values.item_bytes, row);
            const Kind kind = kind_of(tally.values, row, item);
            ordinary += kind == ORDINARY;
            zeros += kind == ZERO;
            nans += kind == NOT_A_NUMBER;
            if (collecting && kind == ORDINARY) collecting = insert(tally, item, &total->found);
        }
        add_over_block(&total->ordinary, ordinary);
        add_over_block(&total->zeros, zeros);
        add_over_block(&total->nans, nans);
    }
}

struct Pick {
    Values values;
    u64 threshold;
    u32* hashes;
    void* out;
    i64 capacity;
};

DEVICE u32 hash_of(u64 key, i64 salt) { return u32(mix(key, u64(salt)) >> 32); }

DEVICE bool is_picked(const Pick& pick, i64 row, u32 hash) {
    if (hash > pick.threshold) return false;
    return kind_of(pick.values, row, load_item(pick.values.items, pick.values.item_bytes, row)) == ORDINARY;
}

// The ordinary rows whose keys hash to at most a column's threshold, in any order. `counts` has them all, and the
// outputs those that fit.
KERNEL pick_rows(const Pick* picks, i64 num_columns, const u64* keys, i64 rows, i64 salt, u64* counts) {
    for (i64 work = blockIdx.x; work < num_columns * ceil_div(rows, CHUNK_ROWS); work += gridDim.x) {
        const Pick pick = picks[work % num_columns];
        const i64 start = work / num_columns * CHUNK_ROWS, stop = least<i64>(start + CHUNK_ROWS, rows);
        i64 count = 0;
        for (i64 row = start + threadIdx.x; row < stop; row += blockDim.x) {
            count += is_picked(pick, row, hash_of(keys[row], salt));
        }
        const Sums sums = sum_over_block(count);
        const i64 reserved = threadIdx.x ? 0 : i64(atomicAdd(counts + work % num_columns, u64(sums.total)));
        i64 place = sum_over_block(reserved).total + sums.before;
        const i64 end = least(place + count, pick.capacity);
        for (i64 row = start + threadIdx.x; place < end; row += blockDim.x) {
            const u32 hash = hash_of(keys[row], salt);
            if (!is_picked(pick, row, hash)) continue;
            pick.hashes[place] = hash;
            const i64 size = pick.values.item_bytes;
            store_item(pick.out, size, place++, load_item(pick.values.items, size, row));
        }
    }
}
