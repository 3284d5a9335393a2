"""Filtering and fixed-lag smoothing of a sequence that arrives in parts."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm.chain.definition import Chain
from jhmm.chain.queries import compiled, filter_slots
from jhmm.chain.results import Filtered
from jhmm.chain.rings import LOG
from jhmm.data.arrays import to_array
from jhmm.data.lanes import Lanes, to_slots
from jhmm.inference.prediction import predict_next
from jhmm.models.base import Model, prepare, require_model
from jhmm.numerics import add_compensated, in_working_precision
from jhmm.parameters.checks import read_count
from jhmm.struct import Struct


class FilterState(Struct):
    """All that a filter needs of the past."""

    log_predicted: Array  # [K], for the next step
    log_likelihood: Array  # of everything so far
    rounding: Array  # what that sum has yet to make up for
    recent: Array  # [lag, K], the last log filtered distributions, and -inf before the first


class Update(Filtered):
    """The forward pass over one part. `log_likelihood` is that of the part, given the past."""

    lagged: Any  # [T, K], at step t the distribution of the state `lag` steps back, given x up to t


def _look_back(chain: Chain, log_filtered: Array, ends: Array, lag: int) -> Array:
    """Return, for each row of a filter [n, K], the smoothed distribution given the rows up to `ends` [n]."""
    push = chain.transition.pusher(LOG)

    def one(row: Array, end: Array) -> Array:
        def back(marginals: Array, distance: Array) -> tuple[Array, None]:
            transpose = jax.vjp(lambda values: push(values, None), log_filtered[row + distance][:, None])[1]
            return jnp.where(row + distance < end, transpose(marginals)[0], marginals), None

        return lax.scan(back, jnp.exp(log_filtered[end])[:, None], jnp.arange(lag), reverse=True)[0][:, 0]

    return lax.map(lambda pair: one(*pair), (jnp.arange(len(ends)), ends), batch_size=256)


@functools.partial(compiled, static_argnums=2)
def _fixed_lag(chain: Chain, lanes: Lanes, lag: int) -> Array:
    marks = jax.tree.map(to_slots, lanes.marks())
    ends = jnp.minimum(jnp.arange(lanes.num_slots) + lag, (lanes.offsets + lanes.lengths - 1)[marks.owners])
    return jnp.where(marks.real[:, None], _look_back(chain, filter_slots(chain, lanes)[0][1], ends, lag), 0)


def fixed_lag_marginals(model: Model, data: Any, lag: int) -> Any:
    """Return p(z_t | x up to t + lag), [T, K], in O(T lag) steps. Like the filter, it ignores final weights."""
    batch = prepare(model, data)
    return batch.per_step(_fixed_lag(model, batch.lanes, min(read_count(lag, "lag", least=0), batch.longest)))


def filter_start(model: Model, lag: int = 0) -> FilterState:
    """Return the state before any data. With a `lag`, updates also smooth the state that many steps back."""
    require_model(model)
    log_initial = in_working_precision(model).chain().log_initial
    recent = jnp.full((read_count(lag, "lag", least=0), len(log_initial)), -jnp.inf, log_initial.dtype)
    return FilterState(log_initial, jnp.zeros(()), jnp.zeros(()), recent)


@compiled
def _update(chain: Chain, lanes: Lanes, state: FilterState) -> tuple[FilterState, list[Array], Array]:
    chain, lag = chain.replace(log_initial=state.log_predicted), len(state.recent)
    per_step, (total,) = filter_slots(chain, lanes)
    history = jnp.concatenate([state.recent, per_step[1]])
    lagged = _look_back(chain, history, jnp.arange(lanes.num_slots) + lag, lag)
    state = FilterState(
        predict_next(chain, lanes, per_step[1])[:, 0],
        *add_compensated(state.log_likelihood, state.rounding, total),
        lax.dynamic_slice_in_dim(history, lanes.lengths[0], lag),
    )
    return state, [*per_step, jnp.where(to_slots(lanes.marks().real)[:, None], lagged, 0)], total


def filter_update(model: Model, state: FilterState, data: Any) -> tuple[FilterState, Update]:
    """Filter the next part of one sequence. The results equal those of `forward` on the whole.

    >>> import jhmm
    >>> model = jhmm.HMM([0.6, 0.4], [[0.9, 0.1], [0.2, 0.8]], jhmm.emissions.Normal([0, 3], [1, 1]))
    >>> state = jhmm.filter_start(model)
    >>> for part in ([0, 1.5], [3, 3]):
    ...     state, update = jhmm.filter_update(model, state, part)
    >>> print(f"{update.filtered[-1, 0]:.4f}")
    0.0034
    """
    batch = prepare(model, data)
    if not batch.single:
        raise ValueError("A filter's state follows one sequence, but data holds many; use jax.vmap over states.")
    if state.log_predicted.shape != (model.num_states,):
        raise ValueError(f"state is for {state.log_predicted.shape} states, but the model has {model.num_states}.")
    state, per_step, total = _update(model, batch.lanes, state)
    filtered, log_filtered, predicted, log_normalizers, lagged = map(batch.per_step, per_step)
    return state, Update(filtered, log_filtered, predicted, log_normalizers, total, lagged)


def filter_step(model: Model, state: FilterState, observation: Any) -> tuple[FilterState, Update]:
    """As `filter_update`, for a single observation, and with results [K]. It suits `lax.scan`."""
    is_row = hasattr(observation, "to_frame")  # a DataFrame's row, whose labels name the features
    part = observation.to_frame().T if is_row else to_array(observation, "observation")[None]
    state, update = filter_update(model, state, part)
    return state, jax.tree.map(lambda values: values[0] if values.ndim else values, update)
