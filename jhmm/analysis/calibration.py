"""Pseudo-residuals: where each observation falls in its own forecast."""

import functools
import importlib

import jax
import numpy as np
import scipy
from jax import Array

from jhmm.chain.semirings import LOG
from jhmm.data.frames import Native
from jhmm.emissions.tails import Tails, map_tails, tails_of
from jhmm.emissions.walking import each_family, values_of
from jhmm.engine import Packed, compiled, rehearse
from jhmm.inference.queries import run_filter
from jhmm.models.base import Model, Trained, model_in
from jhmm.models.preparation import prepare_as_trained
from jhmm.numerics import float_dtype, is_traced
from jhmm.struct import Tree

NUMBERS_AT_ONCE = 1 << 21


@functools.partial(compiled, runs=1)
def _log_predicted(model: Model, packed: Packed) -> Tree:
    """Return the distribution of the emission's own states given the past, by row."""
    log_inner = run_filter(model.chain(packed.inputs), packed)[0]
    steps = packed.rows().unobserved()
    return model.emitting.marginals(log_inner, steps, LOG)


def _normal_scores(tails: Tails, generator: np.random.Generator | None) -> np.ndarray:
    """Return the normal quantile of each value, from whichever tail is smaller."""
    below, equal, above = tails
    if np.any(equal > -np.inf):
        if generator is None:
            raise ValueError("Residuals of discrete values are randomised, so pass key=, such as jax.random.key(0).")
        shares = generator.random(equal.shape)
        below, above = np.logaddexp(below, equal + np.log(shares)), np.logaddexp(above, equal + np.log1p(-shares))
    size = -scipy.special.ndtri_exp(np.minimum(below, above) - np.logaddexp(below, above))
    return np.where(below < above, -size, size)


def pseudo_residuals(model: Model | Trained, data: Native, *, key: Array | None = None) -> Tree:
    """Return where each observation falls in its one-step-ahead forecast, as a standard normal quantile.

    If the model is right, these residuals are standard normal and independent over time. They have the shape of the
    data, with one for each feature, and a dict or a tuple for several channels. They are NaN at a missing step, and at
    a step that an autoregression conditions on.

    Args:
        key: Needed for discrete values. The distribution function jumps at each of those, so the residual is drawn
            at random from within the jump.

    >>> import jhmm
    >>> model = jhmm.HMM([1, 0], [[0, 1], [1, 0]], jhmm.emissions.Normal([0, 10], [1, 2]))
    >>> [round(z, 3) for z in jhmm.pseudo_residuals(model, [0.5, 6, 40]).tolist()]
    [0.5, -2.0, 40.0]
    """
    model = model_in(model)
    batch = prepare_as_trained(model, data)
    packed = batch.packed
    rehearse(_log_predicted, model, packed)
    importlib.import_module("scipy.special")  # which is slow, and meanwhile that compiles

    log_predicted = _log_predicted(model, packed)
    if is_traced(log_predicted, key):
        raise ValueError("pseudo_residuals uses SciPy's distribution functions, so call it outside jit, vmap and grad.")
    # Without the spawn key, key(0) would repeat the draws of default_rng(0), which may have made the data.
    seed = None if key is None else np.random.SeedSequence(np.asarray(jax.random.key_data(key)), spawn_key=(1 << 30,))
    generator = None if seed is None else np.random.default_rng(seed)
    everything = packed.on_host().rows(), jax.device_get(log_predicted)

    def of_rows(first: int, count: int) -> Tree:
        steps, log_weights = jax.tree.map(lambda values: values[first : first + count], everything)

        def scores(own: np.ndarray, tails: Tails) -> Tree:
            return map_tails(lambda each: _normal_scores(each.mixed(own.astype(float)), generator), tails)

        found = jax.tree.map(scores, log_weights, tails_of(model.observer, model.observer.read(steps)))
        return jax.tree.map(lambda z, x: z.reshape(x.shape), found, each_family(values_of, model.observer, steps))

    def joined(*parts: np.ndarray) -> Array:
        values, real = np.concatenate(parts), packed.real_rows()
        result = np.zeros(values.shape, float_dtype())
        result[real] = values[real]
        return jax.device_put(result)

    features, states = (sum(leaf[0].size for leaf in jax.tree.leaves(tree)) for tree in everything)
    count = max(1, NUMBERS_AT_ONCE // (features * states))
    with np.errstate(all="ignore"):  # zeros and gaps are meant to come out as -inf and NaN
        parts = [of_rows(first, count) for first in range(0, packed.num_rows, count)]
    return batch.per_step(jax.tree.map(joined, *parts))
