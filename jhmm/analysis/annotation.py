"""Decoded states as a table that lines up with the caller's own."""

from collections.abc import Mapping

import numpy as np

from jhmm.data.containers import Batch
from jhmm.data.frames import Native
from jhmm.data.origins import table_like
from jhmm.data.ragged import Ragged
from jhmm.engine import rehearse
from jhmm.inference.posterior import smooth, viterbi
from jhmm.learning.setup import require_possible
from jhmm.models.base import Model, Trained, model_in
from jhmm.models.preparation import prepare
from jhmm.numerics import is_traced
from jhmm.parameters.part import by_name
from jhmm.struct import Tree


def _by_chain(results: Tree) -> dict[str, Ragged]:
    """Return a result for each chain, by the ending of its columns' names."""
    if not isinstance(results, Mapping | tuple):
        return {"": results}
    return {f"_{name}": each for name, each in by_name(results).items()}


def _columns(model: Model, batch: Batch) -> dict[str, np.ndarray]:
    rehearse(lambda: (smooth(model, batch), viterbi(model, batch)))
    smoothed = smooth(model, batch)
    require_possible(np.asarray(smoothed.log_likelihood).sum(), model, batch)
    paths = _by_chain(viterbi(model, batch).states)
    columns = {f"state{chain}": np.asarray(states.to_rows(), np.int64) for chain, states in paths.items()}
    for chain, marginals in _by_chain(smoothed.marginals).items():
        by_state = np.asarray(marginals.to_rows(), float).T
        columns |= {f"posterior{chain}_{state}": own for state, own in enumerate(by_state)}
    return columns


def annotate(model: Model | Trained, data: Native) -> Native:
    """Return a table with a row for each row of the data: its `state` on the most probable path, and its posteriors.

    The posterior of state k is the column `posterior_k`. With several chains, the columns of chain c are `state_c` and
    `posterior_c_k`.

    The table is of the data's own library, such as Polars, and of pandas for plain arrays. For one sequence, or a table
    passed to `split`, it has the rows in their original order with any pandas index. Other sequences follow one
    another, and are numbered by `sequence`, which is a level of the index in pandas and a column elsewhere.

    >>> import jhmm, pandas as pd
    >>> model = jhmm.HMM([0.6, 0.4], [[0.9, 0.1], [0.2, 0.8]], jhmm.emissions.Normal([0, 3], [1, 1]))
    >>> jhmm.annotate(model, pd.Series([0, 1, 3, 3], index=list("abcd"))).state.to_dict()
    {'a': 0, 'b': 0, 'c': 1, 'd': 1}
    """
    model = model_in(model)
    batch = prepare(model, data)
    if is_traced(model, batch):
        raise ValueError("annotate makes a table, so call it outside jit, vmap and grad.")
    return table_like(_columns(model, batch.replace(single=False)), data, batch)
