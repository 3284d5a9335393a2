"""Filtering and fixed-lag smoothing of a sequence that arrives in parts."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jhmm import control
from jhmm.chain.definition import Chain
from jhmm.chain.semirings import LOG
from jhmm.data.builders import sequence
from jhmm.data.channels import fields_of, one_row
from jhmm.data.containers import Batch
from jhmm.data.frames import Native, keep_columns
from jhmm.data.times import Moment
from jhmm.emissions.scoring import as_lags
from jhmm.engine import Packed, compiled
from jhmm.inference.prediction import lags_after, log_predicted
from jhmm.inference.queries import filtered_fields, run_filter
from jhmm.inference.results import Filtered
from jhmm.models.base import Model, require_model
from jhmm.models.preparation import prepare
from jhmm.models.timing import last_moments, no_moment, require_continuation
from jhmm.numerics import add_compensated, is_traced
from jhmm.parameters.checks import read_count
from jhmm.struct import Struct, Tree


class FilterState(Struct):
    """What a filter remembers of a stream so far. `filter_start` makes one, and each update returns the next.

    Attributes:
        log_likelihood: That of all the data so far.
    """

    recent: Array  # [lag + 1, K], the last log filtered distributions, and -inf before the first
    num_steps: Array
    log_likelihood: Array
    rounding: Array  # what that sum has yet to make up for
    lags: Tree = None  # [p, D], for an autoregression
    inputs: Tree = None  # of the last `lag` steps, where looking back reads them
    last: Moment | None = None  # in continuous time


class Update(Filtered):
    """What `forward` gives for one part of a stream. Its `log_likelihood` is that of the part, given the past.

    Attributes:
        lagged: At step t, the distribution of the state `lag` steps earlier, given x up to t, [T, K].
    """

    lagged: Tree


def _look_back(chain: Chain, log_filtered: Array, inputs: Tree, ends: Array, lag: int, real: Array) -> Tree:
    """Return, for each of the first rows of a filter, the smoothed distribution given the rows up to `ends` [n]."""
    move = chain.transition.step(LOG)

    def one(row: Array, end: Array) -> Array:
        def back(marginals: Array, distance: Array) -> tuple[Array, None]:
            entered = jax.tree.map(lambda values: values[row + distance + 1][..., None], inputs)
            transpose = jax.vjp(lambda values: move(values, entered), log_filtered[row + distance][:, None])[1]
            return jnp.where(row + distance < end, transpose(marginals)[0], marginals), None

        return control.scan(back, jnp.exp(log_filtered[end])[:, None], jnp.arange(lag), reverse=True)[0][:, 0]

    marginals = control.map_rows(lambda pair: one(*pair), (jnp.arange(len(ends)), ends), batch_size=256)
    own = jax.tree.map(lambda values: values[: len(ends)], inputs)
    return chain.view.marginals(jnp.where(real[:, None], marginals, 0), own)


@compiled
def _fixed_lag(model: Model, packed: Packed, *, lag: int) -> Tree:
    chain, marks, inputs = model.chain(packed.inputs), packed.marks(), packed.rows()
    ends = jnp.minimum(jnp.arange(packed.num_rows) + lag, (packed.offsets + packed.lengths - 1)[marks.owners])
    return _look_back(chain, run_filter(chain, packed)[1], inputs, ends, lag, marks.real)


def fixed_lag_marginals(model: Model, data: Native, lag: int) -> Tree:
    """Return the probability of each state given the data up to `lag` steps later: p(z_t | x up to t + lag), [T, K].

    Its cost grows as T times `lag`. Like `forward`, it ignores final weights.
    """
    batch = prepare(model, data)
    return batch.per_step(_fixed_lag(model, batch.packed, lag=min(read_count(lag, "lag", least=0), batch.longest)))


def filter_start(model: Model, lag: int = 0) -> FilterState:
    """Return the `FilterState` of a stream that has had no data yet, for `filter_update` or `filter_step`.

    With a `lag`, each update also gives `.lagged`: the distribution of the state that many steps back. If that depends
    on past covariates, the first update changes the structure of the state, so make it before any `lax.scan`.
    """
    require_model(model)
    recent = jnp.full((read_count(lag, "lag", least=0) + 1, model.view.size), -jnp.inf, float)
    lags = jax.tree.map(lambda values: jnp.asarray(values[0], float), as_lags(model.observer, None))
    return FilterState(recent, jnp.int32(0), jnp.zeros(()), jnp.zeros(()), lags, last=no_moment(model))


def _continuing(packed: Packed, state: FilterState) -> tuple[Packed, Moment | None]:
    """Return a part whose first interval reaches back to the part before, and where the sequence then has got to."""
    if state.last is None:
        return packed, None
    rows, goes_on = packed.rows(), packed.lengths[0] > 0
    intervals = rows.intervals.after(state.last, rows.times[0], goes_on & (state.num_steps > 0))
    last = jax.tree.map(lambda new, old: jnp.where(goes_on, new[0], old), last_moments(packed), state.last)
    return packed.with_rows(rows.replace(intervals=intervals)), last


def _require_later(batch: Batch, state: FilterState) -> None:
    if state.last is not None and not is_traced(batch, state):
        packed, last = batch.packed.on_host(), jax.tree.map(lambda values: np.asarray(values)[None], state.last)
        goes_on = (packed.lengths > 0) & (np.asarray(state.num_steps) > 0)
        require_continuation(last, packed.take(packed.offsets).times, goes_on, lambda _: "step 0 of this part")


@compiled
def _update(model: Model, packed: Packed, state: FilterState) -> tuple[FilterState, list[Tree], Array]:
    chain, lag, length = model.chain(packed.inputs), len(state.recent) - 1, packed.lengths[0]
    packed, last = _continuing(packed, state)
    first = jax.tree.map(lambda values: values[0, ..., None], packed.rows())
    log_initial = log_predicted(chain, state.recent[-1][:, None], (state.num_steps == 0)[None], first)[:, 0]
    log_before, log_filtered, normalizers, (total,) = run_filter(
        chain.replace(log_initial=log_initial, opening=None), packed
    )

    history, inputs = jnp.concatenate([state.recent, log_filtered]), packed.rows()
    remembers = lag > 0 and chain.reads_inputs
    if remembers:
        before = (
            jax.tree.map(lambda values: values[jnp.zeros(lag, int)], inputs) if state.inputs is None else state.inputs
        )
        inputs = jax.tree.map(lambda *parts: jnp.concatenate(parts), before, inputs)
    lagged = _look_back(chain, history[1:], inputs, jnp.arange(packed.num_rows) + lag, lag, packed.marks().real)
    state = FilterState(
        lax.dynamic_slice_in_dim(history, length, lag + 1),
        jnp.minimum(state.num_steps + length, 1 << 30),
        *add_compensated(state.log_likelihood, state.rounding, total),
        jax.tree.map(lambda old, new: jnp.where(length > 0, new[0], old), state.lags, lags_after(model, packed))
        if jax.tree.leaves(state.lags)
        else state.lags,
        jax.tree.map(lambda values: lax.dynamic_slice_in_dim(values, length, lag), inputs) if remembers else None,
        last,
    )
    return state, [*filtered_fields(chain, packed, log_before, log_filtered), normalizers, lagged], total


def filter_update(model: Model, state: FilterState, data: Native) -> tuple[FilterState, Update]:
    """Filter the next part of one sequence, and return the new state and that part's results.

    The results are the same as those of `forward` on the whole sequence.

    >>> import jhmm
    >>> model = jhmm.HMM([0.6, 0.4], [[0.9, 0.1], [0.2, 0.8]], jhmm.emissions.Normal([0, 3], [1, 1]))
    >>> state = jhmm.filter_start(model)
    >>> for part in ([0, 1.5], [3, 3]):
    ...     state, update = jhmm.filter_update(model, state, part)
    >>> print(f"{update.filtered[-1, 0]:.4f}")
    0.0034
    """
    batch = prepare(model, data, state.lags, state.num_steps)
    if not batch.single:
        raise ValueError("A filter's state follows one sequence, but data holds many; use jax.vmap over states.")
    if state.recent.shape[1:] != (model.view.size,):
        raise ValueError(f"state is for {state.recent.shape[1:]} states, but the model has {model.view.size}.")
    if (state.last is None) != (batch.packed.inputs.intervals is None):
        raise ValueError("Only one of state and the model is in continuous time; begin with filter_start(model).")
    _require_later(batch, state)
    state, per_step, total = _update(model, batch.packed, state)
    filtered, log_filtered, predicted, log_normalizers, lagged = batch.per_step(per_step)
    return state, Update(filtered, log_filtered, predicted, log_normalizers, total, lagged)


def filter_step(
    model: Model, state: FilterState, observation: Native, covariates: Native = None, time: ArrayLike | None = None
) -> tuple[FilterState, Update]:
    """Filter one observation, as `filter_update` does a part. The results are [K], and it fits into a `lax.scan`.

    Args:
        observation: One step. It may be a row of a table: a pandas Series, a named tuple, a dict or a table of one row.
        covariates: Those of the step, in the same forms.
        time: The time of the step, which a model in continuous time needs.
    """
    require_model(model)
    by_chain = isinstance(getattr(model.observer, "parts", None), tuple)
    observation = observation if by_chain else fields_of(observation)
    if isinstance(observation, Mapping) and (names := model.observer.feature_names):  # a whole row may be passed
        observation = {key: value for key, value in observation.items() if str(key) in names}
    x = tuple(one_row(part, "observation") for part in observation) if by_chain else one_row(observation, "observation")
    if covariates is not None or time is not None:
        covariates = None if covariates is None else one_row(covariates, "covariates")
        times = None if time is None else one_row(time, "time")
        x = sequence(keep_columns(x, model.observer.feature_names), covariates=covariates, times=times)
    state, update = filter_update(model, state, x)
    return state, jax.tree.map(lambda values: values[0] if values.ndim else values, update)
