"""The stored format of an estimator: writing it, checking it, and migrating older ones.

A state is a dict of built-in values, arrays and the user's own objects:

- "parameters": the constructor's arguments.
- "fitted": those of `FITTED` that the estimator has.
- "model": the fields of its `Model`, or None. The kernel is a dict of `_KERNEL`, in which a
  composite's operands are resolved objects of `klr_fast.kernels`. The centres are kept in the
  narrowest type that holds them exactly, with "dtype" to restore.
- "other": what others have put on the estimator, such as scikit-learn's metadata requests.
"""

from dataclasses import fields
from typing import Any

import numpy as np
from scipy import sparse

from klr_fast._estimators.kernel_choice import KernelChoice
from klr_fast._estimators.model import Model
from klr_fast._kernels.features import Features
from klr_fast._slicing import CHUNK_ENTRIES, count_rows, spans
from klr_fast._typing import Array

#: The version of the state. Raise it with any change to that, and migrate older ones in `unpack`.
FORMAT_VERSION = 2

#: The fitted attributes that are stored beside the model. Every fitted estimator has the first.
ALWAYS_FITTED = ("n_iter_", "objective_", "dual_gap_", "history_", "fit_info_")
FITTED = (
    *ALWAYS_FITTED,
    *("n_features_in_", "feature_names_in_", "classes_", "class_weight_"),
    *("C_", "alpha_", "best_params_", "best_score_", "best_index_", "best_estimator_"),
    *("cv_results_", "n_splits_"),
)
#: The keys of `fit_info_`.
FIT_INFO = ("status", "route", "precision", "kernel_products", "planned_memory", "diagonal_shift")

#: The fields of a `KernelChoice` that are stored.
_KERNEL = ("source", "params", "rowwise", "objects")
_NARROW_TYPES = ("u1", "i1", "i2", "u2", "f4", "i4")


def _narrowest(values: Array) -> Array:
    """Return float64 values in the narrowest type that holds each of them exactly."""
    parts = [values[some] for some in spans(len(values), CHUNK_ENTRIES / values[:1].size)]
    with np.errstate(over="ignore", invalid="ignore"):
        for dtype in _NARROW_TYPES:
            if all(np.array_equal(part.astype(dtype), part) for part in parts):
                return values.astype(dtype)
    return values


def _pack_model(model: Model) -> dict[str, Any]:
    state = {field.name: getattr(model, field.name) for field in fields(Model)[1:]}
    state["kernel"] = {name: getattr(model.choice, name) for name in _KERNEL}
    state["dtype"], centres = None, model.centres
    if not model.choice.objects and centres.dtype == np.float64 and centres.size:
        state["dtype"] = "float64"
        if sparse.issparse(centres):
            parts = _narrowest(centres.data), centres.indices, centres.indptr
            state["centres"] = sparse.csr_array(parts, centres.shape)
        else:
            state["centres"] = _narrowest(centres)
    return state


def pack(attributes: dict[str, Any], parameters: list[str]) -> dict[str, Any]:
    """Return the state of an estimator with these attributes and these names of parameters."""
    rest = dict(attributes)
    model = rest.pop("_model", None)
    return {
        "_format_version": FORMAT_VERSION,
        "parameters": {name: rest.pop(name) for name in parameters if name in rest},
        "fitted": {name: rest.pop(name) for name in FITTED if name in rest},
        "model": model and _pack_model(model),
        "other": rest,
    }


def _damaged(cause: str) -> ValueError:
    return ValueError(f"This stored model is damaged: {cause}.")


def _require(state: Any, names: Any, part: str) -> None:
    if missing := [name for name in names if not isinstance(state, dict) or name not in state]:
        raise _damaged(f"its {part} lacks {', '.join(missing)}")


def _unpack_model(state: Any) -> Model:
    _require(state, ["dtype", "kernel", *(field.name for field in fields(Model)[1:])], "model")
    _require(state["kernel"], _KERNEL, "kernel")
    values = dict(state)
    values["choice"] = KernelChoice(**values.pop("kernel"))
    if dtype := values.pop("dtype"):
        values["centres"] = values["centres"].astype(dtype, copy=False)
    return Model(**values)


