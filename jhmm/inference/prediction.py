"""What the past says about the next steps."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jhmm import control
from jhmm.chain.definition import Chain
from jhmm.chain.forward import step as forward_step
from jhmm.chain.semirings import LINEAR, LOG
from jhmm.data.arrays import is_number
from jhmm.data.containers import Batch, Steps
from jhmm.data.frames import Native, keep_columns
from jhmm.data.indexes import by_id
from jhmm.data.lags import GAP, following_lags
from jhmm.data.originals import may_be_rounded
from jhmm.data.reading import read
from jhmm.data.table import cast
from jhmm.data.times import Intervals
from jhmm.emissions.base import as_observations, encode_steps
from jhmm.emissions.scoring import as_lags, looks_back
from jhmm.engine import Packed, compiled, log_normalizers
from jhmm.inference.queries import require_generative, run_filter
from jhmm.inference.results import Deferred
from jhmm.models.base import Model
from jhmm.models.preparation import prepare, read_given
from jhmm.models.rounding import require_fine_precision
from jhmm.models.timing import last_moments, require_continuation
from jhmm.numerics import einsum, is_traced, logsumexp, namespace, safe_divide
from jhmm.parameters.checks import read_count
from jhmm.struct import Struct, describe
from jhmm.transitions.base import by_column
from jhmm.transitions.continuous import without_exact


def surprise(model: Model, data: Any) -> Any:
    """Return -log p(x_t | x before t), [T]. It is 0 at a missing step, and inf from an impossible one on."""
    batch = prepare(model, data)
    return batch.per_step(_surprise(model, batch.packed))


@compiled
def _surprise(model: Model, packed: Packed) -> Array:
    chain = model.chain(packed.inputs)
    require_generative(chain)
    return 0 - log_normalizers(chain.replace(log_final=None), packed)


def lags_after(model: Model, packed: Packed) -> Any:
    """Return the lags of the step after each sequence, [N, p, D]."""
    if not looks_back(model.observer):
        return None
    last = packed.take(packed.offsets + packed.lengths - 1)
    lags = following_lags(last.lags, as_lags(model.observer, last))
    begun = packed.lengths[:, None, None] > 0
    return jax.tree.map(lambda own, first: jnp.where(begun, own, first), lags, as_lags(model.observer, None))


def log_predicted(chain: Chain, log_filtered: Array, is_first: Array, inputs: Steps) -> Array:
    """Return the log distribution of the next state, [S, n], from that of the last and the next step's inputs."""
    move = chain.transition.step(LOG)
    return forward_step(
        LOG, lambda values: move(values, inputs), log_filtered, jnp.zeros(()), chain.log_start(inputs), is_first
    )[1]


class _Outlook(Struct):
    """The H steps after one sequence."""

    log_probs: Array  # [H, S], of the inner states
    given: Steps  # [H, ...], their covariates and times
    lags: Any  # [p, D], of the first of them

    def require_lags(self, result: Any) -> Any:
        """Return a result, unless it is concrete and NaN for want of the last observations."""
        if is_traced(self.lags, result):
            return result
        gaps = [np.any(np.asarray(lags) == GAP, (-2, -1)) for lags in jax.tree.leaves(self.lags)]
        if np.any(gaps) and any(np.isnan(values).any() for values in jax.tree.leaves(result)):
            which = f"sequence {np.any(gaps, 0).argmax()}" if self.log_probs.ndim > 2 else "the data"
            order = max(lags.shape[-2] for lags in jax.tree.leaves(self.lags))
            raise ValueError(
                f"The forecast depends on the last {order} steps of {which}, which have a gap or are too few. Only "
                "its .marginals are known. For the mean, end the data before the gap and lengthen the horizon; for "
                "a MarkovChain, use its .to_hmm()."
            )
        return result


def _one_step(given: Steps) -> Steps:
    return jax.tree.map(lambda values: values[..., None], given)


def _repeated(tree: Any, count: int) -> Any:
    return jax.tree.map(lambda values: jnp.broadcast_to(values, (count, *values.shape)), tree)


