"""Draw a path from the posterior, and sum statistics along it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm.chain.definition import Chain
from jhmm.chain.expectations import Expected
from jhmm.chain.operators import Matrix, Redraw
from jhmm.engine.blocks import Block, block_moves, walk
from jhmm.engine.exact import exactly_at_once, guarded
from jhmm.engine.filtering import Filter
from jhmm.engine.packing import Packed
from jhmm.engine.paths import trace_back
from jhmm.engine.program import own_program
from jhmm.engine.smoothing import Posterior
from jhmm.engine.strategy import from_columns, to_columns
from jhmm.engine.tiles import Results, Seed, by_tile
from jhmm.numerics import safe_ratio
from jhmm.struct import Tree

SummarizeDraw = Callable[[Array, Expected], Tree]
"""As `Summarize`, with a key for whatever else is to be drawn at those steps."""


def _along_a_draw(filter_: Filter, chain: Chain, data: Packed, seed: Seed, summarize: SummarizeDraw) -> Results:
    """The path is taken as a posterior that is certain, so statistics come from it as they do in EM."""
    how, (path_key, own_key) = filter_.strategy, jax.random.split(seed.key)
    path, earliest, _ = trace_back(filter_, chain, data, path_key)
    before = jnp.concatenate([earliest[None], lax.collapse(path, 0, 2)[:-1]]).reshape(path.shape)
    is_matrix = type(chain.transition) is Matrix
    if is_matrix:  # with weights of 1, its counts come out whole
        chain = chain.replace(transition=Matrix(jnp.zeros_like(chain.transition.log_weights)))

    def visit(_: None, block: Block, states: tuple[Array, Array]) -> tuple[None, Tree, None]:
        left, entered = (jax.nn.one_hot(each, chain.num_states, axis=0) for each in states)
        left, ratios, marks = how.semiring.from_probabilities(left), entered, block.marks
        if how.can_underflow and not is_matrix:
            own, inputs = block_moves(how, chain, block)
            predicted = own.transition.step(how.wide)(*to_columns((left, inputs)))
            ratios = safe_ratio(entered, from_columns(predicted, marks.real.shape))
        expected = Posterior(how, block, left, entered, ratios, marks.spread(data.weights)[None]).expected(chain)
        if isinstance(chain.transition, Redraw):  # every step counts as a start
            expected = expected._replace(starts=to_columns(marks.real))
        return None, summarize(jax.random.fold_in(own_key, block.number), expected), None

    sums = walk(visit, None, data.replace_unchecked(joined=False), how.block_steps, (before, path)).sums
    return Results(filter_.log_partitions, None, sums)


def _of_tile(chain: Chain, data: Packed, seed: Seed, summarize: SummarizeDraw) -> Results:
    return (exactly_at_once if own_program() else guarded)(_along_a_draw, "previous", chain, data, seed, summarize)


def drawn_statistics(key: Array, chain: Chain, data: Packed, summarize: SummarizeDraw) -> tuple[Array, Tree]:
    """As `expectations`, along one path that is drawn from the posterior."""
    totals, _, statistics = by_tile(_of_tile, *lax.stop_gradient((chain, data)), Seed(key), summarize)
    return totals, statistics
