"""Declare the parameters of a part. Its checks, sizes, constraints, counts and names all follow from that."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jhmm.data.levels import Numbers
from jhmm.parameters import checks
from jhmm.parameters.constraints import Constraint, Covariance, Positive, Probability, Real, Simplex
from jhmm.parameters.normal_priors import NormalInverseGamma
from jhmm.parameters.priors import Prior, PseudoCounts


class Kind(NamedTuple):
    """A range of values: how they are checked, how they are moved, and which conjugate prior they take."""

    read: Callable[[Any, str, str | None], Numbers]
    constraint: type[Constraint]
    start: float
    prior: type[Prior] | None = None


KINDS = {
    "real": Kind(checks.read_real, Real, 0.5),
    "location": Kind(checks.read_real, Real, 0.0, NormalInverseGamma),
    "positive": Kind(checks.read_positive, Positive, 0.5),
    "scale": Kind(checks.read_positive, Positive, 1.0, NormalInverseGamma),
    "nonnegative": Kind(checks.read_nonnegative, Positive, 1.0),
    "probability": Kind(checks.read_chances, Probability, 0.5, PseudoCounts),
    "distribution": Kind(checks.read_probabilities, Simplex, 1.0, PseudoCounts),
    "covariance": Kind(checks.read_covariances, Covariance, 1.0),
    "log weight": Kind(checks.read_log_weights, Real, 0.0),
}


class Declared(NamedTuple):
    """What `parameter` says of a field."""

    name: str  # of its kind
    kind: Kind
    axes: tuple[str, ...] | None
    tied: bool

    def axes_of(self, num_axes: int) -> tuple[str, ...]:
        """Return the names of the axes of a value that has so many, or none if they are not declared."""
        return tuple(axis.removesuffix("?") for axis in self.axes or ())[:num_axes]

    @property
    def has_fixed_rank(self) -> bool:
        """Whether its number of axes is always the same."""
        return self.axes is not None and not any(axis.endswith("?") for axis in self.axes)

    def read(self, value: object, name: str) -> Numbers:
        """Check a user's value, but do not cast it yet."""
        if self.axes is None or self.has_fixed_rank:
            return self.kind.read(value, name, None if self.axes is None else ", ".join(self.axes))
        values, most = self.kind.read(value, name, None), len(self.axes)
        if values.ndim not in (most - 1, most) or not values.size:
            forms = " or ".join(f"[{', '.join(self.axes_of(count))}]" for count in (most - 1, most))
            raise ValueError(f"{name} has shape {values.shape}, but must be {forms}.")
        return values

    def placeholder(self, sizes: Mapping[str, int]) -> np.ndarray:
        """Return a valid value, given the size of each axis. An optional axis of size 1 is left out."""
        axes = [axis for axis in self.axes or () if not axis.endswith("?") or sizes[axis[:-1]] > 1]
        values = np.full([sizes[axis.removesuffix("?")] for axis in axes], self.kind.start, float)
        if issubclass(self.kind.constraint, Simplex):
            return values / values.sum(-1, keepdims=True)
        return values * np.eye(values.shape[-1]) if issubclass(self.kind.constraint, Covariance) else values


def parameter(
    kind: str,
    start: float | None = None,
    *,
    axes: str | None = "K D?",
    prior: type[Prior] | None = None,
    tied: bool = False,
    constraint: type[Constraint] | None = None,
    **options: Any,
) -> Any:
    """Declare a field of your own family, transition or model as a parameter to learn.

    The constructor's checks, training, freezing, ties, priors and standard errors all follow from the declaration.

    Args:
        kind: The range of its values: `"real"`, `"positive"`, `"nonnegative"`, `"probability"`, `"distribution"`
            (summing to 1 along the last axis), `"covariance"`, or `"log weight"` (real, or -inf). `"location"` is a
            real and `"scale"` a positive number in the units of the data, which `fit` starts at a cluster's mean and
            standard deviation.
        start: The value at which `fit` starts a field of any other kind.
        axes: A name for each axis, separated by spaces: K for states, D for features, P for covariates, V for symbols,
            or any other. Axes of one name must have one size. A last name that ends in `?` marks an optional axis.
        prior: The class of conjugate prior that the field takes. Every field also takes `jhmm.priors.Normal`.
        tied: Make it the same in all states whenever the part's own field `tied` is true.
        constraint: A map from unconstrained numbers to its values, in place of the one for its kind.
        options: Passed to `dataclasses.field`, such as a `default`.

    >>> import jax, jhmm
    >>> class Shift(jhmm.transitions.Transition):
    ...     chances: jax.Array = jhmm.parameter("probability", axes="K")
    ...     def operator(self): ...
    >>> Shift([0.1, 0.2]).num_states
    2
    """
    if kind not in KINDS:
        raise ValueError(f"kind is {kind!r}, but must be one of {list(KINDS)}.")
    if isinstance(start, str):
        raise ValueError(f"start is {start!r}, but must be a number; name the axes with axes=.")
    usual = KINDS[kind]
    own = Kind(
        usual.read, constraint or usual.constraint, usual.start if start is None else start, prior or usual.prior
    )
    declared = Declared(kind, own, None if axes is None else tuple(axes.split()), tied)
    return dataclasses.field(metadata={"declared": declared}, **options)
