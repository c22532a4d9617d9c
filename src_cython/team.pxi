# The OpenMP runtime, and the settings that each thread of a team must make for itself.

cdef extern from *:
    """
    #ifdef _OPENMP
    #include <omp.h>
    #define KLR_OPENMP _OPENMP
    #else
    #define KLR_OPENMP 0
    #define omp_get_max_threads() 1
    #define omp_get_num_procs() 1
    #endif

    #ifdef __linux__
    #include <sched.h>
    #define KLR_SET_AFFINITY(size, mask) sched_setaffinity(0, size, (const cpu_set_t*)(mask))
    #else
    #define KLR_SET_AFFINITY(size, mask) ((void)(mask))
    #endif
    """
    enum:
        KLR_OPENMP
    int omp_get_max_threads() noexcept nogil
    int omp_get_num_procs() noexcept nogil
    void set_affinity "KLR_SET_AFFINITY" (size_t size, const void* mask) noexcept nogil

from cython.parallel cimport prange, threadid

ctypedef void (*limit_setter)(int) noexcept nogil


def openmp_version():
    """Return the OpenMP release date (yyyymm) of this build, or 0 if it has none."""
    return KLR_OPENMP


def max_threads():
    """Return the OpenMP limit of the calling thread."""
    return omp_get_max_threads()


def n_processors():
    """Return how many processors the OpenMP runtime knows of."""
    return omp_get_num_procs()


def prepare_team(const size_t[::1] setters, const size_t[::1] mask, int first, int n_threads):
    """Have a team's threads, from number `first` on, limit their BLAS and set their affinity.

    Each calls the C functions at the addresses `setters` with 1. An empty `mask` is not applied.
    """
    cdef int _member
    cdef Py_ssize_t i
    for _member in prange(n_threads, nogil=True, schedule="static", num_threads=n_threads):
        if threadid() >= first:
            for i in range(setters.shape[0]):
                (<limit_setter>setters[i])(1)
            if mask.shape[0]:
                set_affinity(mask.shape[0] * sizeof(size_t), &mask[0])
