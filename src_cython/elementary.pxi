# exp and log without branches or calls, so that the loops around them vectorise.

from libc.math cimport fma, fmaf
from libc.stdint cimport uint32_t, uint64_t

cdef union DoubleBits:
    double value
    uint64_t bits

cdef union FloatBits:
    float value
    uint32_t bits

cdef enum:
    POWER_BITS = 11
    N_POWERS = 1 << POWER_BITS

# The bits of 2^(i / N_POWERS), less i at the top of the mantissa. Adding a whole n there, whose low
# bits are i, restores them and carries the rest of n into the exponent.
cdef uint64_t POWERS[N_POWERS]
POWERS[:] = [
    0x3FF0000000000000 + round((2.0 ** (i / <double>N_POWERS) - 1 - i / <double>N_POWERS) * 2.0**52)
    for i in range(N_POWERS)
]


cdef inline double decay_by_table(double x) noexcept nogil:
    """exp(x) as 2^(n / N_POWERS) times a cubic. With two lanes, a lookup beats eight terms."""
    cdef DoubleBits shifted, power
    shifted.value = x * (N_POWERS * 1.4426950408889634) + 6755399441055744.0
    cdef double n = shifted.value - 6755399441055744.0
    cdef double r = x - n * (0.6931471803691238 / N_POWERS)
    r -= n * (1.9082149292705877e-10 / N_POWERS)
    power.bits = POWERS[shifted.bits & (N_POWERS - 1)] + (shifted.bits << (52 - POWER_BITS))
    return power.value * ((1.0 + r) + r * r * (0.5 + r * (1.0 / 6)))


cdef inline real decay(real x, real rate, real cutoff) noexcept nogil:
    """exp(-rate x) for x, rate >= 0, and 0 where that exponent is below `cutoff`, which must keep
    the result a normal number.

    Writes it as 2^(n + r) with |r| <= 1/2. Adding 1.5 * 2^(mantissa bits) rounds n into the low
    bits of a float, from where a shift makes it an exponent. The polynomials interpolate 2^r, less
    its first two terms, at Chebyshev points; their errors are 8e-9 and 2e-17, and rounding the
    rate adds up to half a unit times the exponent. Odd and even terms run side by side, since one
    chain would leave the processor waiting.
    """
    cdef real slope = <real>(-1.4426950408889634 * rate), n, r, q, odd, even
    cdef FloatBits shifted32, result32
    cdef DoubleBits shifted64, result64
    if real is float:
        shifted32.value = x * slope + <float>12582912.0
        n = shifted32.value - <float>12582912.0
        if VECTOR_BYTES == 16:  # without fused operations, log 2 is taken off in two exact parts
            r = (-rate * x - n * <float>0.693359375) + n * <float>2.1219444005469057e-4
            r *= <float>1.4426950408889634
        else:
            r = fmaf(x, slope, -n)
        q = r * r
        even = <float>0.00015444892235315298 * q + <float>0.009618103242679848
        odd = <float>0.0013381312102616258 * q + <float>0.05550381001841134
        even = even * q + <float>0.2402265069591007
        odd = odd * q + <float>0.6931471805599453
        result32.value = (even * r + odd) * r + <float>1.0
        result32.bits += shifted32.bits << 23
        return <float>0.0 if x > -cutoff / rate else result32.value
    else:
        if VECTOR_BYTES == 16:
            r = decay_by_table(-rate * x)
            return 0.0 if x > -cutoff / rate else r
        shifted64.value = x * slope + 6755399441055744.0
        r = fma(x, slope, 6755399441055744.0 - shifted64.value)
        q = r * r
        odd = 4.454105125293416e-10 * q + 1.0178067259946989e-07
        even = 7.0709810833657675e-09 * q + 1.3215451619146607e-06
        odd = odd * q + 1.5252733820805852e-05
        even = even * q + 0.0001540353042479538
        odd = odd * q + 0.0013333558146423209
        even = even * q + 0.009618129107618658
        odd = odd * q + 0.05550410866482158
        even = even * q + 0.24022650695910078
        odd = odd * q + 0.6931471805599453
        result64.value = (even * r + odd) * r + 1.0
        result64.bits += shifted64.bits << 52
        return 0.0 if x > -cutoff / rate else result64.value


cdef inline double log_one_plus(double x) noexcept nogil:
    """log(1 + x) for finite x >= 0, with a small relative error also for tiny x.

    Writes 1 + x = 2^n m with m within a factor sqrt(2) of 1, and sums the series of
    log m = 2 atanh(s), s = (m - 1) / (m + 1), whose eleventh term is below 1e-16.
    """
    cdef DoubleBits widened, exponent, inverse
    widened.value = (1.0 + x) * 1.4142135623730951
    exponent.bits = widened.bits >> 52
    inverse.bits = (2046 - exponent.bits) << 52
    # Or-ing into the mantissa of 2^52 converts to double; only AVX-512 has an instruction for it.
    exponent.bits |= <uint64_t>0x433 << 52
    cdef double n = exponent.value - (4503599627370496.0 + 1023.0)
    cdef double excess = x * inverse.value + (inverse.value - 1.0)
    cdef double s = excess / (2.0 + excess)
    cdef double q = s * s
    cdef double p = q * (1.0 / 19) + 1.0 / 17
    p = p * q + 1.0 / 15
    p = p * q + 1.0 / 13
    p = p * q + 1.0 / 11
    p = p * q + 1.0 / 9
    p = p * q + 1.0 / 7
    p = p * q + 1.0 / 5
    p = p * q + 1.0 / 3
    return n * 0.6931471805599453 + 2.0 * s * (p * q + 1.0)
