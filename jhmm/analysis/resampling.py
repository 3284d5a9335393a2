"""The parametric bootstrap."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from jhmm.data.containers import Steps
from jhmm.data.frames import Native
from jhmm.emissions.scoring import remember
from jhmm.engine import Packed, compiled, mapped, pack, rehearse
from jhmm.inference.simulation import Grouping, replicate
from jhmm.learning.criteria import read_fitted
from jhmm.learning.em import run_em, to_fit
from jhmm.learning.loop import Run
from jhmm.learning.outcome import Fit
from jhmm.learning.setup import (
    EM_OPTIONS,
    Plan,
    count_observations,
    require_observations,
    with_ties_met,
)
from jhmm.memory import require_room
from jhmm.models.base import Generative, Model, as_generative
from jhmm.models.preparation import prepare_as_trained
from jhmm.numerics import is_traced, ranges
from jhmm.parameters.checks import read_count
from jhmm.parameters.part import refuse_unknown


@functools.partial(compiled, runs=1)
def _replicates(
    key: Array,
    model: Generative,
    rows: Steps,
    grouping: Grouping,
    places: Array,
    weights: Array | None,
    *,
    count: int,
    sizes: tuple[int, ...],
) -> tuple[Generative, Packed, Array]:
    """Return the model, the data drawn and their number of observations, each along a leading axis."""

    def draw(key: Array) -> tuple[Generative, Packed, Array]:
        drawn = replicate(key, model, rows, grouping, places)[1]
        packed = remember(model.observer, pack(drawn, drawn.blanks(), np.array(sizes), None, weights))
        return model, packed, count_observations(packed)

    return mapped(draw)(jax.random.split(key, count))


@functools.partial(compiled, runs=1)
def _to_fits(runs: Run, starts: Generative, packed: Packed, sizes: Array, plan: Plan) -> Fit:
    return mapped(to_fit, (0, 0, 0, 0, None))(runs, starts, packed, sizes, plan)


def bootstrap(key: Array, model: Fit | Model, data: Native, num_samples: int = 200, **options: Any) -> Fit:
    """Measure a fit's uncertainty by the parametric bootstrap: draw new data sets from the model, and refit it to each.

    Each data set is drawn as by `sample(key, model, like=data)`, with the data's lengths, gaps, covariates and times.
    Steps that have a label get the state drawn. Steps that have a set of states keep it if it holds the state drawn,
    and otherwise get its complement. A sequence of weight 3 is drawn three times. All refits run together, by EM from
    the given model.

    Args:
        model: A fitted model, or a `Fit`, whose `freeze`, `tie` and `prior` are then used too.
        options: Those of `fit_em`.

    Returns:
        A `Fit` with a leading axis [num_samples]. The spread of `.model` along that axis is the uncertainty.
    """
    refuse_unknown(options, EM_OPTIONS, "bootstrap")
    given, plan, _, population = read_fitted(model, **options)
    if population is not None:
        raise ValueError("bootstrap draws no random effects; use jhmm.confidence_intervals and jhmm.scale_intervals.")
    model = with_ties_met(
        as_generative(given, "A {} is conditional on its observations, so it cannot draw new ones to bootstrap."), plan
    )
    batch, num_samples = prepare_as_trained(model, data), read_count(num_samples, "num_samples")
    packed = batch.packed
    if is_traced(packed.lengths, packed.offsets, packed.weights):
        raise ValueError("bootstrap lays its data sets out by the lengths and weights, so those cannot be traced.")
    require_observations(batch)

    lengths = np.asarray(packed.lengths, int)
    weights = np.ones(len(batch)) if packed.weights is None else np.asarray(packed.weights, float)
    copies = np.ceil(weights) * (lengths > 0)
    require_room((num_samples, int(copies @ lengths), 8), "The bootstrap's data sets")
    chosen = np.repeat(np.arange(len(batch)), copies.astype(int))
    sizes = lengths[chosen]
    shares = None if packed.weights is None else weights[chosen] / copies[chosen]
    rows = (packed if is_traced(packed) else packed.on_host()).take(ranges(np.asarray(packed.offsets)[chosen], sizes))
    grouping = Grouping.of(model, np.cumsum(sizes) - sizes, sizes, sizes.max())
    places = ranges(np.asarray(grouping.firsts), sizes)

    def refit(plan: Plan) -> Fit:
        models, drawn, size = _replicates(
            key, model, rows, grouping, places, shares, count=num_samples, sizes=tuple(sizes.tolist())
        )
        return _to_fits(
            run_em(models, drawn, size, plan, ("samples",)), models, drawn, size, plan.replace(progress=False)
        )

    rehearse(refit, plan.replace(progress=False))
    return refit(plan)
