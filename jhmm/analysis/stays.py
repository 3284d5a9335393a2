"""How long a state lasts."""

from typing import Any

from jhmm.models.base import Model, Trained, as_generative, model_in


def dwell_times(model: Model | Trained, covariates: Any = None) -> Any:
    """Return the expected number of steps that a stay in each state lasts, [K]. It is inf for a state never left.

    In continuous time it is in the unit of the times.

    Several chains give a tuple, a `DBN` a dict of its linking variables, an `HMMMixture` [C, K], and a `MarkovChain`
    the runs of each symbol. Where a move depends on more than the state left, it is the mean over the long run,
    and NaN for a state that has no part in that.

    Args:
        covariates: Where moves depend on some: one row [P] at which they are held, or rows [T, P] for [T, K].

    >>> import jhmm
    >>> jhmm.dwell_times(jhmm.HMM([1, 0], [[0.75, 0.25], [0, 1]], jhmm.emissions.Poisson([1, 5]))).tolist()
    [4.0, inf]
    """
    return as_generative(model_in(model), "A {} has no probabilities of moving, so it has no dwell times.").dwell_times(
        covariates
    )
