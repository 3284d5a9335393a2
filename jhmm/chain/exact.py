"""Use plain probabilities where they are proved exact, and log space everywhere else."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax

from jhmm.chain.definition import Chain
from jhmm.chain.filtering import Filter, Keep, run_filter
from jhmm.chain.rings import LINEAR, LOG
from jhmm.data.lanes import Lanes
from jhmm.numerics import any_mapped

Result = TypeVar("Result")


def settle(finish: Callable[[Filter], Result], attempt: Filter, chain: Chain, lanes: Lanes, keep: Keep) -> Result:
    """Finish from a linear forward pass if its proof holds, and from a new one in log space if not."""
    return lax.cond(
        any_mapped(~attempt.proved), lambda: finish(run_filter(LOG, chain, lanes, keep)), lambda: finish(attempt)
    )


def exactly(finish: Callable[..., Result], keep: Keep, chain: Chain, lanes: Lanes, *args: Any) -> Result:
    """Return `finish(filter, chain, lanes, *args)` for an exact filter.

    Derivatives always come from log space: the proof covers values only.
    """

    def in_logs(chain: Chain, lanes: Lanes, *args: Any) -> Result:
        return finish(run_filter(LOG, chain, lanes, keep), chain, lanes, *args)

    @jax.custom_jvp
    def fast(chain: Chain, lanes: Lanes, *args: Any) -> Result:
        attempt = run_filter(LINEAR, chain, lanes, keep)
        return settle(lambda filter_: finish(filter_, chain, lanes, *args), attempt, chain, lanes, keep)

    fast.defjvp(lambda primals, tangents: jax.jvp(in_logs, primals, tangents))
    return fast(chain, lanes, *args)
