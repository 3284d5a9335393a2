"""Use plain probabilities where they are proved exact, and log space everywhere else."""

from collections.abc import Callable
from typing import Any, TypeVar

from jax import lax

from jhmm.chain.definition import Chain
from jhmm.chain.filtering import Filter, Keep, run_filter
from jhmm.chain.rings import LINEAR, LOG
from jhmm.data.lanes import Lanes
from jhmm.numerics import any_mapped, with_derivatives_of

Result = TypeVar("Result")
Finish = Callable[..., Result]
"""Maps (filter, chain, lanes, more arguments) to a result that does not depend on the lanes' shape."""


def in_logs(finish: Finish[Result], keep: Keep, chain: Chain, lanes: Lanes, *args: Any) -> Result:
    """Finish from a forward pass in log space, step after step. That needs no proof, and has all derivatives."""
    lanes = lanes.unjoined()
    return finish(run_filter(LOG, chain, lanes, keep), chain, lanes, *args)


def settle(attempt: Filter, finish: Finish[Result], keep: Keep, chain: Chain, lanes: Lanes, *args: Any) -> Result:
    """Finish from a linear forward pass if its proof holds, and from a new one in log space if not."""
    return lax.cond(
        any_mapped(~attempt.proved),
        lambda: in_logs(finish, keep, chain, lanes, *args),
        lambda: finish(attempt, chain, lanes, *args),
    )


def exactly(finish: Finish[Result], keep: Keep, *args: Any) -> Result:
    """Return `finish(filter, chain, lanes, ...)` for an exact filter. Its derivatives come from log space."""

    def fast(chain: Chain, lanes: Lanes, *rest: Any) -> Result:
        return settle(run_filter(LINEAR, chain, lanes, keep), finish, keep, chain, lanes, *rest)

    return with_derivatives_of(lambda *args: in_logs(finish, keep, *args), fast)(*args)
