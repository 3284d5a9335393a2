"""Classify sequences with one HMM for each class."""

import contextlib
import operator
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.chain.semirings import LOG
from jhmm.data.builders import number_in_order
from jhmm.data.containers import Batch, observations_per_sequence
from jhmm.data.indexes import by_id
from jhmm.data.originals import originals
from jhmm.engine import Packed, compiled, log_partitions, mapped
from jhmm.learning.fitting import read_fit
from jhmm.learning.outcome import Fit
from jhmm.learning.search import fit_packed
from jhmm.learning.setup import require_possible
from jhmm.models.preparation import prepare
from jhmm.models.rounding import require_fine_precision
from jhmm.numerics import finite_max, is_traced, logsumexp, safe_log
from jhmm.parameters.checks import read_probabilities, stored
from jhmm.struct import Struct, static


class Classifier(Struct):
    """C classes, each with a prior probability and a model."""

    classes: tuple[Hashable, ...] = static()  # sorted, where they can be
    class_priors: Array  # [C]
    fits: Fit  # with a leading axis [C]

    def model_of(self, label: Hashable) -> Any:
        """Return one class's model."""
        if label not in self.classes:
            raise ValueError(f"There is no class {label!r}; the classes are {list(self.classes)}.")
        return jax.tree.map(lambda leaf: leaf[self.classes.index(label)], self.fits.model)


class Classification(Struct):
    """The class of one sequence, or with a leading axis [N] of many."""

    log_posterior: Array  # [C], in the order of the classifier's `classes`
    index: Array  # of the most probable class, or -1 where there is none
    names: tuple[Hashable, ...] = static()

    @property
    def classes(self) -> Any:
        """The most probable class, as the caller's own label. Under a transform, use `index`."""
        index = np.asarray(self.index)
        if np.any(index < 0):
            raise ValueError(
                f"Sequence {np.argmax(index < 0)} is impossible under every class, so its .index is -1. "
                "Train with a prior, such as prior=0.1, to allow for what the training data lacked."
            )
        alike = len(set(map(type, self.names))) == 1 and isinstance(self.names[0], str | int | float)
        return (np.array(self.names) if alike else np.fromiter(self.names, object))[index]


def fit_classifier(
    key: Array,
    family: Any,
    data: Any,
    classes: Any,
    num_states: Any = None,
    *,
    class_priors: Any = None,
    **options: Any,
) -> Classifier:
    """Fit one HMM for each class, all in one mapped computation. It takes the options of `fit`.

    Args:
        data: N sequences.
        classes: The class of each, [N]: numbers, strings or anything hashable. For data split by ids, a dict or
            a pandas Series is matched by id.
        class_priors: Probabilities by class, in a dict or a pandas Series, or in sorted order. By default they
            are the shares in the data.
    """
    blueprint, batch, plan = read_fit(family, data, num_states, **options)
    seen, numbers = number_in_order(by_id(classes, batch.ids, "classes"), "classes", "sequence")
    if len(numbers) != len(batch):
        raise ValueError(f"classes has {len(numbers)} entries, but data has {len(batch)} sequences.")
    names: list[Any] = list(seen)
    with contextlib.suppress(TypeError):  # labels of mixed types stay in order of appearance
        names = sorted(names)
    groups = [np.flatnonzero(numbers == seen.index(name)) for name in names]

    weights = np.ones(len(batch)) if batch.weights is None else np.asarray(batch.weights, float)
    observations = np.asarray(observations_per_sequence(batch.packed)) * (weights > 0)
    size = max(jax.tree.leaves(blueprint.model.view.sizes()))
    for name, group in zip(names, groups, strict=True):
        if (count := int(observations[group].sum())) < size:
            raise ValueError(f"Class {name!r} has more states ({size}) than observations ({count}).")
    if class_priors is None:
        class_priors = [weights[group].sum() / weights.sum() for group in groups]
    elif isinstance(class_priors, Mapping) and set(class_priors) != set(names):
        raise ValueError(f"class_priors names {list(class_priors)}, but the classes are {names}.")
    class_priors = read_probabilities(by_id(class_priors, tuple(names), "class_priors", "class"), "class_priors", "C")
    if len(class_priors) != len(names):
        raise ValueError(f"class_priors has {len(class_priors)} entries, but there are {len(names)} classes.")

    by_class = batch.packed.in_groups(batch.packed.inputs.blanks(), groups)
    fits = fit_packed(jax.random.split(key, len(names)), blueprint, by_class, plan, stacked=True)
    classifier = Classifier(tuple(names), stored(class_priors), fits)
    for name, group, total in zip(names, groups, np.asarray(fits.log_likelihood), strict=True):
        if total == -np.inf:
            own = batch.packed.replace(weights=weights * np.isin(np.arange(len(batch)), group))
            require_possible(total, classifier.model_of(name), batch.replace(packed=own))
    _require_fine_precision(classifier, batch)
    return classifier


def _require_fine_precision(classifier: Classifier, batch: Batch) -> None:
    """Judge the rounding against every class. Any of them may have collapsed, or be far from another's data."""
    if batch in originals and not is_traced(classifier):
        stacked = jax.device_get(classifier.fits.model)
        for number in range(len(classifier.classes)):
            model = jax.tree.map(operator.itemgetter(number), stacked)
            require_fine_precision(model.observer, originals[batch], collapsed=True)


@compiled
def _classify(classifier: Classifier, packed: Packed) -> tuple[Array, Array]:
    scores = mapped(lambda model: log_partitions(model.chain(packed.inputs), packed))(classifier.fits.model)
    # The leader is taken off first, so that a long sequence's rounding does not swamp the priors.
    scores = scores - finite_max(scores, 0) + safe_log(classifier.class_priors)[:, None]
    total = logsumexp(scores)
    return LOG.divide(scores, total[None]).T, jnp.where(total > -jnp.inf, scores.argmax(0), -1)


def classify(classifier: Classifier, data: Any) -> Classification:
    """Return `.classes`, the most probable class of each sequence, and `.log_posterior`, [N, C]."""
    batch = prepare(classifier.model_of(classifier.classes[0]), data)
    _require_fine_precision(classifier, batch)
    log_posterior, index = map(batch.per_sequence, _classify(classifier, batch.packed))
    return Classification(log_posterior, index, classifier.classes)
