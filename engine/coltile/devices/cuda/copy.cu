// Copy many arrays. A block takes a chunk of one array at a time.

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
