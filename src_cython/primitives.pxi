# The one source of the compiled primitives; setup.py builds it once per instruction set.
# klr_fast/_primitives/__init__.py checks the arguments and is the only caller.

include "machine.pxi"
include "team.pxi"
include "elementary.pxi"
include "formulas.pxi"
include "blas.pxi"
include "products.pxi"
include "tiler.pxi"
include "tiles.pxi"
include "gram.pxi"
include "losses.pxi"
include "sweeps.pxi"
include "curvature.pxi"
