// Expand pieces of Parquet pages, one to a block, with the checks of rows.py.
//
// A piece that fails one gives zeros and sets the fault. Nothing is read outside the bytes that a piece names.

// RLE_CURSOR in records.py.
struct Cursor {
    i64 at;
    i64 end;
    i64 width;
    i64 left;
    i64 bit;
    i64 repeated;
};

// PIECE in pieces.py.
struct Piece {
    i64 chunk;
    i64 row;
    i64 rows;
    i64 present;
    i64 is_plain;
    i64 items_at;
    i64 items;
    i64 item_bytes;
    i64 base;
    i64 out_at;
    i64 valid_at;
    Cursor levels;
    Cursor indices;
};

constexpr u16 NO_VALUE = 0xffff;

// The bytes are aligned, and followed by a word of slack.
DEVICE u32 bits_at(const u8* data, i64 bit, i64 width) {
    const u32* words = reinterpret_cast<const u32*>(data) + (bit >> 5);
    return u32((words[0] | u64(words[1]) << 32) >> (bit & 31) & ((1ull << width) - 1));
}

DEVICE bool next_run(const u8* data, Cursor& cursor) {
    i64 header = 0;
    for (int shift = 0, byte = 0x80; byte & 0x80; shift += 7) {
        if (cursor.at >= cursor.end || shift > 28) return false;
        byte = data[cursor.at++];
        header |= i64(byte & 0x7f) << shift;
    }
    if (header & 1) {
        cursor.left = 8 * (header >> 1);
        cursor.bit = 8 * cursor.at;
        cursor.at += (header >> 1) * cursor.width;
    } else {
        const i64 value_bytes = ceil_div(cursor.width, 8);
        if (cursor.at + value_bytes > cursor.end) return false;
        cursor.left = header >> 1;
        cursor.bit = -1;
        cursor.repeated = bits_at(data, 8 * cursor.at, 8 * value_bytes);
        cursor.at += value_bytes;
    }
    return cursor.left > 0;
}

// Every thread reads every header, which spares a barrier for each run, and takes a share of the numbers.
template <typename T>
DEVICE bool unpack(const u8* data, Cursor cursor, i64 count, T* out) {
    for (i64 done = 0; done < count; cursor.left = 0) {
        if (cursor.left == 0 && !next_run(data, cursor)) return false;
        const i64 run = least(cursor.left, count - done);
        if (cursor.bit >= 0 && cursor.bit + run * cursor.width > 8 * cursor.end) return false;
        for (i64 i = threadIdx.x; i < run; i += blockDim.x) {
            const i64 bit = cursor.bit + i * cursor.width;
            out[done + i] = T(cursor.bit < 0 ? cursor.repeated : bits_at(data, bit, cursor.width));
        }
        done += run;
    }
    return true;
}

// Gives each row the place of its value among those of the piece, or NO_VALUE.
DEVICE bool place_values(const u8* data, const Piece& piece, u16* places) {
    if (!unpack(data, piece.levels, piece.rows, places)) return false;
    __syncthreads();
    const Span own = share_of(0, piece.rows);
    i64 present = 0;
    // A level above 1 spoils the sum.
    for (i64 row = own.start; row < own.stop; ++row) present += places[row] > 1 ? PIECE_ROWS + 1 : places[row];
    const Sums sums = sum_over_block(present);
    i64 place = sums.before;
    for (i64 row = own.start; row < own.stop; ++row) places[row] = places[row] ? u16(place++) : NO_VALUE;
    return sums.total == piece.present;
}

KERNEL expand_pieces(const Piece* pieces, i64 num_pieces, const u8* packed, u8* out, u8* fault) {
    u32* indices = reinterpret_cast<u32*>(shared_memory + SUMS_BYTES);
    u16* places = reinterpret_cast<u16*>(indices + PIECE_ROWS);
    for (i64 number = blockIdx.x; number < num_pieces; number += gridDim.x) {
        const Piece piece = pieces[number];
        const u8* data = packed + piece.base;
        const bool is_mixed = 0 < piece.present && piece.present < piece.rows;
        // All threads come to the same verdict, and so to the same barriers.
        bool is_sound = !is_mixed || place_values(data, piece, places);
        is_sound = is_sound && (piece.is_plain || unpack(data, piece.indices, piece.present, indices));
        __syncthreads();
        if (!is_sound) *fault = 1;

        for (i64 row = threadIdx.x; row < piece.rows; row += blockDim.x) {
            const i64 place = !is_sound || !piece.present ? NO_VALUE : is_mixed ? places[row] : row;
            u64 item = 0;
            if (place != NO_VALUE) {
                const i64 entry = piece.is_plain ? place : indices[place];
                if (entry < piece.items) {
                    item = load_item(data + piece.items_at, piece.item_bytes, entry);
                } else {
                    *fault = 1;
                }
            }
            store_item(out + piece.out_at, piece.item_bytes, piece.row + row, item);
            if (piece.valid_at >= 0) out[piece.valid_at + piece.row + row] = place != NO_VALUE;
        }
        __syncthreads();
    }
}
