"""What the past says about the next step."""

import jax
import jax.numpy as jnp
from jax import Array

from jhmm.chain.definition import Chain
from jhmm.chain.forward import step as forward_step
from jhmm.chain.semirings import LOG
from jhmm.data.containers import Steps
from jhmm.data.frames import Native
from jhmm.data.lags import following_lags
from jhmm.emissions.scoring import as_lags, looks_back
from jhmm.engine import Packed, compiled, log_normalizers
from jhmm.inference.queries import require_generative
from jhmm.models.base import Model
from jhmm.models.preparation import prepare
from jhmm.struct import Tree


def surprise(model: Model, data: Native) -> Tree:
    """Return how unexpected each step is, [T]: -log p(x_t | the steps before t).

    It is 0 at a missing step. From a step that the model cannot produce onwards, it is inf.
    """
    batch = prepare(model, data)
    return batch.per_step(_surprise(model, batch.packed))


@compiled
def _surprise(model: Model, packed: Packed) -> Array:
    chain = model.chain(packed.inputs)
    require_generative(chain)
    return 0 - log_normalizers(chain.replace(log_final=None), packed)


def lags_after(model: Model, packed: Packed) -> Tree:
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
