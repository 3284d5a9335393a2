"""Training on data whose states are all known."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.chain.views import like_labels
from jhmm.data.arrays import refuse
from jhmm.data.table import cast_labels
from jhmm.engine import Packed, compiled
from jhmm.learning.em import run_em, to_fit
from jhmm.learning.identification import require_distinct_covariates
from jhmm.learning.outcome import Fit, Status
from jhmm.learning.setup import Plan, checked_for_rounding, count_observations, read_plan, require_possible
from jhmm.learning.starts import FamilyLike, draw_start, read_blueprint, read_for
from jhmm.models.starts import Blueprint, is_template
from jhmm.numerics import is_traced
from jhmm.parameters.part import Part
from jhmm.parameters.prior_reading import PriorLike
from jhmm.parameters.reading import PathsLike, TiesLike


@compiled
def _unless_unlabelled(status: Array, packed: Packed) -> Array:
    real = packed.marks().real
    unlabelled = jnp.array([jnp.any(real & (labels < 0)) for labels in jax.tree.leaves(packed.rows().labels)]).any()
    return jnp.where(unlabelled, Status.FAILED.value, status)


def _count_states(labels: np.ndarray, allowed: np.ndarray | None) -> int:
    return int(np.max(labels, initial=0)) + 1 if allowed is None else allowed.shape[1]


def _count(blueprint: Blueprint, packed: Packed, plan: Plan) -> Fit:
    blueprint = blueprint.replace(drawn=blueprint.drawn & {"emission"}, rules=plan.rules.replace(priors={}))
    size = count_observations(packed)
    key = jax.random.key(0)
    run = run_em(draw_start(key, key, 0, blueprint, packed, labelled=True), packed, size, plan)
    return to_fit(run._replace(status=_unless_unlabelled(run.status, packed)), blueprint.model, packed, size, plan)


def fit_supervised(
    family: FamilyLike,
    data: Any,
    num_states: Any = None,
    *,
    prior: PriorLike = None,
    freeze: PathsLike = (),
    tie: TiesLike = (),
    **options: Any,
) -> Fit:
    """Fit a model to data in which every step is labelled with its state, by counting and normalising.

    A state that is never left in the data gets equal probabilities of moving to each state. One that never occurs gets
    the emission of all the data together. `prior`, `freeze` and `tie` are as for `fit_em`.

    Args:
        family: The emission, as for `fit`.
        data: One sequence or many, with `labels=`.
        num_states: K. By default it is the largest label plus one.
        options: `model=`, `initial=`, `transition=`, `final=` and the family's own options, as for `fit`.

    >>> import jhmm
    >>> data = jhmm.sequence([0, 0, 1, 1, 1], labels=[0, 0, 1, 1, 1])
    >>> jhmm.fit_supervised(jhmm.emissions.Categorical, data).model.transition.matrix.round(3).tolist()
    [[0.5, 0.5], [0.0, 1.0]]
    """
    data, table = read_for(family, data)
    steps = data.packed.inputs if table is None else table.steps
    labels = cast_labels(steps.labels)
    if labels is None:
        raise ValueError("fit_supervised needs labels; pass jhmm.sequence(x, labels=) or jhmm.batch(xs, labels=).")
    if table is not None and not is_traced(labels, table.lengths):
        for known in jax.tree.leaves(labels):
            refuse(
                known < 0,
                known,
                "labels",
                "but fit_supervised needs them all; use fit if some are unknown, or are sets of several states",
                table.place,
            )
        transition = options.get("transition")
        if num_states is None and (transition is None or is_template(transition)) and not isinstance(family, Part):
            num_states = jax.tree.map(_count_states, labels, like_labels(steps.allowed, labels))
            num_states = num_states.get("state") if isinstance(num_states, dict) else num_states
    blueprint, batch = read_blueprint(family, data, num_states, options, ("freeze", "tie", "prior"))
    plan = read_plan(blueprint.model, freeze=freeze, tie=tie, prior=prior, tol=1e-10, accelerate=False)
    require_distinct_covariates(blueprint.model, batch, plan.rules)
    # One EM step gives the counts. More matter where the first only finds the means to centre on, and where
    # the M-step is not in closed form, as for gaps under a full covariance or a mixture in each state.
    result = _count(blueprint, batch.packed, plan)
    require_possible(result.log_likelihood, result.model, batch)
    return checked_for_rounding(result, batch)
