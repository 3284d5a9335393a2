"""What a trainer returns."""

import enum
from typing import Any

import numpy as np
from jax import Array

from jhmm.numerics import is_traced, namespace, to_device
from jhmm.struct import Struct, Tree, describe, static


class Status(enum.IntEnum):
    """Why training ended.

    Attributes:
        CONVERGED: The gain per observation and step fell below `tol`.
        OUT_OF_STEPS: `max_steps` were taken first.
        COLLAPSED: A state shrank onto repeated values or a few rows. The likelihood then has no maximum, and its value
            cannot be compared with that of other fits.
        FAILED: The objective became NaN or infinite, or EM lowered it. The model is the last one before that.
        UNBOUNDED: The likelihood rises as some weights on covariates run to infinity, as when one group never has an
            outcome or never makes a move. The likelihood and the other estimates can be used. A `priors.Normal` on the
            weights keeps them finite.
    """

    CONVERGED = 0
    OUT_OF_STEPS = 1
    COLLAPSED = 2
    FAILED = 3
    UNBOUNDED = 4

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
        """Why training ended, as a `Status`. Under or after `jit` or `vmap`, it is integers that compare with one."""
        if is_traced(codes := vars(self)["status_code"]):
            return codes
        codes = np.asarray(codes)
        return codes.view(_Statuses) if codes.ndim else Status(int(codes))

    @property
    def converged(self) -> Array:
        """Whether the status is `Status.CONVERGED`."""
        return vars(self)["status_code"] == Status.CONVERGED.value


class Fit(Outcome):
    """A trained model, and how its training went. `.status` says why it ended, and `.converged` whether it converged.

    Attributes:
        model: The trained model.
        log_likelihood: That model's log-likelihood of the data, summed over sequences by their weights.
        history: The objective at the start and after each step, [max_steps + 1], padded with NaN. It includes the
            log density of any prior.
        num_steps: The number of steps taken.
        num_observations: The number of steps of the data at which anything was observed, counted by their weights.
        freeze: The paths that training kept fixed.
        tie: The ties that it kept.
        prior: Its priors, by the path of each field.
    """

    model: Any
    log_likelihood: Array
    history: Array
    num_steps: Array
    status_code: Array
    num_observations: Any = None
    freeze: tuple[str, ...] = static(default=())
    tie: tuple[str | tuple[str, ...], ...] = static(default=())
    prior: dict[str, Any] | None = None
    zeros: dict[str, Array] | None = None  # by path, the entries that were on a boundary from the start
    start_objectives: Array | None = None  # `restarts`, and NaN for the starts that were not needed

    @property
    def restarts(self) -> Array:
        """The final objective of each start of `fit`, or -inf for one that collapsed or failed.

        A start is credited with what later merges and splits of its states gained. Under or after `jit` or `vmap`, the
        array has a fixed size, with NaN for the starts that were not needed.
        """
        if self.start_objectives is None:
            return namespace(self).take_along_axis(self.history, self.num_steps[..., None], -1)
        if is_traced(self.start_objectives) or self.start_objectives.ndim > 1:
            return self.start_objectives
        objectives = np.asarray(self.start_objectives)
        return to_device(objectives[~np.isnan(objectives)])

    def one_model(self) -> Tree:
        """Return `.model`, for the functions that take a fit in its place."""
        return self.model

    def __repr__(self) -> str:
        status = self.status if isinstance(self.status_code, Array | np.ndarray) else self.status_code
        fields = {"log_likelihood": self.log_likelihood, "num_steps": self.num_steps, "model": self.model}
        return describe("Fit", {"status": status} | fields)


def is_meaningless(status: Any) -> Any:
    """Return whether a fit with this status, or these codes, has a likelihood that cannot be compared."""
    return (status == Status.COLLAPSED.value) | (status == Status.FAILED.value)
