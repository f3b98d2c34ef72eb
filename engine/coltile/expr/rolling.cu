// Reduce trailing windows, with one thread for each result however long the window is.
//
// Row `step * dilation + lane` is a step of a lane, and a window stays in its lane. Lanes are cut into
// pieces of PIECE_STEPS steps. A window is a prefix of its last piece, a middle of whole pieces, and a
// suffix of what lies before those. The launch code gets the middles by rolling over the pieces.

DEVICE double sum_of(double a, double b) { return a + b; }
DEVICE double min_of(double a, double b) { return b < a ? b : a; }
DEVICE double max_of(double a, double b) { return b > a ? b : a; }

DEVICE i64 thread_number() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
DEVICE i64 thread_count() { return i64(gridDim.x) * blockDim.x; }

// Writes pieces[piece * dilation + lane]. All `count` pieces are whole.
KERNEL reduce_pieces(const double* __restrict__ values, i64 dilation, double* __restrict__ pieces,
                     i64 count) {
    for (i64 i = thread_number(); i < count; i += thread_count()) {
        const double* first = values + i / dilation * PIECE_STEPS * dilation + i % dilation;
        double result = first[0];
#pragma unroll
        for (int step = 1; step < PIECE_STEPS; ++step) result = COMBINE(result, first[step * dilation]);
        pieces[i] = result;
    }
}

// middles[piece * dilation + lane] covers the `middle_pieces` pieces that end with that one. They leave
// fewer than two pieces' worth of the window, and at least one unless there is no middle.
KERNEL reduce_windows(const double* __restrict__ values, i64 rows, i64 window, i64 dilation,
                      const double* __restrict__ middles, i64 middle_pieces, double* __restrict__ out) {
    const i64 middle_steps = middle_pieces * PIECE_STEPS;
    const int loose_steps = int(window - middle_steps);
    for (i64 row = thread_number(); row < rows; row += thread_count()) {
        const i64 step = row / dilation;
        const int prefix_steps = int(step % PIECE_STEPS) + 1;
        double result = values[row];
#pragma unroll
        for (int i = 1; i < 2 * PIECE_STEPS - 1; ++i) {
            const i64 back = i < prefix_steps ? i : i + middle_steps;
            if (i < loose_steps && back <= step) result = COMBINE(result, values[row - back * dilation]);
        }
        if (middle_pieces && step >= PIECE_STEPS) {
            result = COMBINE(result, middles[(step / PIECE_STEPS - 1) * dilation + row % dilation]);
        }
        out[row] = result;
    }
}
