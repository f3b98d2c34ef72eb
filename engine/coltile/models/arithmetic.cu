// The twin of `exp_of` in arithmetic.py. The intrinsics keep the compiler from fusing a product with a sum.

DEVICE double exp_of(double power) {
    constexpr double ROUNDER = 6755399441055744.0;
    constexpr double SERIES[] = {EXP_SERIES};
    power = power > 700.0 ? 700.0 : power < -700.0 ? -700.0 : power;
    const double rounded = __dadd_rn(__dmul_rn(power, LOG2_E), ROUNDER);
    const double doublings = __dadd_rn(rounded, -ROUNDER);
    const double rest = __dadd_rn(__dadd_rn(power, -__dmul_rn(doublings, LN2_HIGH)), -__dmul_rn(doublings, LN2_LOW));
    double series = 0.0;
#pragma unroll
    for (u32 i = 0; i < sizeof(SERIES) / sizeof(double); ++i) series = __dadd_rn(__dmul_rn(series, rest), SERIES[i]);
    return __dmul_rn(series, __longlong_as_double(i64((u64(__double_as_longlong(rounded)) + 1023) << 52)));
}

KERNEL exp_values(const double* powers, i64 count, double* out) {
    for (i64 at = i64(blockIdx.x) * blockDim.x + threadIdx.x; at < count; at += i64(gridDim.x) * blockDim.x) {
        out[at] = exp_of(powers[at]);
    }
}