def _means(model: Model, outlook: _Outlook) -> Any:
    """Return the expected observations, [H, ...]."""
    emission, probs = model.observer, jnp.exp(outlook.log_probs)
    if outlook.lags is None:
        steps = outlook.given
        return as_observations(emission.expected(model.emitting.marginals(probs, steps), steps))
    size, carry = probs.shape[1], model.dynamics().transition.step(LINEAR)

    # A mean is linear in the lags, so it is enough to carry their expected values given each state.
    def step(lags: Any, ahead: tuple[Array, Steps, Steps]) -> tuple[Any, Any]:
        probs, given, next_given = ahead
        steps = _repeated(given, size).replace(lags=lags)
        means = emission.expected(model.emitting.marginals(jnp.eye(size), steps), steps)
        move = jax.vmap(lambda values: carry((probs * values)[:, None], _one_step(next_given))[:, 0], 1, 1)

        def given_next_state(values: Array) -> Array:
            return safe_divide(move(values.reshape(size, -1)), move(jnp.ones((size, 1)))).reshape(values.shape)

        lags = following_lags(lags, as_lags(emission, Steps(as_observations(means))))
        return jax.tree.map(given_next_state, lags), jax.tree.map(
            lambda each: einsum("s,s...->...", probs, each), means
        )

    following = jax.tree.map(lambda values: jnp.roll(values, -1, 0), outlook.given)
    return as_observations(control.scan(step, _repeated(outlook.lags, size), (probs, outlook.given, following))[1])


def _log_probs(model: Model, outlook: _Outlook, values: Steps) -> Array:
    """Return the log density of n values at each step, [H, n]."""

    def step(log_probs: Array, covariates: Any) -> Array:
        steps = values.replace(
            covariates=_repeated(covariates, values.num_rows), lags=_repeated(outlook.lags, values.num_rows)
        )
        return logsumexp(log_probs[None] + model.chain(steps).scorer(steps), 1)

    return jax.vmap(step)(outlook.log_probs, outlook.given.covariates)


@compiled
def _for_each(model: Model, outlook: _Outlook, *more: Any, function: Callable[..., Any]) -> Any:
    """Apply a function of one sequence's outlook to that of one sequence or of many."""
    one = functools.partial(function, model)
    return (one if outlook.log_probs.ndim == 2 else jax.vmap(one, (0, *[None] * len(more))))(outlook, *more)


def _all_means(model: Model, outlook: _Outlook) -> Any:
    return _for_each(model, outlook, function=_means)


class Forecast(Struct):
    """The next H steps. For many sequences, each array has a leading axis [N]."""

    log_marginals: Any  # [H, K]
    details: Deferred

    @property
    def marginals(self) -> Any:
        """The distribution of the state at each step ahead, [H, K]."""
        return jax.tree.map(jnp.exp, self.log_marginals)

    @property
    def mean(self) -> Any:
        """The expected observation at each step ahead, [H, ...]. For an angle, it is the mean direction."""
        return self.details.compute.args[1].require_lags(self.details.value())

    def log_prob(self, values: Any) -> Array:
        """Return the log density of each of n values, at each step ahead, [H, n]."""
        model, outlook = self.details.compute.args
        if outlook.lags is not None and outlook.log_probs.shape[-2] > 1:
            raise ValueError("Under an autoregression, the density is known only one step ahead; use horizon=1.")
        table = read(keep_columns(values, model.observer.feature_names))
        if not table.single:
            raise ValueError("log_prob takes values as one sequence, but they are many.")
        table = table.encoded(functools.partial(encode_steps, model.observer, []))
        stand_ins = jax.tree.map(
            lambda c: np.zeros((table.steps.num_rows, *c.shape[outlook.log_probs.ndim - 1 :])), outlook.given.covariates
        )
        model.check(table.steps.replace(covariates=stand_ins), table.place)
        require_fine_precision(model.observer, table.steps if may_be_rounded(table.steps) else None)
        return outlook.require_lags(_for_each(model, outlook, cast(table.steps), function=_log_probs))

    def __repr__(self) -> str:
        return describe("Forecast", {"marginals": self.marginals})


