"""Choosing the number of states."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jhmm.data.arrays import to_float
from jhmm.engine import Packed
from jhmm.learning.criteria import criterion_of
from jhmm.learning.fitting import fit_checked, read_fit, rehearse_fit
from jhmm.learning.floors import no_floors
from jhmm.learning.outcome import Fit, Status
from jhmm.learning.setup import total_log_likelihood
from jhmm.learning.starts import read_sizes
from jhmm.numerics import to_device
from jhmm.parameters.checks import read_count
from jhmm.parameters.prior_reading import read_priors, takes_pseudo_counts
from jhmm.struct import Struct, static

FOLD_PSEUDO_COUNT = 0.01  # or one unseen symbol or move would make a held-out score infinite for every K


class Selection(Struct):
    """The outcome of `select`."""

    num_states: Any = static()  # a number, or for several chains a tuple
    candidates: tuple[Any, ...] = static()
    scores: Array  # one for each candidate; lower is better, and a fit that failed scores inf
    fit: Fit  # the chosen model, on all the data


def _training_sets(key: Array, packed: Packed, num_folds: int) -> Iterator[Packed]:
    """Yield the data with one fold hidden: some sequences, or a stretch of the only one. All have one shape."""
    weights = np.ones(len(packed.lengths)) if packed.weights is None else np.asarray(packed.weights)
    used = np.flatnonzero((weights > 0) & (np.asarray(packed.lengths) > 0))
    if len(used) > 1:
        for fold in np.array_split(np.asarray(jax.random.permutation(key, used)), min(num_folds, len(used))):
            yield packed.replace(weights=to_float(np.where(np.isin(np.arange(len(weights)), fold), 0, weights)))
        return
    packed = packed.on_host()
    positions, rows = np.arange(packed.num_rows) - packed.offsets[used[0]], packed.rows()
    for start, stop in itertools.pairwise(np.linspace(0, packed.lengths[used[0]], num_folds + 1).astype(int)):
        hidden = (positions >= start) & (positions < stop)
        left = jax.tree.map(
            lambda values, blank, hidden=hidden: np.where(hidden, blank, values.T).T, rows, rows.blanks()
        )
        yield packed.with_rows(
            left.replace(covariates=rows.covariates, lags=rows.lags, times=rows.times, intervals=rows.intervals)
        )


def _compares(fit: Fit) -> bool:
    """Return whether its likelihood means something: it did not fail, or collapse in a family that has no floor."""
    return fit.status != Status.FAILED and (fit.status != Status.COLLAPSED or bool(no_floors(fit.model)))


def select(
    key: Array,
    family: Any,
    data: Any,
    num_states: Iterable[Any] = range(1, 6),
    criterion: str = "bic",
    *,
    num_folds: int = 5,
    count: str = "steps",
    **options: Any,
) -> Selection:
    """Fit each candidate number of states, and choose one. It takes the options of `fit`.

    Args:
        criterion: `"aic"`, `"bic"`, or `"cv"` for the negative log-probability of held-out data given the
            rest, summed over folds. A fold is a set of sequences, or a contiguous block of a single one.
            Without a `prior`, folds are fitted with a pseudo-count of 0.01.
        num_folds: The number of folds, at most one a sequence.
        count: What the BIC counts, `"steps"` or `"sequences"`.
    """
    if criterion not in ("cv", "aic", "bic"):
        raise ValueError(f"criterion is {criterion!r}, but must be 'cv', 'aic' or 'bic'.")
    if count not in ("steps", "sequences"):
        raise ValueError(f"count is {count!r}, but must be 'steps' or 'sequences'.")
    candidates = tuple(map(read_sizes, num_states)) if isinstance(num_states, Iterable) else ()
    if not candidates:
        raise ValueError(f"num_states is {num_states!r}, but must list the candidates, as range(1, 6) does.")
    num_folds = read_count(num_folds, "num_folds", least=2)
    jobs = {k: read_fit(family, data, k, **options) for k in candidates}  # refuses before any work

    def cross_validate(k: int) -> float:
        blueprint, batch, plan = jobs[k]
        has_tables = takes_pseudo_counts(blueprint.model)
        if has_tables and not plan.rules.priors:
            plan = plan.replace(rules=plan.rules.replace(priors=read_priors(blueprint.model, FOLD_PSEUDO_COUNT)))
        total = 0.0
        for training in _training_sets(key, batch.packed, num_folds):
            fit = fit_checked(key, blueprint, batch.replace(packed=training), plan)
            held_out = float(total_log_likelihood(fit.model, batch.packed)) - float(fit.log_likelihood)
            total += -held_out if _compares(fit) else np.inf
        return total

    for job in jobs.values() if criterion != "cv" else ():
        rehearse_fit(key, *job)
    fits = {} if criterion == "cv" else {k: fit_checked(key, *jobs[k]) for k in candidates}

    def score(k: int) -> float:
        if criterion == "cv":
            return cross_validate(k)
        counted = None if count == "steps" else jobs[k][1]
        return float(criterion_of(criterion, fits[k], counted, count=count)) if _compares(fits[k]) else np.inf

    scores = np.array([score(k) for k in candidates])
    best = min(zip(scores, candidates, strict=True))[1]
    chosen = fits[best] if fits else fit_checked(key, *jobs[best])
    return Selection(best, candidates, to_device(to_float(scores)), chosen)
