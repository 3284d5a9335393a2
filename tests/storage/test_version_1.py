"""Files of format 1, which every later jhmm must load.

Commit 89714e4 wrote the files in version_1/, and its answers to `QUERIES` are in answers.json. Never write them again.
A new type gets a new file, from the commit that adds it.
"""

import contextlib
import inspect
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jhmm
from jhmm import emissions, phylo, tagging
from jhmm.storage import registry

FOLDER = Path(__file__).with_name("version_1")


class Laplace(emissions.Density):
    centres: jax.Array = emissions.parameter("location")
    widths: jax.Array = emissions.parameter("scale")

    def logpdf(self, x):
        return -jnp.log(2 * self.widths) - abs(x - self.centres) / self.widths


jhmm.register_type(Laplace, name="DoubleExponential")

REAL, COUNTS, BITS = np.array([0.5, 2.25, 1.5, 3.0]), np.array([0, 2, 1, 2]), np.array([1, 0, 0, 1])
# The models name their columns in the order a, b, so they must read these by name.
REALS, TALLIES, FLAGS = (
    pd.DataFrame({"b": b, "a": a}) for b, a in [(REAL, REAL[::-1] / 2), (COUNTS, 3 - COUNTS), (BITS, COUNTS // 2)]
)
BY_SITE = pd.DataFrame({"site": list("xyyz"), "temp": REAL[::-1]})
FAMILIES = {
    **dict.fromkeys(["Normal", "Mixture", "ZeroInflated", "Laplace"], REAL),
    **dict.fromkeys(["Categorical", "Poisson"], COUNTS),
    **dict.fromkeys(["DiagonalGaussian", "Gaussian", "Gamma", "LogNormal", "StudentT", "VonMises"], REALS),
    **dict.fromkeys(["Binomial", "Multinomial", "NegativeBinomial"], TALLIES),
    "Bernoulli": FLAGS,
}
REGRESSIONS = {"linear": REAL, "logistic": BITS, "Poisson": COUNTS, "noisy-or": BITS, "auto": REALS}
ROWS = {"cow": "AAC-TA", "Baird's tapir": "AAG-YA", "ñu": "ACG-TA"}
WORDS = [["The", "owls", "bark"], ["cats", "purr"]]


def on(data, **more):
    return lambda model: jhmm.log_likelihood(model, jhmm.sequence(data, **more))


def of_fit(fit):
    return [on(REAL)(fit.model), fit.log_likelihood, fit.history, fit.num_steps, fit.status.name, fit.num_observations]


def of_classifier(classifier):
    found = jhmm.classify(classifier, [REAL, REAL + 5])
    return [found.classes, found.log_posterior, classifier.classes]


def of_tagger(tagger):
    return [tagging.tag(tagger, WORDS), tagging.tag_marginals(tagger, WORDS)]


def of_prior(*fields):
    return lambda prior: [getattr(prior, field) for field in fields]


QUERIES = {
    "families": on(FAMILIES),
    "regressions": on(REGRESSIONS, covariates=FLAGS),
    "sparse": on({"x": REAL, "n": COUNTS}),
    "higher_order": on(REAL),
    "hsmm_table": on(REAL),
    "hsmm_poisson": on(REAL),
    "hsmm_negative_binomial": on(REAL),
    "hmm_mixture": on(REAL),
    "factorial_additive": on(REALS),
    "factorial_noisy_or": on(FLAGS),
    "coupled": on((REAL, COUNTS)),
    "dbn": on({"x": REAL, "n": COUNTS}),
    "markov_chain": on(COUNTS),
    "crf_dense": on(REALS, labels=BITS),
    "crf_given": on(REALS.to_numpy(), labels=BITS),
    "trees": on({name: phylo.Alignment.from_sequences(ROWS) for name in ("JC69", "HKY85", "GTR")}),
    "alignment": lambda alignment: alignment.to_sequences(),
    "float64": on(REAL + 1e9),
    "stack": lambda models: [on(REAL)(jax.tree.map(lambda leaf, i=i: leaf[i], models)) for i in range(2)],
    "fit": of_fit,
    "selection": lambda found: [found.num_states, found.candidates, found.scores, of_fit(found.fit)],
    "classifier": of_classifier,
    "hmm_tagger": of_tagger,
    "crf_tagger": lambda tagger: [of_tagger(tagger), tagger.objective, tagger.status.name],
    "unsupervised_tagger": of_tagger,
    "later_families": on({"wait": REAL, "share": REAL / 4, "turn": REAL, "level": REAL}),
    "continuous": lambda model: jhmm.log_likelihood(
        model, jhmm.sequence([0, 0, 1], times=[0, 2, 3], covariates=[*"aba"])
    ),
    "constrained_fit": lambda fit: [of_fit(fit), jhmm.num_parameters(fit), fit.freeze, fit.tie],
    "regression": lambda model: jhmm.log_likelihood(model, jhmm.sequence(REAL, covariates=BY_SITE)),
    "random_effects": lambda fit: [fit.log_likelihood, jhmm.num_parameters(fit), fit.scales, fit.model_of("b")],
    "variational": lambda fit: [on(COUNTS)(fit.model), fit.lower_bound, fit.status.name, fit.posterior, fit.prior],
    "prior_dirichlet": of_prior("concentrations"),
    "prior_gamma": of_prior("shape", "rate"),
    "prior_normal_inverse_gamma": of_prior("mean", "mean_count", "shape", "scale"),
    "prior_normal_inverse_wishart": of_prior("mean", "mean_count", "degrees", "scale"),
}


def precision_of(name):
    return jax.enable_x64() if name == "float64" else contextlib.nullcontext()


def answer(name):
    """Return the answer to a file's query as a flat list of numbers and strings."""
    with precision_of(name):
        leaves = jax.tree.leaves(QUERIES[name](jhmm.load(FOLDER / f"{name}.npz")))
    return [entry for leaf in leaves for entry in np.ravel(leaf).tolist()]


def entries(path):
    """Return every type, plain value and array of a file by its place, as NumPy alone reads them."""
    with np.load(path) as file:
        arrays = dict(file)
    content = json.loads(arrays["header"].tobytes())["content"]
    found = {jax.tree_util.keystr(place): value for place, value in jax.tree.leaves_with_path(content)}
    for place in (place for place in found if place.endswith("['array']")):
        values = arrays[str(found[place])]
        found[place] = values.dtype.str, values.shape, values.tobytes()
    return found


@pytest.mark.parametrize("name", QUERIES)
def test_a_file_gives_the_answers_that_it_gave(name):
    expected = json.loads((FOLDER / "answers.json").read_text(encoding="utf-8"))[name]
    tolerance = 1e-12 if name == "float64" else 1e-5
    assert answer(name) == [
        entry if isinstance(entry, str) else pytest.approx(entry, rel=tolerance, abs=tolerance, nan_ok=True)
        for entry in expected
    ]


@pytest.mark.parametrize("name", QUERIES)
def test_a_file_saved_again_has_lost_nothing(name, tmp_path):
    with precision_of(name):
        jhmm.save(tmp_path / "again.npz", jhmm.load(FOLDER / f"{name}.npz"))
    assert entries(FOLDER / f"{name}.npz").items() <= entries(tmp_path / "again.npz").items()


def test_every_name_of_a_type_occurs_in_a_file():
    assert {file.stem for file in FOLDER.glob("*.npz")} == set(QUERIES)
    found = (entry for file in FOLDER.glob("*.npz") for entry in entries(file).items())
    names = {value for place, value in found if place.endswith("['struct'][0]")}
    assert names == {*registry.TYPES, "user.DoubleExponential"}


def test_every_public_part_has_a_name():
    packages = (jhmm, emissions, jhmm.transitions, jhmm.durations, jhmm.priors, phylo, tagging)
    exported = {getattr(package, name) for package in packages for name in package.__all__}
    concrete = {cls for cls in exported if inspect.isclass(cls) and not inspect.isabstract(cls)}
    structs = {cls for cls in concrete if issubclass(cls, jhmm.struct.Node)}
    data_and_results = """Backward Batch Classification FilterState Filtered Forecast Intervals MeanField OnlineEM Path
        Ragged Sample Sequence Shards Smoothed Statistics"""
    assert {cls.__name__ for cls in structs - set(registry.TYPES.values())} <= set(data_and_results.split())
