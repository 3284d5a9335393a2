"""Warm calls off the main workloads, each beside a peer, an easier case or another checkout of jhmm."""

import functools
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jhmm
from benchmarks import contenders, slow_jobs, workloads
from benchmarks.timing import best_times
from examples.alignment import ctc_loss
from jhmm import emissions, transitions

HERE = Path(__file__).parents[1]

# jhmm comes from the checkout, and the jobs then from here.
_IN_CHECKOUT = (
    "import sys, jhmm; sys.path[0] = sys.argv[1]; from benchmarks.slow_jobs import report; report(sys.argv[2])"
)


def _in_checkout(checkout: Path, name: str) -> tuple[np.ndarray, float]:
    """Run one of `slow_jobs` on the jhmm of a checkout. Return its figures and its time."""
    command, environment = [sys.executable, "-c", _IN_CHECKOUT, str(HERE), name], os.environ | {"PYTHONPATH": "."}
    output = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True, check=True).stdout
    figures, seconds = json.loads(output)
    return np.array(figures), seconds


def beside_release(job: Callable[[], slow_jobs.Job], release: Path | None) -> str:
    figures, ours = _in_checkout(HERE, job.__name__)
    if release is None:
        return f"{ours * 1e3:.1f} | | | {slow_jobs.TARGETS[job]}x"
    expected, theirs = _in_checkout(release, job.__name__)
    np.testing.assert_allclose(figures, expected, *((1e-5,) if figures.ndim == 0 else (1e-3, 1e-5)))
    return _cells(ours, theirs, "the release", slow_jobs.TARGETS[job])


def _cells(ours: float, theirs: float, baseline: str, target: float) -> str:
    return f"{ours * 1e3:.1f} | {baseline} {theirs * 1e3:.1f} | {theirs / ours:.2f}x | {target}x"


def _race(ours: Callable[[], object], theirs: Callable[[], object], baseline: str, target: float) -> str:
    return _cells(*best_times({"ours": ours, "theirs": theirs}).values(), baseline, target)


def one_failed_proof() -> str:
    """An EM step on a left-to-right batch of 500, in which one sequence fails the proof"""
    rng, size, length = np.random.default_rng(0), 4, 200
    means = 6.0 * np.arange(size)
    model = jhmm.HMM(np.eye(size)[0], transitions.Banded.left_to_right(size, 1), emissions.Normal(means, np.ones(size)))
    easy = rng.normal(means[np.sort(rng.integers(size, size=(500, length)))])
    hard = np.concatenate([easy[:1, ::-1], easy[1:]])  # the first runs against the order of the states
    calls = [functools.partial(jhmm.em_step, model, jhmm.batch(x)) for x in (hard, easy)]
    scores = -0.5 * (hard[..., None] - means) ** 2 - 0.5 * np.log(2 * np.pi)
    with np.errstate(divide="ignore"):
        log_matrix, alpha = np.log(np.asarray(model.transition, float)), np.log(np.eye(size)[0]) + scores[:, 0]
    for t in range(1, length):
        alpha = np.logaddexp.reduce(alpha[..., None] + log_matrix, 1) + scores[:, t]
    np.testing.assert_allclose(calls[0]()[1], np.logaddexp.reduce(alpha, 1).sum(), rtol=1e-5)
    return _race(*calls, "the easy batch", 0.5)


def _lists(as_list: Callable[[jhmm.Ragged], list]) -> str:
    rng = np.random.default_rng(0)
    work = workloads.gaussian("lists", "dense", (500, 300, 4, 1), rng)
    work.sequences = [x[: rng.integers(100, 301)] for x in work.sequences]
    model, peer = contenders.jhmm_model(work), contenders.hmmlearn_calls(work)["Viterbi"]
    ends = np.cumsum([len(x) for x in work.sequences])

    def ours() -> list:
        return as_list(jhmm.viterbi(model, work.sequences).states)

    def theirs() -> list[np.ndarray]:
        return np.split(peer()[0][0], ends[:-1])

    same = np.concatenate([np.asarray(mine) == other for mine, other in zip(ours(), theirs(), strict=True)])
    np.testing.assert_array_less(0.999, same.mean(), "paths differ by more than ties explain")
    return _race(ours, theirs, "hmmlearn", 3)


def lists() -> str:
    """`viterbi` from a list of 500 arrays to a list of paths, by `to_list()`"""
    return _lists(jhmm.Ragged.to_list)


def lists_of_jax_arrays() -> str:
    """The same by iterating, which makes 500 JAX arrays"""
    return _lists(list)


def _plain_marginals(log_initial: Array, log_matrix: Array, scores: Array) -> Array:
    """Forward and backward in log space, as a user would write them."""

    def forward(alpha: Array, score: Array) -> tuple[Array, Array]:
        return (jax.nn.logsumexp(alpha[:, None] + log_matrix, 0) + score,) * 2

    def backward(beta: Array, score: Array) -> tuple[Array, Array]:
        return (jax.nn.logsumexp(log_matrix + (score + beta)[None], 1),) * 2

    first, last = log_initial + scores[0], jnp.zeros_like(log_initial)
    alphas = jnp.concatenate([first[None], jax.lax.scan(forward, first, scores[1:])[1]])
    betas = jnp.concatenate([jax.lax.scan(backward, last, scores[1:], reverse=True)[1], last[None]])
    return jax.nn.softmax(alphas + betas)


