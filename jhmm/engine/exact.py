"""Use plain probabilities where they are proved exact, and log space everywhere else."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array, lax

from jhmm import control
from jhmm.chain.definition import Chain
from jhmm.chain.semirings import LINEAR, LOG
from jhmm.engine import proof
from jhmm.engine.blocks import blocks_to_rows
from jhmm.engine.filtering import Filter, Keep, run_filter
from jhmm.engine.packing import Packed, unjoined
from jhmm.engine.program import own_program
from jhmm.engine.strategy import arranged
from jhmm.engine.tiles import Results, by_tile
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


def differentiable(finish: Finish[Result], keep: Keep, chain: Chain, data: Packed, *args: Tree) -> Result:
    """As `guarded`, in passes that JAX can differentiate.

    The proof has a pass to itself, as the NaN of a failed one would spoil the derivatives. It asks for more, so that
    those stay in range too.
    """
    is_tiny = data.num_rows * chain.num_states**2 <= MOST_MOVES_IN_LOGS // 16  # a user's `vmap` may hide more
    if (data := arranged(chain, data)).in_logs or keep == "logs" or is_tiny:
        return in_logs(finish, keep, chain, data, *args)
    constant = lax.stop_gradient((chain, unjoined(data).replace_unchecked(is_differentiated=False)))
    proved = run_filter(LINEAR, *constant, "nothing", proof.ROOM_FOR_DERIVATIVES).proved
    data = unjoined(data).replace_unchecked(is_differentiated=True)
    return control.cond(
        any_mapped(~proved),
        jax.checkpoint(lambda: in_logs(finish, keep, chain, data, *args)),  # which then stores nothing while unused
        lambda: finish(run_filter(LINEAR, chain, data, keep), chain, data, *args),
    )


def exactly(finish: Finish[Results], keep: Keep, chain: Chain, data: Packed, *args: Tree) -> Results:
    """Return `finish(filter, chain, data, ...)` for an exact filter, tile by tile."""
    return by_tile(functools.partial(exactly_at_once, finish, keep), chain, data, *args)


def exactly_at_once(finish: Finish[Result], keep: Keep, chain: Chain, data: Packed, *args: Tree) -> Result:
    """As `exactly`, for all lanes together."""
    program, data = own_program(), arranged(chain, data)
    if data.in_logs or (program is not None and not program.optimistic):
        return in_logs(finish, keep, chain, data, *args)
    if data.is_differentiated:
        return differentiable(finish, keep, chain, data, *args)
    if program is None:
        both = with_derivatives_of(lambda *a: differentiable(finish, keep, *a), lambda *a: guarded(finish, keep, *a))
        return both(chain, data, *args)
    attempt = run_filter(LINEAR, chain, data, keep)
    program.proofs.append(attempt.proved)
    return finish(attempt, chain, data, *args)


def for_derivatives(data: Packed, num_states: int, order: int) -> Packed:
    """Return data for a program that will only take derivatives of this order, without the passes that it can spare."""
    if own_program() is not None and data.num_rows * num_states**2 <= MOST_MOVES_IN_LOGS:
        return data.replace_unchecked(in_logs=True, is_differentiated=True)
    return data.replace_unchecked(is_differentiated=order > 1)


def in_log_space(data: Packed) -> Packed:
    """Return data for which plain probabilities are not worth a try."""
    return data.replace_unchecked(in_logs=True)


def _as_kept(filter_: Filter, chain: Chain, data: Packed) -> Results:
    return Results(filter_.log_partitions, blocks_to_rows(filter_.kept))


def filter_rows(chain: Chain, data: Packed) -> tuple[Array, Array, Array, Array]:
    """Return the log predicted and filtered states, [R, K], the log normalisers, [R], and their totals, [N]."""
    require_room((3, data.num_rows, chain.num_states), "The filtered and predicted distributions")
    totals, (predicted, filtered, normalizers), _ = exactly(_as_kept, "logs", chain, data)
    return predicted, filtered, normalizers, totals


def log_normalizers(chain: Chain, data: Packed) -> Array:
    """Return log p(x_t | the past), [R]."""
    return exactly(_as_kept, "normalizers", chain, data).by_row[0]
