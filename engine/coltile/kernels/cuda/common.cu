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

// Items from `available` on are not read, and come back as zero.
template <int N, typename T>
DEVICE Run<T, N> load_run(const T* from, i64 available) {
    Run<T, N> run = {};
    if (available >= N && is_aligned(from, alignof(Run<T, N>))) {
        run = *reinterpret_cast<const Run<T, N>*>(from);
    } else {
#pragma unroll
        for (int i = 0; i < N; ++i) {
            if (i < available) run.put(i, from[i]);
        }
    }
    return run;
}

// Items from `available` on are not written.
template <int N, typename T>
DEVICE void store_run(T* to, i64 available, const Run<T, N>& run) {
    if (available >= N && is_aligned(to, alignof(Run<T, N>))) {
        *reinterpret_cast<Run<T, N>*>(to) = run;
    } else {
#pragma unroll
        for (int i = 0; i < N; ++i) {
            if (i < available) to[i] = run.get(i);
        }
    }
}
