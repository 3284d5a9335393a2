"""Conversion to and from hmmlearn, and a scikit-learn estimator. Each library is imported only when it is used."""

import importlib
from typing import TYPE_CHECKING, Any

from jhmm.interop.conversion import from_hmmlearn, to_hmmlearn

if TYPE_CHECKING:
    from jhmm.interop.estimator import HMMEstimator

__all__ = ["HMMEstimator", "from_hmmlearn", "to_hmmlearn"]


def __getattr__(name: str) -> Any:
    if name == "HMMEstimator":  # its base class is scikit-learn's
        return importlib.import_module("jhmm.interop.estimator").HMMEstimator
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
