"""What a trainer returns."""

import enum
from typing import Any

import numpy as np
from jax import Array

from jhmm.numerics import is_traced, namespace, to_device
from jhmm.struct import Struct, describe, static


class Status(enum.IntEnum):
    """Why a fit ended."""

    CONVERGED = 0
    OUT_OF_STEPS = 1
    COLLAPSED = 2  # a state shrank onto repeated values, which gives a likelihood that means nothing
    FAILED = 3  # the objective was NaN or infinite
    UNBOUNDED = 4  # the likelihood rises as some weights run to infinity, so it has no maximum

    def __repr__(self) -> str:
        return f"Status.{self.name}"

    __str__ = __repr__


class _Statuses(np.ndarray):
    """Integers that print as names."""

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]

    def __repr__(self) -> str:
        names = np.array([status.name for status in Status])[np.asarray(self)]
        return np.array2string(names, separator=", ")

    __str__ = __repr__


class Outcome(Struct):
    """The result of a loop, which has a field `status_code`."""

    @property
    def status(self) -> Any:
        """A `Status`, or under or after a transform integers that compare with one."""
        if is_traced(codes := vars(self)["status_code"]):
            return codes
        codes = np.asarray(codes)
        return codes.view(_Statuses) if codes.ndim else Status(int(codes))

    @property
    def converged(self) -> Array:
        """Whether the status is `Status.CONVERGED`."""
        return vars(self)["status_code"] == Status.CONVERGED.value


class Fit(Outcome):
    """A trained model, and how its training went."""

    model: Any
    log_likelihood: Array  # of that very model, summed over sequences by their weights
    history: Array  # [max_steps + 1], the objective at the start and after each step, then NaN
    num_steps: Array
    status_code: Array
    num_observations: Any = None  # the steps at which anything was observed, counted by their weights
    freeze: tuple[str, ...] = static(default=())  # these three are as the trainer was given them
    tie: tuple[str | tuple[str, ...], ...] = static(default=())
    prior: dict[str, Any] | None = None  # by the path of each field
    zeros: dict[str, Array] | None = None  # by path, the entries that were on a boundary from the start
    start_objectives: Array | None = None  # `restarts`, and NaN for the starts that were not needed

    @property
    def restarts(self) -> Array:
        """The final objective of each start, or -inf if it collapsed or failed. A start's moves count towards it.

        Under or after a transform, starts that were not needed are NaN.
        """
        if self.start_objectives is None:
            return namespace(self).take_along_axis(self.history, self.num_steps[..., None], -1)
        if is_traced(self.start_objectives) or self.start_objectives.ndim > 1:
            return self.start_objectives
        objectives = np.asarray(self.start_objectives)
        return to_device(objectives[~np.isnan(objectives)])

    def __repr__(self) -> str:
        status = self.status if isinstance(self.status_code, Array | np.ndarray) else self.status_code
        fields = {"log_likelihood": self.log_likelihood, "num_steps": self.num_steps, "model": self.model}
        return describe("Fit", {"status": status} | fields)


def is_meaningless(status: Any) -> Any:
    """Return whether a fit with this status, or these codes, has a likelihood that cannot be compared."""
    return (status == Status.COLLAPSED.value) | (status == Status.FAILED.value)
