"""Refuse observations that the working precision moves by a good part of a state's own spread."""

from typing import Protocol, cast

import numpy as np

from jhmm.data.containers import Batch, Steps
from jhmm.data.originals import originals
from jhmm.emissions.base import Emission
from jhmm.emissions.spread import MOST_ROUNDING
from jhmm.emissions.walking import each_family, values_of
from jhmm.emissions.wrapper import Wrapper
from jhmm.models.base import Model
from jhmm.numerics import is_traced, limits
from jhmm.parameters.checks import USE_FLOAT64


class HasScales(Protocol):
    """A family of real values that can be narrow."""

    def centres_and_scales(self) -> tuple[np.ndarray | None, np.ndarray] | None:
        """Return each state's centre and standard deviation, [K, D], in NumPy. A regression has no centres."""


def _refuse(values: np.ndarray, scale: float, whose: str) -> None:
    errors = abs(values.astype(limits().dtype) - values)
    if np.any(errors > MOST_ROUNDING * scale):
        worst = np.nanargmax(errors)
        raise ValueError(
            f"The observation {values[worst]:.12g} is moved by {errors[worst]:.3g} in float32, but {whose} has a scale "
            f"of only {scale:.3g}, so the result would be that of other data. Centre the data, or {USE_FLOAT64}."
        )


def _check_family(family: Emission, steps: Steps, regressions: bool) -> None:
    inner = family
    while isinstance(inner, Wrapper):
        inner = inner.inner
    found = cast(HasScales, inner).centres_and_scales() if hasattr(inner, "centres_and_scales") else None
    if found is None:
        return
    (centres, scales), eps = found, float(limits().eps)
    narrow = np.array(regressions) if centres is None else abs(centres) * (eps / 2 / MOST_ROUNDING) > scales
    if not narrow.any():
        return
    x = np.asarray(values_of(family, steps), float).reshape(steps.num_rows, -1)
    if centres is None:  # which state explains a value is not known here, so only the widest counts
        for column, scale in zip(x.T, scales.max(0), strict=True):
            _refuse(column, scale, "the widest state")
        return
    for state, feature in np.argwhere(narrow):
        centre, scale = float(centres[state, feature]), float(scales[state, feature])
        near = x[abs(x[:, feature] - centre) < 6 * scale + eps * abs(centre), feature]
        # A state that has collapsed onto one value is as narrow as floats allow, and that value was rounded with it.
        if not (scale > 0.9 * eps * abs(centre) and (near.size == 0 or np.ptp(near) < 1e-3 * scale)):
            _refuse(near, scale, f"state {state}")


def require_fine_precision(model: Model, batch: object, regressions: bool = True) -> None:
    """Refuse prepared data whose rounding matters to a concrete model.

    Args:
        regressions: Whether to judge those too. One that has collapsed is narrower than any rounding.
    """
    steps = originals.get(batch) if isinstance(batch, Batch) else None
    if steps is not None and not is_traced(observer := model.observer):
        each_family(lambda family, own: _check_family(family, own, regressions), observer, steps)
