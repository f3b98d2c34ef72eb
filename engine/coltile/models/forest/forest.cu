// Score rows by walking each tree. A thread takes one row through all trees in order, so that its sum has the
// same rounding as on the CPU, and a warp reads neighbouring codes of one column for as long as its rows agree.

struct Column {
    const void* codes;
    i64 code_bytes;
};

struct Node {
    int feature;
    int first;
    u32 count;
    int child;
};

DEVICE Node load_node(const uint4* nodes, int at) {
    const uint4 words = __ldg(nodes + at);
    return {int(words.x), int(words.y), words.z, int(words.w)};
}

DEVICE u32 code_of(const Column& column, i64 row) {
    if (column.code_bytes == 1) return __ldg(static_cast<const u8*>(column.codes) + row);
    if (column.code_bytes == 2) return __ldg(static_cast<const u16*>(column.codes) + row);
    return __ldg(static_cast<const u32*>(column.codes) + row);
}

DEVICE bool is_inside(const Node& node, const u8* sets, u32 code) {
    if (node.first >= 0) return code - u32(node.first) < node.count;
    return code < node.count && (__ldg(sets + ~node.first + code / 8) >> code % 8 & 1);
}

DEVICE i64 leaf_of(const uint4* nodes, const u8* sets, int at, const Column* columns, i64 row) {
    for (Node node = load_node(nodes, at); node.child != at; node = load_node(nodes, at)) {
        at = node.child + is_inside(node, sets, code_of(columns[node.feature], row));
    }
    return at;
}

// CuPy compiles with subnormal floats flushed to zero, which the CPU keeps.
template <typename T>
DEVICE T sum_of(T a, T b) {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(T) == 4) {
        asm("add.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    } else
#endif
        a += b;
    return a;
}

KERNEL add_leaves(const uint4* nodes, const u8* sets, const VALUE* values, i64 width, const int* roots,
                  const int* outputs, i64 num_trees, const Column* columns, VALUE* totals, i64 rows) {
    const i64 stride = i64(gridDim.x) * blockDim.x;
    for (i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x; row < rows; row += stride) {
        // One total stays in a register for as long as the trees add to it, which for most models is throughout.
        VALUE* place = totals + outputs[0] * rows + row;
        VALUE total = *place;
        for (i64 tree = 0; tree < num_trees; ++tree) {
            const VALUE* leaf = values + width * leaf_of(nodes, sets, roots[tree], columns, row);
            for (i64 k = 0; k < width; ++k) {
                VALUE* next = totals + (outputs[tree] + k) * rows + row;
                if (next != place) {
                    *place = total;
                    place = next;
                    total = *place;
                }
                total = sum_of(total, __ldg(leaf + k));
            }
        }
        *place = total;
    }
}
