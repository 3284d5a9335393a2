"""Refuse what the working precision would round by enough to change a model's answer."""

from typing import Protocol, cast

import jax
import numpy as np

from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission
from jhmm.emissions.spread import MOST_ROUNDING, Widths
from jhmm.emissions.walking import each_family, innermost, values_of
from jhmm.models.base import Model
from jhmm.numerics import USE_FLOAT64, float_dtype, is_traced, limits


class HasWidths(Protocol):
    """A family of real values whose states can be narrow."""

    def state_widths(self) -> Widths | None: ...


def _refuse_moved(values: np.ndarray, scale: float, whose: str) -> None:
    errors = abs(values.astype(limits().dtype) - values)
    if np.any(errors > MOST_ROUNDING * scale):
        worst = np.nanargmax(errors)
        raise ValueError(
            f"The observation {values[worst]:.12g} is moved by {errors[worst]:.3g} in float32, but {whose} has a scale "
            f"of only {scale:.3g}, so the result would be that of other data. Centre the data, or {USE_FLOAT64}."
        )


def _check_regression(y: np.ndarray, intercepts: np.ndarray, scales: np.ndarray) -> None:
    """Judge one response, [n], for states [K]. Which state explains a value is not known here."""
    y, eps = y[np.isfinite(y)], float(limits().eps)
    if not y.size or not np.ptp(y):
        return
    # A state that fits its rows exactly has collapsed to the rounding of its own terms, and is reported as that.
    is_tiny = scales < 1e-5 * y.std()
    if not (is_tiny.all() and scales.max() > eps * np.sqrt(np.mean(y**2))):
        _refuse_moved(y, scales.max(), "the widest state")
    steps = np.spacing(abs(intercepts))
    for state in np.flatnonzero((steps / 2 > MOST_ROUNDING * scales) & ~(is_tiny & (scales > eps * abs(intercepts)))):
        raise ValueError(
            f"State {state} has the intercept {intercepts[state]:.6g}, so in float32 its predictions move in steps of "
            f"{steps[state]:.3g}, but its scale is only {scales[state]:.3g}. Centre the covariates and the "
            f"observations, or {USE_FLOAT64}."
        )


def _check_family(family: Emission, steps: Steps, collapsed: bool) -> None:
    inner = innermost(family)
    widths = cast(HasWidths, inner).state_widths() if hasattr(inner, "state_widths") else None
    if widths is None or (collapsed and widths.is_regression):
        return
    (centres, scales, is_regression), eps = widths, float(limits().eps)
    narrow = abs(centres) * (eps / 2 / MOST_ROUNDING) > scales
    if not (is_regression or narrow.any()):
        return
    x = np.asarray(values_of(family, steps), float).reshape(steps.num_rows, scales.shape[1])
    if is_regression:
        for feature in zip(x.T, centres.T, scales.T, strict=True):
            _check_regression(*feature)
        return
    for state, feature in np.argwhere(narrow):
        centre, scale = float(centres[state, feature]), float(scales[state, feature])
        near = x[abs(x[:, feature] - centre) < 6 * scale + eps * abs(centre), feature]
        # A state that has collapsed onto one value is as narrow as floats allow, and was rounded along with it.
        may_have_collapsed = collapsed or near.size > 1 or scale > 0.45 * eps * abs(centre)
        if near.size and not (may_have_collapsed and np.ptp(near) <= 1e-3 * eps * abs(centre)):
            _refuse_moved(near, scale, f"state {state}")


def require_fine_precision(emission: Emission, originals: Steps | None, collapsed: bool = False) -> None:
    """Refuse observations, in their own precision, whose rounding matters to a concrete emission.

    Args:
        collapsed: Whether a state is known to have collapsed, and so to be narrower than any rounding.
    """
    if originals is not None and not is_traced(emission):
        each_family(lambda family, own: _check_family(family, own, collapsed), emission, originals)


def require_held(model: Model) -> None:
    """Refuse a model from float64 that has a value which a call in float32 would turn to zero."""
    for leaf in jax.tree.leaves(model) if float_dtype() == np.float32 else ():
        if getattr(leaf, "dtype", None) == np.float64 and not is_traced(leaf):
            values = np.asarray(leaf)
            if (lost := values[(values > 0) & (values < limits().smallest_subnormal)]).size:
                raise ValueError(
                    f"The model was made in float64 and holds {lost.min():.3g}, which float32 would take for 0. "
                    f"To use it, {USE_FLOAT64}."
                )
