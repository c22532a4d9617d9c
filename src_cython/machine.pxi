# What depends on the compiler: the vector width, and per-thread scratch space.

from libc.stdlib cimport free, malloc

cdef extern from *:
    """
    #if defined(__AVX512F__)
    #define VECTOR_BYTES 64
    #elif defined(__AVX2__)
    #define VECTOR_BYTES 32
    #else
    #define VECTOR_BYTES 16
    #endif

    /* Four rows of accumulators fill half of the vector registers: 32 with AVX-512 and on ARM,
       otherwise 16. */
    #if defined(__AVX512F__) || defined(__aarch64__)
    #define STRIP_BYTES (4 * VECTOR_BYTES)
    #else
    #define STRIP_BYTES (2 * VECTOR_BYTES)
    #endif

    #if defined(__GNUC__) || defined(__clang__)
    #define KLR_PREFETCH(address) __builtin_prefetch((const void*)(address))
    #define KLR_VOID_MERGED __attribute__((always_inline)) void
    #define KLR_VOID_APART __attribute__((noinline)) void
    #else
    #define KLR_PREFETCH(address) ((void)(address))
    #define KLR_VOID_MERGED void
    #define KLR_VOID_APART __declspec(noinline) void
    #endif
    """
    # Return types that say where a function goes. One that works on its caller's registers must
    # be inlined, and one that needs all registers must not.
    ctypedef void void_merged "KLR_VOID_MERGED"
    ctypedef void void_apart "KLR_VOID_APART"
    void prefetch "KLR_PREFETCH" (size_t address) noexcept nogil
    enum:
        VECTOR_BYTES
        STRIP_BYTES

ctypedef fused real:
    float
    double

cdef enum:
    # Side of a tile of kernel values. BLAS nears its peak from here on, and it still fits in L2.
    TILE = 256
    # Rows per product with a few coefficient vectors: few enough to stay in the nearest caches
    # between the two products of a sweep.
    ROWS = 32
    CACHE_LINE = 64
    PAGE = 4096


cdef inline Py_ssize_t share(Py_ssize_t n, int part, int n_parts) noexcept nogil:
    """Where part number `part` of n rows starts, on a boundary of ROWS."""
    return min(n, (n + ROWS - 1) // ROWS * part // n_parts * ROWS)


cdef class Scratch:
    """Uninitialised memory for each part of a parallel loop, on cache lines of its own.

    A page lies between the parts, or a core's prefetcher would take lines that another is writing.
    """

    cdef char* memory
    cdef Py_ssize_t stride

    def __cinit__(self, int n_parts, Py_ssize_t n_bytes):
        self.stride = (n_bytes // CACHE_LINE + 1) * CACHE_LINE + PAGE
        self.memory = <char*>malloc(n_parts * self.stride + CACHE_LINE)
        if self.memory == NULL:
            raise MemoryError(f"Cannot allocate {n_parts * self.stride} bytes of scratch space.")

    def __dealloc__(self):
        free(self.memory)

    cdef inline void* of(self, int part) noexcept nogil:
        return self.memory + (CACHE_LINE - <size_t>self.memory % CACHE_LINE) + part * self.stride
