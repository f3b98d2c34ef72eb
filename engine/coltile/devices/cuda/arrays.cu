// Copy many arrays, and list the rows of a mask in order. A block takes a chunk of one array at a time.

struct Copy {
    const u8* source;
    u8* out;
    i64 size;
};

KERNEL copy_arrays(const Copy* copies, i64 num_copies, i64 chunks) {
    for (i64 work = blockIdx.x; work < num_copies * chunks; work += gridDim.x) {
        const Copy copy = copies[work / chunks];
        const i64 start = work % chunks * CHUNK_BYTES;
        if (start >= copy.size) continue;
        copy_bytes(copy.out + start, copy.source + start, least<i64>(CHUNK_BYTES, copy.size - start));
    }
}

DEVICE Span share_of_chunk(i64 chunk, i64 rows) {
    return share_of(chunk * CHUNK_ROWS, least<i64>((chunk + 1) * CHUNK_ROWS, rows));
}

DEVICE i64 count_set(const u8* mask, Span span) {
    i64 count = 0;
    for (i64 row = span.start; row < span.stop; ++row) count += mask[row] != 0;
    return count;
}

KERNEL count_rows(const u8* mask, i64 rows, i64* counts) {
    for (i64 chunk = blockIdx.x; chunk < ceil_div(rows, CHUNK_ROWS); chunk += gridDim.x) {
        const i64 total = sum_over_block(count_set(mask, share_of_chunk(chunk, rows))).total;
        if (threadIdx.x == 0) counts[chunk] = total;
    }
}

KERNEL list_rows(const u8* mask, i64 rows, const i64* counts, i64* out) {
    for (i64 chunk = blockIdx.x; chunk < ceil_div(rows, CHUNK_ROWS); chunk += gridDim.x) {
        i64 earlier = 0;
        for (i64 other = threadIdx.x; other < chunk; other += blockDim.x) earlier += counts[other];
        i64 place = sum_over_block(earlier).total;

        const Span own = share_of_chunk(chunk, rows);
        place += sum_over_block(count_set(mask, own)).before;
        for (i64 row = own.start; row < own.stop; ++row) {
            if (mask[row]) out[place++] = row;
        }
    }
}
