"""Which instruction sets the processor and the operating system support."""

cdef extern from *:
    """
    /* setup.py sets KLR_X86 if it builds the AVX2 and AVX-512 modules. */
    #if KLR_X86 && defined(_MSC_VER)
    #include <intrin.h>
    static int klr_has(int leaf, int word, unsigned bits, unsigned state) {
        int info[4];
        __cpuid(info, 0);
        if (info[0] < leaf) return 0;
        __cpuid(info, 1);
        if (!(info[2] & (1 << 27)) || (_xgetbv(0) & state) != state) return 0;
        __cpuidex(info, leaf, 0);
        return ((unsigned)info[word] & bits) == bits;
    }
    #define KLR_AVX2 (klr_has(1, 2, 1u << 12, 0x6) && klr_has(7, 1, 0x128u, 0x6))
    #define KLR_AVX512 klr_has(7, 1, 0xD0030000u, 0xE6)
    #elif KLR_X86
    #define KLR_AVX2 (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    #define KLR_AVX512 (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") \\
        && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw"))
    #else
    #define KLR_AVX2 0
    #define KLR_AVX512 0
    #endif
    """
    bint KLR_AVX2
    bint KLR_AVX512


def instruction_sets():
    """Return the names of the builds that can run here, fastest first."""
    usable = {"avx512": KLR_AVX2 and KLR_AVX512, "avx2": KLR_AVX2, "baseline": True}
    return [name for name in usable if usable[name]]
