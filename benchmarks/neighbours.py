"""The cost of a step on either side of each size at which the engine changes its strategy."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jhmm
from benchmarks import contenders, workloads
from benchmarks.timing import best_times

Shape = tuple[int, int, int]  # sequences, steps, states
QUERIES = (jhmm.em_step, jhmm.viterbi, jhmm.log_likelihood)
IN_ONE_CALL = (
    *(((200, 200, states), (200, 200, states + 1)) for states in (4, 8, 16, 32)),
    *(((count, 2000, 5), (count + 1, 2000, 5)) for count in (7, 32)),
    ((32, 200, 5), (33, 200, 5)),
    ((128, 200, 5), (136, 200, 5)),
    ((256, 200, 5), (264, 200, 5)),
    ((2048, 50, 5), (2049, 50, 5)),
    ((1, 8192, 5), (1, 8193, 5)),
    ((1, 16_384, 5), (1, 16_385, 5)),
)
UNDER_VMAP = (((7, 2000, 3), (8, 2000, 3)), ((200, 200, 16), (200, 200, 17)))


def _calls(shape: Shape, is_mapped: bool) -> list[Callable[[], object]]:
    work = workloads.gaussian("neighbours", "dense", (*shape, 1), np.random.default_rng(0))
    model = contenders.jhmm_model(work)
    if not is_mapped:
        return [functools.partial(query, model, contenders.jhmm_data(work)) for query in QUERIES]
    series = jnp.asarray(np.stack(work.sequences)[..., 0])
    return [functools.partial(jax.jit(jax.vmap(query, (None, 0))), model, series) for query in QUERIES]


def run() -> None:
    """Print the cost of a step of the second shape over that of the first."""
    print(f"{__doc__}\n\n| Sequences, steps, K | Beside | {' | '.join(contenders.TASKS)} |\n" + "| --- " * 5 + "|")
    for pairs, is_mapped in ((IN_ONE_CALL, False), (UNDER_VMAP, True)):
        for first, second in pairs:
            calls = zip(_calls(first, is_mapped), _calls(second, is_mapped), strict=True)
            times = [best_times(dict(enumerate(both)), rounds=2) for both in calls]
            steps = first[0] * first[1] / (second[0] * second[1])
            ratios = " | ".join(f"{steps * each[1] / each[0]:.2f}" for each in times)
            print(f"| {first}{' under vmap' * is_mapped} | {second} | {ratios} |", flush=True)
    print()
