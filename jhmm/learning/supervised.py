"""Training on data whose states are all known."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jhmm.data.arrays import refuse
from jhmm.data.containers import Batch
from jhmm.data.lanes import Lanes
from jhmm.data.reading import read
from jhmm.data.table import cast_labels, unpack
from jhmm.learning.em import run_em, to_fit
from jhmm.learning.outcome import Fit, Status
from jhmm.learning.setup import Plan, read_plan, require_possible
from jhmm.learning.starts import Blueprint, excerpt, read_blueprint, start_emission
from jhmm.numerics import in_working_precision, is_traced
from jhmm.parameters.part import Part


@jax.jit
def _count(blueprint: Blueprint, lanes: Lanes, plan: Plan) -> Fit:
    model, lanes = in_working_precision((blueprint.model, lanes))
    if blueprint.draw_emission:
        rows = excerpt(model, lanes)
        model = start_emission(model, rows, rows.labels)
    run = run_em(model, lanes, plan)
    status = jnp.where(run.status == Status.OUT_OF_STEPS, Status.CONVERGED.value, run.status)
    unlabelled = jnp.any(lanes.marks().real & (lanes.inputs.labels < 0))
    return to_fit(run._replace(status=jnp.where(unlabelled, Status.FAILED.value, status)), lanes, plan)


def fit_supervised(
    family: Any, data: Any, num_states: int | None = None, *, prior: Any = None, freeze: Any = (), **options: Any
) -> Fit:
    """Count and normalise, on data with a label at every step. `num_states` defaults to the largest label plus one.

    It takes `initial=`, `transition=`, `final=` and the family's options as `fit` does. A state that is never
    left moves to all alike, and one that never occurs emits what the data do as a whole.

    >>> import jhmm
    >>> data = jhmm.sequence([0, 0, 1, 1, 1], labels=[0, 0, 1, 1, 1])
    >>> jhmm.fit_supervised(jhmm.emissions.Categorical, data).model.transition.matrix.round(3).tolist()
    [[0.5, 0.5], [0.0, 1.0]]
    """
    table = (None if is_traced(data) else unpack(data)) if isinstance(data, Batch) else read(data)
    labels = cast_labels((data.lanes.inputs if table is None else table.steps).labels)
    if labels is None:
        raise ValueError("fit_supervised needs labels; pass jhmm.sequence(x, labels=) or jhmm.batch(xs, labels=).")
    if table is not None and not is_traced(labels, table.lengths):
        refuse(
            labels < 0, labels, "labels", "but fit_supervised needs them all; use fit if some are unknown", table.place
        )
        if num_states is None and isinstance(options.get("transition"), type | None) and not isinstance(family, Part):
            num_states = int(np.max(labels, initial=0)) + 1
    blueprint, batch = read_blueprint(family, data, num_states, **options)
    # One EM step gives the counts. More matter where the first only finds the means to centre on, and where
    # the M-step is not in closed form: for gaps under a full covariance, or a stationary start.
    result = _count(blueprint, batch.lanes, read_plan(blueprint.model, freeze, prior, max_steps=100, tol=1e-10))
    require_possible(result.log_likelihood, result.model, batch)
    return result
