"""All that a forecast needs of the data: the distribution of the states ahead, and the last observations."""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm import control
from jhmm.chain.semirings import LOG
from jhmm.data.containers import Steps, observed_rows
from jhmm.data.lags import GAP
from jhmm.data.times import Intervals
from jhmm.emissions.base import UndefinedError
from jhmm.emissions.predictive import Components, components_of, map_components
from jhmm.engine import Packed, compiled
from jhmm.inference.prediction import lags_after, log_predicted
from jhmm.inference.queries import run_filter
from jhmm.models.base import Model
from jhmm.models.timing import last_moments
from jhmm.numerics import float_dtype, is_traced
from jhmm.parameters.linear import covariate_readers
from jhmm.struct import Struct, Tree, static
from jhmm.transitions.base import by_column
from jhmm.transitions.continuous import without_exact


class Outlook(Struct):
    """The steps after one sequence, or with a leading axis [N] those after many.

    An autoregression whose data end in a gap goes on from its last observation, so it has more than H steps here.
    """

    log_probs: Array  # [steps, S], of the inner states
    given: Steps  # [steps, ...], their covariates and times
    lags: Tree  # [p, D], of the first of them, for each channel that looks back
    skipped: Array | None  # how many of them the gap takes
    horizon: int = static()
    has_local_states: bool = static()  # whether an inner state leaves the emission's state open, as in a DBN

    def asked(self, by_step: Tree) -> Tree:
        """Return the H steps that follow the data, of one sequence's results."""
        if (skipped := self.skipped) is None:
            return by_step
        return jax.tree.map(lambda values: lax.dynamic_slice_in_dim(values, skipped, self.horizon), by_step)

    def require_lags(self) -> None:
        """Refuse to predict observations from concrete lags that have a gap. Traced ones give NaN."""
        lags = jax.tree.leaves(self.lags)
        if (
            not is_traced(lags)
            and (gaps := np.any([np.any(np.asarray(own) == GAP, (-2, -1)) for own in lags], 0)).any()
        ):
            which = f"sequence {np.argwhere(gaps)[0, -1]}" if gaps.ndim else "the data"
            raise ValueError(
                f"The forecast depends on the last {max(own.shape[-2] for own in lags)} steps of {which}, which have a "
                "gap or are too few, so only its .marginals are known. End the data before the gap and lengthen the "
                "horizon; for a MarkovChain, use its .to_hmm()."
            )


def last_gaps(packed: Packed) -> np.ndarray:
    """Return the number of steps at the end of each concrete sequence of which nothing is known, [N]."""
    packed = packed.on_host()
    rows, ends = packed.rows(), packed.offsets + packed.lengths - 1
    labelled = [own >= 0 for own in jax.tree.leaves(rows.labels)]
    restricted = [~own.all(1) for own in jax.tree.leaves(rows.allowed)]
    known = functools.reduce(operator.or_, labelled + restricted, observed_rows(Steps(rows.observations)))
    latest = np.maximum.accumulate(np.where(known, np.arange(len(known)), -1))
    return (ends - latest[ends]).clip(0, packed.lengths).astype(np.int32)


@compiled
def look_ahead(
    model: Model, packed: Packed, given: Steps, skipped: Array | None, *, horizon: int, num_steps: int
) -> tuple[Tree, Outlook]:
    """Return the log distributions of the states shown, [N, H, K], and the outlook of each sequence."""
    chain, onward = model.chain(packed.inputs), without_exact(model).chain(packed.inputs)
    if given.intervals is not None:
        joined = jax.vmap(Intervals.after)(given.intervals, last_moments(packed), given.times[:, 0], packed.lengths > 0)
        given = given.replace(intervals=joined)
    seen = packed if skipped is None else packed.replace(lengths=packed.lengths - skipped)

    def step(before: tuple[Array, Array], inputs: Steps) -> tuple[tuple[Array, Array], Array]:
        log_probs = log_predicted(onward, *before, inputs)
        log_probs -= LOG.sum(log_probs)[None]  # NaN after an impossible sequence
        return (log_probs, jnp.zeros_like(before[1])), log_probs

    def shown(own: Outlook) -> Tree:
        return chain.view.marginals(own.asked(own.log_probs), Steps(None), LOG)

    last = run_filter(chain, packed)[1][seen.offsets + seen.lengths - 1].T
    log_probs = control.scan(step, (last, seen.lengths == 0), by_column(given), length=num_steps)[1]
    # A step ahead is asked about, so it is never one to condition on.
    lags = jax.tree.map(lambda values: jnp.where(jnp.isnan(values), GAP, values), lags_after(model, seen))
    outlook = Outlook(jnp.moveaxis(log_probs, -1, 0), given, lags, skipped, horizon, chain.best_scorer is not None)
    return jax.vmap(shown)(outlook), outlook


def emission_covariates(model: Model, outlook: Outlook) -> Tree:
    """Return the covariates ahead if the emission reads any, and otherwise None."""
    return outlook.given.covariates if covariate_readers(model.observer) else None


def mixtures(model: Model, probs: Array, covariates: Tree, is_certain: bool = False) -> Tree:
    """Return each channel's `Components` under n distributions of the inner states, [n, S], at covariates [P].

    Args:
        is_certain: Each distribution leaves the emission only one state.
    """

    def under(table: Array, channels: Tree) -> Tree:
        table = table / table.sum(1, keepdims=True)  # a mean far from 0 would show the rounding of that sum
        return map_components(lambda own: own.mixed(table, 1 if is_certain else table.shape[1]), channels)

    components = components_of(model.observer, jax.tree.map(lambda values: values[None], covariates))
    return jax.tree.map(under, model.emitting.marginals(probs, Steps(None)), components)


def where_defined(
    function: Callable[..., Tree], leading: tuple[int, ...], components: Tree, lagged: Tree, *others: Tree
) -> Tree:
    """Return a statistic of each channel, [*leading, ...], which `lagged` has for those that look back.

    A channel that has no such statistic gets NaN, provided that another has it.
    """
    refusals = []

    def attempt(own: Components, found: Tree, *more: Tree) -> Tree:
        try:
            return function(own, *more) if found is None else found
        except UndefinedError as error:
            refusals.append(error)
            return np.full((*leading, *own.shape), np.nan, float_dtype())

    results = map_components(attempt, components, lagged, *others)
    if len(refusals) == len(jax.tree.leaves(results)):
        raise refusals[0]
    return results