def _migrate_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes for a state that was the estimator's `__dict__`."""
    old = (
        "X_fit_",
        "dual_coef_",
        "intercept_",
        "gamma_",
        "_recipe",
        "_support",
        "_coef",
        "_rounds",
    )
    attributes = {name: value for name, value in state.items() if name not in old}
    if not {"X_fit_", "dual_coef_"} & state.keys():
        return attributes
    _require(state, ["X_fit_", "dual_coef_", "intercept_", "_recipe", "_support"], "state")
    choice, centres, support = KernelChoice(*state["_recipe"]), state["X_fit_"], state["_support"]
    _require(state, ["_coef"] * (choice.kernel.linear), "state")
    coef, is_ridge = state["dual_coef_"], not {"classes_", "class_weight_"} & state.keys()
    if choice.kernel.pairwise:
        support = centres[:, 0]
    elif support is None and not np.isscalar(state.get("n_components")):
        support = np.zeros(0, np.intp)  # only the positions of chosen landmarks went unrecorded
    model = Model(
        choice,
        np.atleast_2d(coef.T) if is_ridge else coef,
        centres,
        np.atleast_1d(state["intercept_"]),
        support,
        np.atleast_2d(state["_coef"]) if choice.kernel.linear else None,
        is_ridge and coef.ndim == 1,
        state.get("_rounds", True),
    )
    return attributes | {"_model": model, "fit_info_": dict.fromkeys(FIT_INFO)}


def _check_kernel(choice: KernelChoice, n_features: Any) -> None:
    """Refuse a kernel unless resolving it again succeeds and changes nothing."""
    try:
        kernel = choice.resolved
        again = kernel and kernel._resolve(Features(n_features, None, lambda columns: 1.0))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _damaged(f"its kernel is not valid ({error!r})") from error
    if again != kernel:
        raise _damaged(f"its kernel {kernel!r} has parameters that no fit has resolved")


def _check(model: Model, attributes: dict[str, Any]) -> None:
    """Refuse parts that do not agree, since the compiled loops would read beyond their ends."""
    _require(
        attributes, [*ALWAYS_FITTED, *["n_features_in_"] * (not model.choice.objects)], "state"
    )
    if "class_weight_" in attributes:
        _require(attributes, ["classes_"], "state")
    k, m, d = np.size(model.intercept), count_rows(model.centres), attributes.get("n_features_in_")
    _check_kernel(model.choice, d)
    precomputed = model.choice.kernel.pairwise
    shapes: dict[str, tuple[Any, tuple[Any, ...]]] = {
        "intercept_": (model.intercept, (k,)),
        "dual_coef_": (model.coef, (k, m)),
    }
    if not model.choice.objects:
        shapes["X_fit_"] = model.centres, (m, 1 if precomputed else d)
    if model.support is not None and len(model.support):
        shapes["support_"] = model.support, (m,)
    if model.choice.kernel.linear:
        shapes["coef_"] = model.weights, (k, d)
    for name, length in [("classes_", max(k, 2)), ("feature_names_in_", d)]:
        if name in attributes:
            shapes[name] = attributes[name], (length,)
    for name, (array, shape) in shapes.items():
        if (found := getattr(array, "shape", None)) != shape:
            raise _damaged(
                f"{name} has shape {found}, which does not agree with {k} scores, {m} centres in "
                f"X_fit_ and {d} features"
            )
    if precomputed and not 0 <= model.centres.min() <= model.centres.max() < d:
        raise _damaged(f"X_fit_ holds positions beyond the {d} training rows")


def unpack(state: Any) -> dict[str, Any]:
    """Return an estimator's attributes from its state in any released format."""
    version = state.get("_format_version") if isinstance(state, dict) else None
    if not isinstance(version, int) or version < 1:
        raise ValueError(
            "This stored model has no format version, so it is damaged or was not written by a "
            "released klr_fast. Fit it again."
        )
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This model is stored in format {version}, but this klr_fast reads up to format "
            f"{FORMAT_VERSION}. Upgrade klr_fast."
        )
    state = {name: value for name, value in state.items() if name != "_format_version"}
    if version == 1:
        attributes = _migrate_format_1(state)
    else:
        _require(state, ["parameters", "fitted", "model", "other"], "state")
        attributes = state["other"] | state["parameters"] | state["fitted"]
        if state["model"] is not None:
            attributes["_model"] = _unpack_model(state["model"])
    if "_model" in attributes:
        _check(attributes["_model"], attributes)
    return attributes
