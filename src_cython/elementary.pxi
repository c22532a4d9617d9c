# exp and log without branches or calls, so that the loops around them vectorise.

from libc.stdint cimport uint32_t, uint64_t

cdef union DoubleBits:
    double value
    uint64_t bits

cdef union FloatBits:
    float value
    uint32_t bits

cdef enum:
    N_POWERS = 2048

cdef double POWERS[N_POWERS]
POWERS[:] = [2.0 ** (i / <double>N_POWERS) for i in range(N_POWERS)]


cdef inline double decay_by_table(double x) noexcept nogil:
    """exp(x) as 2^(n / N_POWERS) times a cubic. With two lanes, a lookup beats eight terms."""
    cdef DoubleBits shifted, result
    shifted.value = x * (N_POWERS * 1.4426950408889634) + 6755399441055744.0
    cdef double n = shifted.value - 6755399441055744.0
    cdef double r = x - n * (0.6931471803691238 / N_POWERS)
    r -= n * (1.9082149292705877e-10 / N_POWERS)
    cdef double power = POWERS[shifted.bits & (N_POWERS - 1)]
    result.value = power + power * (r + r * r * (0.5 + r * (1.0 / 6)))
    result.bits += (shifted.bits // N_POWERS) << 52
    return result.value


cdef inline real decay(real x, real cutoff) noexcept nogil:
    """exp(x) for x <= 0, and 0 below `cutoff`, which must keep the result a normal number.

    Writes x = n log 2 + r with |r| <= log(2) / 2. Adding 1.5 * 2^(mantissa bits) rounds n into the
    low bits of a float, from where a shift makes it an exponent. The polynomials interpolate
    (exp(r) - 1 - r) / r^2 at Chebyshev points; their errors are 8e-9 and 2e-17. Odd and even
    terms run side by side, since one long chain would leave the processor waiting.
    """
    cdef real n, r, q, odd, even
    cdef FloatBits shifted32, result32
    cdef DoubleBits shifted64, result64
    if real is float:
        shifted32.value = x * <float>1.4426950408889634 + <float>12582912.0
        n = shifted32.value - <float>12582912.0
        r = x - n * <float>0.693359375
        r = r + n * <float>2.1219444005469057e-4
        q = r * r
        odd = <float>0.008363179052722578 * q + <float>0.16666576989698775
        even = <float>0.0013926183587713494 * q + <float>0.041666554617204574
        even = even * q + <float>0.5
        result32.value = ((odd * r + even) * q + r) + <float>1.0
        result32.bits += shifted32.bits << 23
        return <float>0.0 if x < cutoff else result32.value
    else:
        if VECTOR_BYTES == 16:
            r = decay_by_table(x)
            return 0.0 if x < cutoff else r
        shifted64.value = x * 1.4426950408889634 + 6755399441055744.0
        n = shifted64.value - 6755399441055744.0
        r = x - n * 0.6931471803691238
        r = r - n * 1.9082149292705877e-10
        q = r * r
        odd = 2.510038549551032e-08 * q + 2.7557268459997064e-06
        even = 2.7620088445409746e-07 * q + 2.4801521295954376e-05
        odd = odd * q + 0.00019841269863053618
        even = even * q + 0.0013888888917213717
        odd = odd * q + 0.008333333333330062
        even = even * q + 0.04166666666662413
        odd = odd * q + 0.16666666666666669
        even = even * q + 0.5000000000000001
        result64.value = ((odd * r + even) * q + r) + 1.0
        result64.bits += shifted64.bits << 52
        return 0.0 if x < cutoff else result64.value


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
