"""Hold what comes from a file, or goes into one, to the checks of its constructors."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jhmm.analysis.classification import Classifier
from jhmm.emissions.grams import BEFORE_START, Grams
from jhmm.learning.groups import RandomEffectsFit
from jhmm.learning.outcome import Fit, Status
from jhmm.learning.variational import VariationalFit
from jhmm.models.base import Model
from jhmm.models.markov import MarkovChain
from jhmm.parameters.checks import SUM_TOLERANCE, read_count, read_nonnegative, read_probabilities
from jhmm.parameters.priors import Prior
from jhmm.struct import Node


def _require(holds: Any, fault: str) -> None:
    if not np.all(holds):
        raise ValueError(f"{fault}.")


def _check_chain(chain: MarkovChain) -> None:
    table = chain.emission
    _require(isinstance(table, Grams), "the emission of a MarkovChain must be its table of grams")
    grams, probs = np.asarray(table.grams), read_nonnegative(table.probs, "probs", "G")
    size = read_count(table.num_symbols, "num_symbols")
    _require(grams.dtype.kind == "i" and grams.shape[:-1] == probs.shape, "grams must be integers, [G, k + 1]")
    _require(np.array_equal(np.unique(grams, axis=0), grams), "grams must be sorted and distinct")
    contexts, symbols = grams[:, :-1], grams[:, -1]
    _require((contexts >= BEFORE_START) & (contexts < size), "a context lies outside the alphabet")
    is_last = np.append(np.diff(contexts, axis=0).any(1), True)
    _require(np.where(is_last, symbols == size, (symbols >= 0) & (symbols < size)), "a symbol is out of place")
    totals = np.bincount(np.cumsum(is_last) - is_last, probs)
    _require(abs(totals - 1) <= SUM_TOLERANCE, "the probabilities after a context must sum to 1")


def _check_fit(fit: Fit) -> None:
    _require(isinstance(fit.model, Model), "a Fit must hold a model")
    _require(np.isin(fit.status_code, list(Status)), "a Fit has an unknown status")
    shape = fit.status_code.shape
    shapes = {fit.log_likelihood.shape, fit.num_steps.shape, fit.history.shape[:-1]}
    shapes |= {leaf.shape[: len(shape)] for leaf in jax.tree.leaves(fit.model)}
    _require(shapes == {shape} and fit.model.is_stacked == bool(shape), "the parts of a Fit disagree in shape")


def _check_population(fit: RandomEffectsFit) -> None:
    _check_fit(fit)
    count, shapes = len(fit.groups), {path: field.value.shape for path, field in fit.model.fields()}
    _require(fit.scales and fit.scales.keys() == fit.deviations.keys() <= shapes.keys(), "scales must name fields")
    for path, scales in fit.scales.items():
        found = read_nonnegative(scales, f"scales[{path!r}]", None).shape, fit.deviations[path].shape
        _require(found == (shapes[path], (count, *shapes[path])), f"the random effects on {path} are not of its shape")
    _require([len(leaf) == count for leaf in jax.tree.leaves(fit.models)], "each group must have one model")
    _require(fit.memberships is None or np.isin(fit.memberships, range(count)), "a sequence is in no group")


def _check_variational(fit: VariationalFit) -> None:
    _require(isinstance(fit.model, Model), "a VariationalFit must hold a model")
    _require(np.isin(fit.status_code, list(Status)), "a VariationalFit has an unknown status")
    paths, priors = dict(fit.model.walk()).keys(), [*fit.prior.values(), *fit.posterior.values()]
    _require(fit.prior.keys() == fit.posterior.keys() <= paths, "the prior and the posterior must name the same parts")
    _require([isinstance(each, Prior) for each in priors], "a posterior must be one of jhmm.priors")


def _check_classifier(classifier: Classifier) -> None:
    priors, classes = read_probabilities(classifier.class_priors, "class_priors", "C"), classifier.classes
    counts = {priors.shape, classifier.fits.status_code.shape, (len(classes),), (len(set(classes)),)}
    _require(len(counts) == 1, "a Classifier must have one label, one prior and one fit for each class")


# These types are built by trainers alone, so their constructors check nothing.
_CHECKS: dict[type, Any] = {
    MarkovChain: _check_chain,
    Fit: _check_fit,
    RandomEffectsFit: _check_population,
    VariationalFit: _check_variational,
    Classifier: _check_classifier,
}


def _layout(node: Node) -> Any:
    leaves, structure = jax.tree.flatten(node)
    return structure, [(np.shape(leaf), jnp.issubdtype(jnp.result_type(leaf), jnp.floating)) for leaf in leaves]


def _check_stack(models: Model) -> None:
    models = jax.device_get(models)
    counts = {leaf.shape[:1] for leaf in jax.tree.leaves(models)}
    _require(len(counts) == 1, "the parts of a stack of models disagree on their number")
    for number in range(counts.pop()[0]):
        try:
            validate(jax.tree.map(operator.itemgetter(number), models))
        except ValueError as error:
            raise ValueError(f"in model {number} of the stack, {error}") from None


def validate(node: Any) -> None:
    """Raise unless every part of a pytree is one that its constructor would have given."""
    if isinstance(node, Model) and node.is_stacked:
        _check_stack(node)
        return
    for part in jax.tree.leaves(node, lambda part: part is not node and isinstance(part, Node)):
        if isinstance(part, Node):
            validate(part)
    if isinstance(node, Node):
        _require(_layout(node.replace()) == _layout(node), f"a {type(node).__name__} has fields of the wrong kind")
        if type(node) in _CHECKS:
            _CHECKS[type(node)](node)
