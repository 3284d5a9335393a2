"""Small analyses as users write them. `python benchmarks/analyses.py NAME` runs one, and prints a figure to compare.

They use only what every release has, and each imports just what it needs, as its whole process is timed.
"""

import gzip
import os
import runpy
import sys
from pathlib import Path

import numpy as np


def _earthquakes() -> list[int]:
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / "earthquakes.py"))["COUNTS"]


def _public(name: str) -> Path:
    return Path(os.environ["JHMM_DATA"]) / name


def _regimes(num_steps: int) -> tuple[np.ndarray, np.random.Generator]:
    """Return a path over two states whose stays last about 20 steps, and the generator that drew it."""
    rng = np.random.default_rng(0)
    return np.cumsum(rng.random(num_steps) < 0.05) % 2, rng


def hmmlearn_earthquakes() -> float:
    from hmmlearn.hmm import PoissonHMM

    counts = np.array(sys.argv[2:], int)[:, None]  # reading them from the example would import jhmm
    fits = [PoissonHMM(3, n_iter=100, random_state=seed).fit(counts) for seed in range(10)]
    best = max(fits, key=lambda fit: fit.score(counts))
    best.predict(counts)
    return best.score(counts)


def earthquakes() -> float:
    """Earthquakes: `fit` and `viterbi`"""
    import jax

    import jhmm

    counts = _earthquakes()
    fit = jhmm.fit(jax.random.key(0), jhmm.emissions.Poisson, counts, num_states=3)
    np.asarray(jhmm.viterbi(fit.model, counts).states)
    return float(fit.log_likelihood)


def whole_analysis() -> float:
    """The same, then `smooth`, `forecast`, `pseudo_residuals`, `summary` and `select` over 1 to 5 states"""
    import jax

    import jhmm

    counts, key = _earthquakes(), jax.random.key(0)
    fit = jhmm.fit(key, jhmm.emissions.Poisson, counts, num_states=3)
    np.asarray(jhmm.viterbi(fit.model, counts).states)
    np.asarray(jhmm.smooth(fit.model, counts).marginals)
    np.asarray(jhmm.forecast(fit.model, counts, 5).mean)
    np.asarray(jhmm.pseudo_residuals(fit.model, counts, key=key))
    jhmm.summary(fit, counts)
    return float(np.min(np.asarray(jhmm.select(key, jhmm.emissions.Poisson, counts, range(1, 6)).scores)))


def federal_funds() -> float:
    """Federal funds: a tied `Autoregression` with `Stationary()`, and its `summary`"""
    import jax

    import jhmm

    rates = np.genfromtxt(_public("markov_switching/fedfunds.csv"), delimiter=",", names=True)["fedfunds"]
    family = jhmm.emissions.Autoregression.spec(order=1, tied=True)
    fit = jhmm.fit(jax.random.key(0), family, rates, num_states=2, initial=jhmm.Stationary())
    jhmm.summary(fit, rates)
    return float(fit.log_likelihood)


def animal_track() -> float:
    """800 steps of `Gamma` and `VonMises` with `Logistic` moves: `fit`, `summary` and `viterbi`"""
    import jax

    import jhmm

    states, rng = _regimes(800)
    track = {"step": rng.gamma(2, np.array([0.1, 1])[states]), "angle": rng.vonmises(3 * states, 1 + 3 * states)}
    data = jhmm.sequence(track, covariates={"temperature": 20 + 8 * np.sin(np.arange(800) / 4)})
    family = {"step": jhmm.emissions.Gamma, "angle": jhmm.emissions.VonMises}
    fit = jhmm.fit(jax.random.key(0), family, data, 2, transition=jhmm.transitions.Logistic)
    jhmm.summary(fit, data)
    np.asarray(jhmm.viterbi(fit.model, data).states)
    return float(fit.log_likelihood)


def gaussian() -> float:
    """500 steps of a `Gaussian` with 3 features: `fit`, `smooth` and `sample`"""
    import jax

    import jhmm

    states, rng = _regimes(500)
    x, key = 2 * states[:, None] + rng.normal(size=(500, 3)), jax.random.key(0)
    fit = jhmm.fit(key, jhmm.emissions.Gaussian, x, 2)
    np.asarray(jhmm.smooth(fit.model, x).marginals)
    np.asarray(jhmm.sample(key, fit.model, 100).observations)
    return float(fit.log_likelihood)


def gradient() -> float:
    """`fit_gradient` on 500 steps of a `Normal`"""
    import jhmm

    states, rng = _regimes(500)
    start = jhmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], jhmm.emissions.Normal([-1, 3], [1, 1]))
    return float(jhmm.fit_gradient(start, 2 * states + rng.normal(size=500)).log_likelihood)


def bootstrap() -> float:
    """`fit_em` and `bootstrap` of the earthquakes, with 100 samples"""
    import jax

    import jhmm

    counts = _earthquakes()
    start = jhmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], jhmm.emissions.Poisson([15, 26]))
    fit = jhmm.fit_em(start, counts)
    np.asarray(jhmm.bootstrap(jax.random.key(0), fit.model, counts, 100).log_likelihood)
    return float(fit.log_likelihood)


def plots() -> float:
    """`fit` on 500 steps of a `Normal`, and plots of the series, densities, moves and residuals"""
    import jax
    import matplotlib

    import jhmm

    matplotlib.use("agg")
    states, rng = _regimes(500)
    x = 2 * states + rng.normal(size=500)
    fit = jhmm.fit(jax.random.key(0), jhmm.emissions.Normal, x, 2)
    jhmm.plot.series(fit.model, x)
    jhmm.plot.densities(fit.model, x)
    jhmm.plot.transition_matrix(fit.model)
    jhmm.plot.residuals(jhmm.pseudo_residuals(fit.model, x))
    return float(fit.log_likelihood)


def tree() -> float:
    """Five apes under HKY85: `fit_em` and `ancestral_marginals`"""
    import jhmm
    from jhmm import phylo

    topology = phylo.read_tree(_public("primate_mtdna/brown.nwk"))
    alignment = phylo.read_alignment(_public("primate_mtdna/brown.fasta"), topology)
    start = jhmm.Mixture([1], phylo.Columns(topology, phylo.HKY85(2, phylo.observed_frequencies(alignment))))
    fit = jhmm.fit_em(start, alignment, freeze=("weights", "emission.substitution.frequencies"))
    np.asarray(phylo.ancestral_marginals(fit.model, alignment))
    return float(fit.log_likelihood)


def taggers() -> float:
    """`fit_hmm`, `fit_crf` and `tag` on 200 sentences"""
    from jhmm import tagging

    with gzip.open(_public("ud_english_ewt/dev.tsv.gz"), "rt", encoding="utf-8") as file:
        blocks = file.read().split("\n\n")[:200]
    pairs = [[line.split("\t") for line in block.split("\n")] for block in blocks]
    sentences, tags = ([[pair[i] for pair in sentence] for sentence in pairs] for i in (0, 1))
    found = [tagging.tag(fit(sentences, tags), sentences) for fit in (tagging.fit_hmm, tagging.fit_crf)]
    return float(sum(np.sum(np.concatenate(each) == np.concatenate(tags)) for each in found))


SELF_CONTAINED = (earthquakes, whole_analysis, animal_track, gaussian, gradient, bootstrap, plots)
ON_DATA = (federal_funds, tree, taggers)

if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
