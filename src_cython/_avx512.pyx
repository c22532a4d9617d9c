include "primitives.pxi"
