"""EM steps of mixtures and of factorial chains, beside their peers."""

import functools
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jhmm
from benchmarks.timing import best_times, peak_memory, timed
from benchmarks.workloads import random_matrix
from jhmm import emissions


def compare(title: str, model: Any, data: jhmm.Batch, peer: str, their_step: Callable[[], float]) -> None:
    """Print the ratio of times, once both steps have given the same log-likelihood."""
    our_step = functools.partial(jhmm.em_step, model, data)
    np.testing.assert_allclose(our_step()[1], their_step(), rtol=1e-5)
    times = best_times({"jhmm": our_step, peer: their_step})
    ratio = times[peer] / times["jhmm"]
    print(f"{title}: {ratio:.1f}x. {peer} {times[peer] * 1e3:.0f} ms, jhmm {times['jhmm'] * 1e3:.1f} ms", flush=True)


def hmmlearn_step(peer: Any, x: np.ndarray, **parameters: Any) -> float:
    """Take one step from given parameters. `fit` would first cluster the data, even when told to start from those."""
    for name, value in parameters.items():
        setattr(peer, name, np.copy(value))
    peer.n_features = x.shape[2]
    peer._check()
    statistics, total = peer._do_estep(np.concatenate(x), [x.shape[1]] * len(x))
    with np.errstate(invalid="ignore", divide="ignore"):  # it divides by the count of a state never visited
        peer._do_mstep(statistics)
    return total


def draw(model: Any, count: int, length: int) -> np.ndarray:
    keys = jax.random.split(jax.random.key(0), count)
    return np.asarray(jax.vmap(lambda key: jhmm.sample(key, model, length).observations)(keys), float)


def mixture_emissions() -> None:
    from hmmlearn.hmm import GMMHMM

    rng = np.random.default_rng(0)
    initial, matrix = np.full(8, 1 / 8), random_matrix(rng, 8, "dense")
    weights, means = rng.dirichlet([5] * 3, 8), rng.normal(scale=2, size=(8, 3, 4))
    components = emissions.DiagonalGaussian(means.reshape(24, 4), np.ones((24, 4)))
    model = jhmm.HMM(initial, matrix, emissions.Mixture(weights, components))
    x, peer = draw(model, 500, 200), GMMHMM(8, 3, covariance_type="diag", implementation="scaling")
    given = {"startprob_": initial, "transmat_": matrix, "weights_": weights, "means_": means, "covars_": 1 + 0 * means}
    step = functools.partial(hmmlearn_step, peer, x, **given)
    compare("Mixture emissions, 500 x 200 steps, K = 8, M = 3, D = 4", model, jhmm.batch(x), "hmmlearn", step)


def gaussian_mixture(kind: str, features: int) -> None:
    from sklearn.mixture import GaussianMixture

    weights, means = np.full(8, 1 / 8), np.random.default_rng(0).normal(scale=2, size=(8, features))
    spreads = np.tile(np.eye(features), (8, 1, 1)) if kind == "full" else np.ones(means.shape)
    model = jhmm.Mixture(
        weights, (emissions.Gaussian if kind == "full" else emissions.DiagonalGaussian)(means, spreads)
    )
    x, peer = draw(model, 1, 100_000)[0].astype(np.float32), GaussianMixture(8, covariance_type=kind)

    def step() -> float:
        """In float32, its faster precision. `fit` would add a second E-step."""
        peer.weights_, peer.means_, peer.precisions_cholesky_ = (np.float32(each) for each in (weights, means, spreads))
        mean, log_responsibilities = peer._e_step(x)
        peer._m_step(x, log_responsibilities)
        return mean * len(x)

    compare(
        f"Gaussian mixture, 100,000 rows, K = 8, {kind}, D = {features}", model, jhmm.batch([x]), "scikit-learn", step
    )


def binary_chains(count: int) -> tuple[jhmm.FactorialHMM, np.ndarray]:
    rng = np.random.default_rng(0)
    emission = emissions.AdditiveGaussian(rng.normal(size=(count, 2, 4)), np.eye(4))
    model = jhmm.FactorialHMM([[0.5, 0.5]] * count, [random_matrix(rng, 2, "dense") for _ in range(count)], emission)
    return model, draw(model, 1, 1000)


def factorial() -> None:
    from hmmlearn.hmm import GaussianHMM

    model, x = binary_chains(10)
    matrix, means = functools.reduce(np.kron, map(np.float64, model.transitions)), np.float64(model.emission.mean())
    given = {"startprob_": np.full(1024, 1 / 1024), "transmat_": matrix, "means_": means, "_covars_": 1 + 0 * means}
    step = functools.partial(hmmlearn_step, GaussianHMM(1024, implementation="scaling"), x, **given)
    compare("10 binary chains, 1,000 steps, D = 4", model, jhmm.batch(x), "hmmlearn", step)


def sixteen_chains() -> None:
    """Run in a process of its own, whose peak resident memory is then this job's."""
    model, x = binary_chains(16)
    seconds = min(timed(functools.partial(jhmm.em_step, model, x[0]))[1] for _ in range(2))
    print(f"16 binary chains, 1,000 steps: EM step {seconds:.1f} s, whole process {peak_memory() / 1e9:.2f} GB")


def run() -> None:
    mixture_emissions()
    gaussian_mixture("diag", 4)
    gaussian_mixture("full", 16)
    factorial()
    subprocess.run([sys.executable, "-m", __name__], check=True)


if __name__ == "__main__":
    sixteen_chains()