def through_marginals() -> str:
    """A gradient through `chain.smooth(...).marginals`, 32 x 200, K = 16"""
    rng = np.random.default_rng(0)
    *weights, costs = (jnp.asarray(rng.normal(size=shape)) for shape in (16, (16, 16), (32, 200, 16), (32, 200, 16)))

    def gradient_of(marginals: Callable[..., Array]) -> Callable[[], list[Array]]:
        loss = jax.jit(jax.grad(lambda weights: jnp.sum(costs * jax.vmap(marginals, (None, None, 0))(*weights))))
        return functools.partial(loss, weights)

    ours, theirs = gradient_of(lambda *each: jhmm.chain.smooth(*each).marginals), gradient_of(_plain_marginals)
    for mine, other in zip(ours(), theirs(), strict=True):
        np.testing.assert_allclose(mine, other, atol=1e-3 * abs(other).max())
    return _race(ours, theirs, "a plain scan", 1)


def ctc() -> str:
    """The CTC loss and gradient through `chain.Band`, 16 x 300 frames, 50 labels"""
    rng = np.random.default_rng(0)
    logits, labels = jnp.asarray(rng.normal(size=(16, 300, 32))), jnp.asarray(rng.integers(1, 32, (16, 50)))

    def with_gradient(losses: Callable[..., Array], *arguments: Array) -> Callable[[], tuple[Array, Array]]:
        return functools.partial(jax.jit(jax.value_and_grad(lambda *each: losses(*each).sum())), logits, *arguments)

    ours = with_gradient(jax.vmap(ctc_loss), jnp.full(16, 300), labels, jnp.full(16, 50))
    theirs = with_gradient(optax.ctc_loss, jnp.zeros((16, 300)), labels, jnp.zeros((16, 50)))
    for mine, other in zip(ours(), theirs(), strict=True):
        np.testing.assert_allclose(mine, other, rtol=1e-5, atol=1e-3)
    return _race(ours, theirs, "optax", 1)


def _neurons(as_channels: bool) -> str:
    from dynamax.hidden_markov_model import PoissonHMM

    rng, size, width = np.random.default_rng(0), 10, 100
    initial, matrix = np.full(size, 1 / size), workloads.random_matrix(rng, size, "dense")
    rates = rng.gamma(2, 1, (size, width))
    x = rng.poisson(rates[np.stack([workloads.draw_states(rng, initial, matrix, 200) for _ in range(50)])])
    if as_channels:
        emission = emissions.Independent({f"n{d:03}": emissions.Poisson(rates[:, d]) for d in range(width)})
        data = jhmm.batch([{f"n{d:03}": own[:, d] for d in range(width)} for own in x])
    else:
        emission, data = emissions.Poisson(rates), jhmm.batch(x)
    ours = functools.partial(jhmm.em_step, jhmm.HMM(initial, matrix, emission), data)

    family = PoissonHMM(size, width, emission_prior_concentration=1.0, emission_prior_rate=1e-9)
    given = {"initial_probs": initial, "transition_matrix": matrix, "emission_rates": rates}
    parameters, properties = family.initialize(**jax.tree.map(jnp.asarray, given))

    @jax.jit
    def em_step(parameters: tuple, x: Array) -> tuple[tuple, Array]:
        statistics, totals = jax.vmap(family.e_step, (None, 0))(parameters, x)
        state = family.initialize_m_step_state(parameters, properties)
        return family.m_step(parameters, properties, statistics, state)[0], totals.sum()

    theirs = functools.partial(em_step, parameters, jnp.asarray(x, float))
    (model, total), (expected, expected_total) = ours(), theirs()
    np.testing.assert_allclose(total, expected_total, rtol=1e-5)
    np.testing.assert_allclose(np.column_stack(jax.tree.leaves(model.emission)), expected.emissions.rates, rtol=1e-3)
    return _race(ours, theirs, "Dynamax", 8)


def neurons() -> str:
    """An EM step on Poisson counts of 100 neurons, 50 x 200, K = 10"""
    return _neurons(as_channels=False)


def neurons_as_channels() -> str:
    """The same through `Independent`"""
    return _neurons(as_channels=True)


def minibatches() -> str:
    """100 minibatches of 32 lengths from 5 to 1,000, through the user's `jit`"""
    rng, traces = np.random.default_rng(0), []
    model = jhmm.HMM(slow_jobs.UNIFORM, slow_jobs.ROUGH, emissions.Normal(slow_jobs.MEANS, np.ones(slow_jobs.SIZE)))

    @jax.jit
    def total(model: jhmm.HMM, data: jhmm.Batch) -> Array:
        traces.append(None)
        return jhmm.log_likelihood(model, data).sum()

    batches = [jhmm.batch([rng.normal(size=length) for length in rng.integers(5, 1001, 32)]) for _ in range(100)]
    for data in batches:
        total.trace(model, data)
    np.testing.assert_allclose(total(model, batches[0]), jhmm.log_likelihood(model, batches[0]).sum(), rtol=1e-5)
    return f"| | {len(traces)} traces | 8 at most"


ROWS = (one_failed_proof, lists, lists_of_jax_arrays, through_marginals, ctc, neurons, neurons_as_channels, minibatches)


def run(release: Path | None) -> None:
    print(f"{__doc__}\n\n| Job | jhmm, ms | Baseline, ms | Ratio | Target |\n" + "| --- " * 5 + "|")
    for job in slow_jobs.TARGETS:
        print(f"| {job.__doc__} | {beside_release(job, release)} |", flush=True)
    for row in ROWS:
        print(f"| {row.__doc__} | {row()} |", flush=True)
    print()
