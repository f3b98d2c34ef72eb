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
