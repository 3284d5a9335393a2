"""Flag steps and sequences that a model of normal data finds surprising."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.data.containers import observations_per_sequence, observed_rows
from jhmm.inference.posterior import log_likelihood
from jhmm.inference.prediction import surprise
from jhmm.models.base import Model
from jhmm.models.preparation import prepare
from jhmm.numerics import safe_divide


def anomaly_score(model: Model, data: Any) -> Array:
    """Return -log p(x) per observed step, so that sequences of any length compare: a scalar, or [N] for many.

    A sequence in which no step is scored has no score, and gives NaN.
    """
    batch = prepare(model, data)
    counts = batch.per_sequence(observations_per_sequence(batch.packed))
    return jnp.where(counts > 0, safe_divide(0 - log_likelihood(model, batch), counts), jnp.nan)


def anomaly_threshold(model: Model, data: Any, false_alarm_rate: float, per: str = "step") -> float:
    """Return a level that new normal data exceed with probability at most `false_alarm_rate`.

    Args:
        data: Normal data, best other than those that the model was fitted to. Missing steps are left out.
        per: `"step"` for a threshold on `surprise`, or `"sequence"` for one on `anomaly_score`.
    """
    if per not in ("step", "sequence"):
        raise ValueError(f"per is {per!r}, but must be 'step' or 'sequence'.")
    if not 0 < false_alarm_rate < 1:
        raise ValueError(f"false_alarm_rate is {false_alarm_rate}, but must lie between 0 and 1.")
    batch = prepare(model, data).replace(single=False)
    weights = np.ones(len(batch)) if batch.weights is None else np.asarray(batch.weights, float)
    if per == "step":
        packed = batch.packed.on_host()
        real = packed.real_rows()
        scores = np.asarray(surprise(model, batch).rows)[real]
        weights = np.repeat(weights, packed.lengths) * observed_rows(packed.take(real))
    else:
        scores = np.asarray(anomaly_score(model, batch))
        weights = weights * (np.asarray(observations_per_sequence(batch.packed)) > 0)

    # A new score is equally likely to take any of n + 1 ranks among n normal ones.
    order = np.argsort(scores)
    ranks = np.cumsum(weights[order])
    place = np.searchsorted(ranks, (ranks[-1] + 1) * (1 - false_alarm_rate) - 1e-9)
    if place == len(ranks):
        raise ValueError(
            f"A false-alarm rate of {false_alarm_rate} needs at least {math.ceil(1 / false_alarm_rate - 1 - 1e-9)} "
            f"normal {per}s, but data has {ranks[-1]:.0f}."
        )
    return float(scores[order[place]])
