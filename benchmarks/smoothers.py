"""Smoothing beside Dynamax's sequential and parallel smoothers, which is the comparison that matters on a GPU."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jhmm
from benchmarks import contenders, workloads
from benchmarks.timing import best_times, timed
from benchmarks.workloads import Workload

NAMES = ("batch", "speech", "long")
MOST_SERIAL_STEPS = 20_000


def dynamax_smoother(smoother: Callable[..., object], work: Workload, num_steps: int) -> Callable[[], jax.Array]:
    """Return a call that gives the marginals of the first steps, [N, T, K], from the observations."""

    @jax.jit
    def marginals(initial: jax.Array, matrix: jax.Array, means: jax.Array, x: jax.Array) -> jax.Array:
        def one(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            posterior = smoother(initial, matrix, jax.scipy.stats.norm.logpdf(x[:, None], means[None]).sum(-1))
            return posterior.smoothed_probs, posterior.trans_probs

        return jax.vmap(one)(x)

    arrays = work.initial, work.matrix, work.emission, np.stack(work.sequences)[:, :num_steps]
    return functools.partial(marginals, *map(jnp.asarray, arrays))


def measure(work: Workload) -> str:
    from dynamax.hidden_markov_model import hmm_smoother, parallel_hmm_smoother

    num_steps, ours = len(work.sequences[0]), functools.partial(jhmm.smooth, contenders.jhmm_model(work))
    serial_steps = min(num_steps, MOST_SERIAL_STEPS)
    calls = {
        "jhmm": functools.partial(ours, contenders.jhmm_data(work)),
        "sequential": dynamax_smoother(hmm_smoother, work, serial_steps),
        "parallel": dynamax_smoother(parallel_hmm_smoother, work, num_steps),
    }
    result, first_call = timed(calls["jhmm"])
    marginals = np.reshape(result.marginals.to_rows(), (len(work.sequences), num_steps, -1))
    with jax.default_matmul_precision("highest"):
        settled = serial_steps if serial_steps == num_steps else serial_steps // 2
        np.testing.assert_allclose(marginals[:, :settled], calls["sequential"]()[0][:, :settled], atol=1e-3)
    error = np.abs(marginals - calls["parallel"]()[0]).max()
    times = best_times(calls)
    times["sequential"] *= num_steps / serial_steps
    cells = " | ".join(f"{1e3 * each:.2f}" for each in times.values())
    ratio = min(times["sequential"], times["parallel"]) / times["jhmm"]
    return f"{ratio:.1f}x | {cells} | {error:.1g} | {first_call:.1f}"


def run() -> None:
    """The sequential smoother's time on `long` is scaled up from its first steps."""
    print("| Workload | Model | Ratio | jhmm, ms | Sequential, ms | Parallel, ms | Its error | First call, s |")
    print("| --- " * 8 + "|")
    for name in NAMES:
        for kind in workloads.KINDS:
            print(f"| {name} | {kind} | {measure(workloads.make(name, kind))} |", flush=True)
