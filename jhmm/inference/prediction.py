"""What the past says about the next steps."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jhmm.chain.definition import Chain
from jhmm.chain.queries import compiled, filter_slots, log_normalizers
from jhmm.chain.rings import LOG
from jhmm.data.lanes import Lanes
from jhmm.emissions.base import Emission
from jhmm.models.base import Model, prepare
from jhmm.models.hmm import HMM
from jhmm.numerics import einsum, logsumexp
from jhmm.parameters.checks import read_count
from jhmm.struct import Struct


class Forecast(Struct):
    """The next H steps. For many sequences, each array has a leading axis [N]."""

    log_marginals: Array  # [H, K]
    mean: Array  # [H, ...], the expected observation
    emission: Emission

    @property
    def marginals(self) -> Array:
        """The distribution of the state at each step ahead, [H, K]."""
        return jnp.exp(self.log_marginals)

    def log_prob(self, values: Any) -> Array:
        """Return the log density of each of n values, at each step ahead, [H, n]."""
        return logsumexp(
            jnp.add(*jnp.broadcast_arrays(self.log_marginals[..., None, :], self.emission.log_prob(values))), -1
        )


def surprise(model: Model, data: Any) -> Any:
    """Return -log p(x_t | x before t), [T]. It is 0 at a missing step, and inf from an impossible one on."""
    batch = prepare(model, data)
    return batch.per_step(_surprise(model, batch.lanes))


@compiled
def _surprise(chain: Chain, lanes: Lanes) -> Array:
    return 0 - log_normalizers(chain.replace(log_final=None), lanes)


def predict_next(chain: Chain, lanes: Lanes, log_filtered: Array) -> Array:
    """Return the log distribution of the state after each sequence, [K, N], from the filter in slot order."""
    last = log_filtered[lanes.offsets + lanes.lengths - 1].T
    return chain.predictor(LOG)(last, lanes.lengths == 0, None)


@functools.partial(compiled, static_argnums=2)
def _states_ahead(chain: Chain, lanes: Lanes, horizon: int) -> Array:
    push = chain.transition.pusher(LOG)

    def step(log_probs: Array, _: None) -> tuple[Array, Array]:
        log_probs = log_probs - LOG.sum(log_probs)[None]  # NaN after an impossible sequence
        return push(log_probs, None), log_probs

    first = predict_next(chain, lanes, filter_slots(chain, lanes)[0][1])
    return jnp.moveaxis(lax.scan(step, first, length=horizon)[1], -1, 0)


def forecast(model: HMM, data: Any, horizon: int = 1) -> Forecast:
    """Predict the `horizon` steps after the data: `.marginals`, [H, K], `.mean`, and `.log_prob(values)`.

    >>> import jhmm
    >>> model = jhmm.HMM([1, 0], [[0, 1], [1, 0]], jhmm.emissions.Poisson([1, 9]))
    >>> jhmm.forecast(model, [0], horizon=2).mean.tolist()
    [9.0, 1.0]
    """
    batch = prepare(model, data)
    log_marginals = batch.per_sequence(_states_ahead(model, batch.lanes, read_count(horizon, "horizon")))
    means = model.emission.mean()
    mean = einsum("...k,kd->...d", jnp.exp(log_marginals), means.reshape(len(means), -1))
    return Forecast(log_marginals, mean.reshape(*mean.shape[:-1], *means.shape[1:]), model.emission)
