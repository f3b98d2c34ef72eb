// Integer types and wide memory accesses, put in front of every other .cu file.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define KERNEL extern "C" __global__ void __launch_bounds__(BLOCK_THREADS)
#define DEVICE __device__ __forceinline__

extern __shared__ __align__(16) unsigned char shared_memory[];

template <typename T>
DEVICE T least(T a, T b) {
    return b < a ? b : a;
}

DEVICE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

DEVICE bool is_aligned(const void* pointer, u64 bytes) { return reinterpret_cast<u64>(pointer) % bytes == 0; }

// N consecutive unsigned items. Held as words, since the compiler splits the copy of an array of bytes
// into narrow accesses. Index it only with constants or unrolled counters, or it leaves the registers.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Run {
    static constexpr int WORDS = sizeof(T) * N / 4;
    u32 word[WORDS];

    DEVICE T get(int i) const {
        if constexpr (sizeof(T) == 8) {
            return word[2 * i] | u64(word[2 * i + 1]) << 32;
        } else {
            return T(word[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8));
        }
    }

    // The item must still be zero.
    DEVICE void put(int i, T item) {
        if constexpr (sizeof(T) == 8) {
            word[2 * i] = u32(item);
            word[2 * i + 1] = u32(item >> 32);
        } else {
            word[i * sizeof(T) / 4] |= u32(item) << (i * sizeof(T) % 4 * 8);
        }
    }
};

// The widest access that a run allows. It goes through intrinsics, because the compiler is apt to merge
// a plain one with the item-by-item branch beside it, and so make it narrow.
template <int WORDS>
struct Wide {
    using Type = uint4;
};
template <>
struct Wide<2> {
    using Type = uint2;
};
template <>
struct Wide<1> {
    using Type = u32;
};

// From global memory that the kernel does not write. Items from `available` on come back as zero.
template <int N, typename T>
DEVICE Run<T, N> load_run(const T* from, i64 available) {
    using Part = typename Wide<Run<T, N>::WORDS>::Type;
    Run<T, N> run = {};
    if (available >= N && is_aligned(from, sizeof(Part))) {
#pragma unroll
        for (u32 i = 0; i < sizeof(run) / sizeof(Part); ++i) {
            const Part part = __ldg(reinterpret_cast<const Part*>(from) + i);
            memcpy(run.word + i * sizeof(Part) / 4, &part, sizeof(Part));
        }
    } else {
#pragma unroll
        for (int i = 0; i < N; ++i) {
            if (i < available) run.put(i, from[i]);
        }
    }
    return run;
}

// To global memory. Items from `available` on are not written.
template <int N, typename T>
DEVICE void store_run(T* to, i64 available, const Run<T, N>& run) {
    using Part = typename Wide<Run<T, N>::WORDS>::Type;
    if (available >= N && is_aligned(to, sizeof(Part))) {
#pragma unroll
        for (u32 i = 0; i < sizeof(run) / sizeof(Part); ++i) {
            Part part;
            memcpy(&part, run.word + i * sizeof(Part) / 4, sizeof(Part));
            __stwb(reinterpret_cast<Part*>(to) + i, part);
        }
    } else {
#pragma unroll
        for (int i = 0; i < N; ++i) {
            if (i < available) to[i] = run.get(i);
        }
    }
}

// Items whose width is known only at run time. All threads of a block take the same branch.
DEVICE u64 load_item(const void* items, i64 item_bytes, i64 place) {
    if (item_bytes == 1) return static_cast<const u8*>(items)[place];
    if (item_bytes == 2) return static_cast<const u16*>(items)[place];
    if (item_bytes == 4) return static_cast<const u32*>(items)[place];
    return static_cast<const u64*>(items)[place];
}

DEVICE void store_item(void* items, i64 item_bytes, i64 place, u64 item) {
    if (item_bytes == 1) {
        static_cast<u8*>(items)[place] = u8(item);
    } else if (item_bytes == 2) {
        static_cast<u16*>(items)[place] = u16(item);
    } else if (item_bytes == 4) {
        static_cast<u32*>(items)[place] = u32(item);
    } else {
        static_cast<u64*>(items)[place] = item;
    }
}

// 16 bytes from any address, out of the five aligned words that hold them.
DEVICE Run<u8, 16> load_shifted(const u8* from) {
    const u32 skipped = u32(reinterpret_cast<u64>(from) % 4);
    const u32* words = reinterpret_cast<const u32*>(from - skipped);
    Run<u8, 16> run;
#pragma unroll
    for (int i = 0; i < 4; ++i) run.word[i] = __funnelshift_r(__ldg(words + i), __ldg(words + i + 1), 8 * skipped);
    return run;
}

// By all threads of a block. Whatever the two alignments, only the ends go byte by byte.
DEVICE void copy_bytes(u8* to, const u8* from, i64 size) {
    // Shifted loads reach up to a word beyond their run, so the ends leave them that much.
    const i64 margin = is_aligned(to, 16) && is_aligned(from, 16) ? 0 : 4;
    const i64 head = least<i64>(margin + (0 - reinterpret_cast<u64>(to + margin)) % 16, size);
    const i64 tail = head + (size - head < margin ? 0 : (size - head - margin) / 16 * 16);
    const bool is_shifted = !is_aligned(from + head, 16);
    for (i64 at = head + threadIdx.x * 16; at < tail; at += blockDim.x * 16) {
        store_run(to + at, 16, is_shifted ? load_shifted(from + at) : load_run<16>(from + at, 16));
    }
    for (i64 at = threadIdx.x; at < head; at += blockDim.x) to[at] = from[at];
    for (i64 at = tail + threadIdx.x; at < size; at += blockDim.x) to[at] = from[at];
}

struct Span {
    i64 start;
    i64 stop;
};

// This thread's consecutive items among those of its block.
DEVICE Span share_of(i64 start, i64 stop) {
    const i64 each = ceil_div(stop - start, blockDim.x);
    return {least(start + threadIdx.x * each, stop), least(start + (threadIdx.x + 1) * each, stop)};
}

struct Sums {
    i64 before;
    i64 total;
};

// The amounts of the threads before this one, and of all. It takes a word of shared memory for each thread.
DEVICE Sums sum_over_block(i64 amount) {
    i64* sums = reinterpret_cast<i64*>(shared_memory);
    i64 sum = sums[threadIdx.x] = amount;
    __syncthreads();
    for (u32 step = 1; step < blockDim.x; step *= 2) {
        if (threadIdx.x >= step) sum += sums[threadIdx.x - step];
        __syncthreads();
        sums[threadIdx.x] = sum;
        __syncthreads();
    }
    const i64 total = sums[blockDim.x - 1];
    __syncthreads();
    return {sum - amount, total};
}

// The twin of `mix` in columns/hashing.py.
DEVICE u64 mix(u64 key, u64 salt) {
    u64 state = key * 0x9E3779B97F4A7C15ull + salt;
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9ull;
    state = (state ^ state >> 27) * 0x94D049BB133111EBull;
    return state ^ state >> 31;
}

// Casts that keep subnormal floats, as the CPU's do. CuPy compiles a plain cast to flush them to zero.
DEVICE float to_float(double value) {
#ifdef __CUDA_ARCH__
    float narrow;
    asm("cvt.rn.f32.f64 %0, %1;" : "=f"(narrow) : "d"(value));
    return narrow;
#else
    return float(value);
#endif
}

DEVICE double to_double(float value) {
#ifdef __CUDA_ARCH__
    double wide;
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
    return wide;
#else
    return value;
#endif
}
