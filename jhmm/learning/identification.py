"""Refuse covariates whose weights the data cannot tell apart."""

import numpy as np

from jhmm.data.containers import Batch
from jhmm.data.covariates import names_of, refuse_redundant
from jhmm.data.table import unpack
from jhmm.engine import Shards
from jhmm.models.base import Model
from jhmm.models.encoding import rows_read
from jhmm.numerics import is_traced
from jhmm.parameters.linear import Sloped
from jhmm.parameters.rules import Rules, joined


def require_distinct_covariates(model: Model, batch: Batch | Shards, rules: Rules) -> None:
    """Refuse a covariate that is constant, or follows from others, in the rows that some part is to be fitted to.

    A prior, or frozen weights, may tell them apart. Also refuse one so far from 0 that an intercept could overflow.
    """
    if not isinstance(batch, Batch) or batch.packed.inputs.covariates is None or is_traced(batch):
        return
    table = unpack(batch)
    counted = True if table.weights is None else np.repeat(np.asarray(table.weights) > 0, table.sizes)
    for path, part, rows in rows_read(model, table.steps, table.starts()):
        if not isinstance(part, Sloped) or not rules.trains(weights := joined(path, part.own_fields()["weights"])):
            continue
        values = np.asarray(part.select(table.steps.covariates), float)[np.asarray(rows) & counted]
        has_intercept = rules.movable(part.pairing.intercepts_of(weights)) is True
        if has_intercept and len(values):
            part.require_held(values)
        # With few rows, no one column is to blame.
        if rules.movable(weights) is True and not rules.of(path).priors and len(values) > values.shape[1]:
            refuse_redundant(values, part.columns or names_of(table.steps.covariates), has_intercept, part.title())