@compiled
def _look_ahead(model: Model, packed: Packed, given: Steps, *, horizon: int) -> tuple[Any, _Outlook]:
    chain, onward = model.chain(packed.inputs), without_exact(model).chain(packed.inputs)
    if given.intervals is not None:
        joined = jax.vmap(Intervals.after)(given.intervals, last_moments(packed), given.times[:, 0], packed.lengths > 0)
        given = given.replace(intervals=joined)

    def step(before: tuple[Array, Array], inputs: Steps) -> tuple[tuple[Array, Array], Array]:
        log_probs = log_predicted(onward, *before, inputs)
        log_probs -= LOG.sum(log_probs)[None]  # NaN after an impossible sequence
        return (log_probs, jnp.zeros_like(before[1])), log_probs

    last = run_filter(chain, packed)[1][packed.offsets + packed.lengths - 1].T
    by_step = by_column(given)
    log_probs = jnp.moveaxis(control.scan(step, (last, packed.lengths == 0), by_step, length=horizon)[1], -1, 0)
    shown = jax.vmap(lambda values: chain.view.marginals(values, Steps(None), LOG))(log_probs)
    # A step ahead is asked about, so it is never one to condition on.
    lags = jax.tree.map(lambda values: jnp.where(jnp.isnan(values), GAP, values), lags_after(model, packed))
    return shown, _Outlook(log_probs, given, lags)


def _listed(value: Native, batch: Batch, name: str) -> list[Native]:
    """Return an argument about the steps ahead as a list: of one entry for each sequence, or of one for all."""
    if isinstance(value, Mapping) and batch.ids and batch.ids[0] in value:
        value = by_id(value, batch.ids, name)
    if not isinstance(value, list) or batch.single or all(map(is_number, value)):
        return [value]
    if len(value) != len(batch):
        raise ValueError(f"{name} has {len(value)} entries, but must have one for each of {len(batch)} sequences.")
    return value


def _read_ahead(
    model: Model, batch: Batch, horizon: int | None, covariates: Native, times: Native
) -> tuple[Steps, int]:
    """Return what is given of the steps ahead, [N, H, ...], and H."""
    if not batch.single and getattr(times, "ndim", 1) == 2:
        times = list(times)
    covariates, times = _listed(covariates, batch, "covariates"), _listed(times, batch, "times")
    count = max(len(covariates), len(times))
    pairs = zip(covariates * (count // len(covariates)), times * (count // len(times)), strict=True)
    each = [read_given(model, *pair, begins=False) for pair in pairs]
    lengths = {len(values) for values in jax.tree.leaves(each)}
    horizon = read_count(max(lengths, default=1) if horizon is None else horizon, "horizon")
    if lengths - {horizon}:
        name = "covariates" if each[0].times is None else "times"
        raise ValueError(f"{name} must have {horizon} rows, one a step ahead, for each of {len(batch)} sequences.")
    xp = namespace(each)
    ahead = jax.tree.map(lambda *own: xp.broadcast_to(xp.stack(own), (len(batch), *own[0].shape)), *each)

    def place(index: tuple[int, ...]) -> str:
        return "the first step ahead" + ("" if batch.single else f" of sequence {index[0]}")

    if ahead.intervals is not None and not is_traced(batch):
        packed = batch.packed.on_host()
        require_continuation(last_moments(packed), ahead.times[:, 0], packed.lengths > 0, place)
    return ahead, horizon


def forecast(
    model: Model, data: Any, horizon: int | None = None, *, covariates: Any = None, times: Native = None
) -> Forecast:
    """Predict the `horizon` steps after the data: `.marginals`, [H, K], `.mean`, and `.log_prob(values)`.

    Args:
        horizon: H. By default it is 1, or the number of rows of `covariates` or `times`.
        covariates: Those of the steps ahead, [H, P]. For many sequences, the same for all, or one each, in a
            list or a dict by id.
        times: For a model in continuous time, those of the steps ahead, [H], on the clock of the data. For many
            sequences they are given as `covariates` are.

    >>> import jhmm
    >>> model = jhmm.HMM([1, 0], [[0, 1], [1, 0]], jhmm.emissions.Poisson([1, 9]))
    >>> jhmm.forecast(model, [0], horizon=2).mean.tolist()
    [9.0, 1.0]
    """
    batch = prepare(model, data)
    ahead, horizon = _read_ahead(model, batch, horizon, covariates, times)
    shown, outlook = jax.tree.map(batch.per_sequence, _look_ahead(model, batch.packed, ahead, horizon=horizon))
    return Forecast(shown, Deferred(Partial(_all_means, without_exact(model), outlook), np.zeros((), np.float32)))
