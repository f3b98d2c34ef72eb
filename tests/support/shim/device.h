// The part of CUDA C++ that the kernels use. It includes nothing, so that a kernel compiles quickly.

#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct Dimension {
    unsigned x;
};
extern __thread Dimension threadIdx, blockIdx;
extern Dimension blockDim, gridDim;

struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

template <typename T>
T __ldg(const T* from) {
    return *from;
}

template <typename T>
void __stwb(T* to, T value) {
    *to = value;
}

extern "C" void* memcpy(void* to, const void* from, __SIZE_TYPE__ bytes) noexcept;
void __syncthreads();
unsigned atomicAdd(unsigned* total, unsigned amount);
void atomicAdd(double* total, double amount);
inline unsigned long long atomicAdd(unsigned long long* total, unsigned long long amount) {
    return __atomic_fetch_add(total, amount, __ATOMIC_RELAXED);
}
inline unsigned long long atomicCAS(unsigned long long* word, unsigned long long expected,
                                    unsigned long long value) {
    __atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return expected;
}
inline void atomicMax(unsigned* word, unsigned value) {
    unsigned seen = 0;
    while (seen < value && !__atomic_compare_exchange_n(word, &seen, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return (static_cast<unsigned long long>(high) << 32 | low) >> shift % 32;
}
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline long long __double2ll_rn(double value) { return __builtin_llrint(value); }
inline double __dadd_rn(double first, double second) { return first + second; }
inline double __dmul_rn(double first, double second) {
    // No compiler may fuse this product with a later sum.
    volatile double product = first * second;
    return product;
}

namespace shim {

using Entry = void (*)(const long long* args);

// Returns what went wrong, or null.
const char* run_grid(Entry entry, unsigned blocks, unsigned threads, unsigned shared_bytes,
                     const long long* args);

// A runtime passes pointers and 64-bit integers only, so any other parameter fits no argument.
template <typename T>
constexpr char LETTER = '?';
template <typename T>
constexpr char LETTER<T*> = 'p';
template <>
inline constexpr char LETTER<long long> = 'i';

template <typename... Parameters>
const char* signature(void (*)(Parameters...)) {
    static const char letters[] = {LETTER<Parameters>..., 0};
    return letters;
}

template <typename... Parameters>
void call(void (*kernel)(Parameters...), const long long* args) {
    // Braces evaluate from left to right, which the parentheses of a call do not promise.
    struct Caller {
        Caller(void (*function)(Parameters...), Parameters... values) { function(values...); }
    };
    Caller{kernel, (Parameters)*args++...};
}

}  // namespace shim

#define SHIM_EXPORT(kernel)                                                                      \
    extern "C" const char* shim_signature() { return shim::signature(kernel); }                  \
    extern "C" const char* shim_launch(unsigned blocks, unsigned threads, unsigned shared_bytes, \
                                       const long long* args) {                                  \
        const auto entry = [](const long long* words) { shim::call(kernel, words); };            \
        return shim::run_grid(entry, blocks, threads, shared_bytes, args);                       \
    }
