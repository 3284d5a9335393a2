"""Use plain probabilities where they are proved exact, and log space everywhere else."""

from collections.abc import Callable
from typing import TypeVar

from jax import Array

from jhmm import control
from jhmm.chain.definition import Chain
from jhmm.chain.semirings import LINEAR, LOG
from jhmm.engine.blocks import blocks_to_rows
from jhmm.engine.filtering import Filter, Keep, run_filter
from jhmm.engine.packing import Packed, unjoined
from jhmm.engine.program import own_program
from jhmm.engine.strategy import arranged
from jhmm.memory import require_room
from jhmm.numerics import any_mapped, with_derivatives_of
from jhmm.struct import Tree

Result = TypeVar("Result")
Finish = Callable[..., Result]
"""Maps (filter, chain, data, more arguments) to a result that does not depend on the lanes' shape."""

MOST_MOVES_IN_LOGS = 1 << 17  # steps times K**2, up to which a fast gradient takes longer to compile than it saves


def in_logs(finish: Finish[Result], keep: Keep, chain: Chain, data: Packed, *args: Tree) -> Result:
    """Finish from a forward pass in log space, step after step. That needs no proof, and has all derivatives."""
    data = unjoined(data)
    return finish(run_filter(LOG, chain, data, keep), chain, data, *args)


def if_proved(attempt: Filter, finish: Finish[Result], keep: Keep, chain: Chain, data: Packed, *args: Tree) -> Result:
    """Finish from a fast forward pass if its proof holds, and from a new one in log space if not."""
    if not attempt.strategy.can_underflow:
        return finish(attempt, chain, data, *args)
    return control.cond(
        any_mapped(~attempt.proved),
        lambda: in_logs(finish, keep, chain, data, *args),
        lambda: finish(attempt, chain, data, *args),
    )


def guarded(finish: Finish[Result], keep: Keep, chain: Chain, data: Packed, *args: Tree) -> Result:
    """Run the fast pass, with log space in a branch beside it."""
    if (data := arranged(chain, data)).in_logs:
        return in_logs(finish, keep, chain, data, *args)
    return if_proved(run_filter(LINEAR, chain, data, keep), finish, keep, chain, data, *args)


def exactly(finish: Finish[Result], keep: Keep, chain: Chain, data: Packed, *args: Tree) -> Result:
    """Return `finish(filter, chain, data, ...)` for an exact filter. Its derivatives come from log space."""
    program, data = own_program(), arranged(chain, data)
    if data.in_logs or (program is not None and not program.optimistic):
        return in_logs(finish, keep, chain, data, *args)
    if program is None:
        both = with_derivatives_of(lambda *a: in_logs(finish, keep, *a), lambda *a: guarded(finish, keep, *a))
        return both(chain, data, *args)
    attempt = run_filter(LINEAR, chain, data, keep)
    program.proofs.append(attempt.proved)
    return finish(attempt, chain, data, *args)


def for_derivatives(data: Packed, num_states: int, order: int) -> Packed:
    """Return data for a program that will only take derivatives of this order, without the passes that it can spare.

    Second derivatives run in log space anyway.
    """
    small = own_program() is not None and data.num_rows * num_states**2 <= MOST_MOVES_IN_LOGS
    return data.replace_unchecked(in_logs=True) if order > 1 or small else data


def filter_rows(chain: Chain, data: Packed) -> tuple[Array, Array, Array, Array]:
    """Return the log predicted and filtered states, [R, K], the log normalisers, [R], and their totals, [N]."""
    require_room((3, data.num_rows, chain.num_states), "The filtered and predicted distributions")
    return exactly(lambda filter_, *_: (*blocks_to_rows(filter_.kept), filter_.log_partitions), "logs", chain, data)


def log_normalizers(chain: Chain, data: Packed) -> Array:
    """Return log p(x_t | the past), [R]."""
    return exactly(lambda filter_, *_: blocks_to_rows(filter_.kept[0]), "normalizers", chain, data)
