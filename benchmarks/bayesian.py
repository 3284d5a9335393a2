"""Warm steps of variational Bayes beside hmmlearn's, and of Gibbs sampling beside EM's."""

import functools

import jax
import numpy as np
from hmmlearn import vhmm

import jhmm
from benchmarks.timing import best_times
from jhmm import emissions

NUM_STEPS = 20
KEY = jax.random.key(0)


def simulate(emission: emissions.Emission, count: int, length: int) -> tuple[jhmm.HMM, np.ndarray]:
    size = emission.num_states
    model = jhmm.HMM(np.full(size, 1 / size), 0.9 * np.eye(size) + 0.1 / size, emission)
    draw = jax.jit(jax.vmap(lambda key: jhmm.sample(key, model, length).observations))
    return model, np.asarray(draw(jax.random.split(KEY, count)))


def workloads() -> dict[str, tuple[jhmm.HMM, np.ndarray]]:
    rng = np.random.default_rng(0)
    gaussian = emissions.Gaussian(rng.normal(0, 2, (8, 4)), np.tile(np.eye(4), (8, 1, 1)))
    turns = 0.9 * np.linalg.qr(rng.normal(size=(50, 1, 10, 10)))[0]
    lagged = emissions.Autoregression(turns, rng.normal(size=(50, 10)), np.tile(np.eye(10), (50, 1, 1)))
    return {
        "`Gaussian`, D = 4, K = 8, 200 x 500": simulate(gaussian, 200, 500),
        "`Categorical`, V = 20, K = 8, 200 x 500": simulate(
            emissions.Categorical(rng.dirichlet([1] * 20, 8)), 200, 500
        ),
        "`Autoregression`, D = 10, K = 50, 1 x 20,000": simulate(lagged, 1, 20_000),
    }


def peer_step(model: jhmm.HMM, x: np.ndarray, data: jhmm.Batch) -> float:
    """Return the time of hmmlearn's step in its faster implementation, once its bound has agreed with jhmm's."""
    start = jhmm.fit_variational(model, data, max_steps=0)
    is_gaussian = isinstance(model.emission, emissions.Gaussian)
    kind = vhmm.VariationalGaussianHMM if is_gaussian else vhmm.VariationalCategoricalHMM
    peer = kind(model.num_states, n_iter=2, tol=-np.inf, init_params="", implementation="scaling")
    for stage, found in (("prior", start.prior), ("posterior", start.posterior)):
        values = {"startprob": found["initial"].concentrations, "transmat": found["transition"].concentrations}
        own = vars(found["emission"])
        names = {"means": "mean", "beta": "mean_count", "dof": "degrees", "scale": "scale"}
        values |= {
            name: own[field] for name, field in (names if is_gaussian else {"emissionprob": "concentrations"}).items()
        }
        for name, value in values.items():
            setattr(peer, f"{name}_{stage}_", np.array(value, float))
    peer._init = lambda *_: None  # which would run k-means at every call
    peer.n_features = x.shape[2] if is_gaussian else model.emission.num_symbols
    fit = functools.partial(peer.fit, x.reshape(x.shape[0] * x.shape[1], -1), [x.shape[1]] * len(x))
    left_out = is_gaussian * x.size / 2 * np.log(2 * np.pi)
    np.testing.assert_allclose(fit().monitor_.history[0] - left_out, start.lower_bound, rtol=1e-5)
    return best_times({"peer": fit})["peer"] / peer.n_iter


def run() -> None:
    heads = ("Workload", "EM step", "Variational step", "Times as fast as hmmlearn", "Gibbs sweep", "In EM steps")
    print(f"{__doc__}\n\n| {' | '.join(heads)} | `gibbs_step` in `em_step`s |\n" + "| --- " * (len(heads) + 1) + "|")
    for name, (model, x) in workloads().items():
        data = jhmm.batch(x)
        times = best_times(
            {
                "em": functools.partial(jhmm.fit_em, model, data, max_steps=NUM_STEPS - 1, tol=-np.inf),
                "variational": functools.partial(
                    jhmm.fit_variational, model, data, max_steps=NUM_STEPS - 2, tol=-np.inf
                ),
                "gibbs": functools.partial(
                    jhmm.sample_parameters, KEY, model, data, num_samples=NUM_STEPS, num_warmup=0
                ),
                "em_step": functools.partial(jhmm.em_step, model, data),
                "gibbs_step": functools.partial(jhmm.gibbs_step, KEY, model, data),
            }
        )
        em, variational, gibbs = (times[each] / NUM_STEPS for each in ("em", "variational", "gibbs"))
        has_peer = not isinstance(model.emission, emissions.Autoregression)
        ratio = f"{peer_step(model, x, data) / variational:.0f}" if has_peer else ""
        cells = (
            f"{1e3 * em:.1f} ms",
            f"{1e3 * variational:.1f} ms",
            ratio,
            f"{1e3 * gibbs:.1f} ms",
            f"{gibbs / em:.2f}",
        )
        print(f"| {name} | {' | '.join(cells)} | {times['gibbs_step'] / times['em_step']:.2f} |", flush=True)
    print()


if __name__ == "__main__":
    run()
