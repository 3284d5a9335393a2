"""The mother-variable model: one chain whose state draws several hidden children, each with its own observation."""

from collections.abc import Mapping
from typing import Any

from jhmm.emissions.base import Emission
from jhmm.emissions.independent import Independent, naming
from jhmm.emissions.mixture import Mixture
from jhmm.models.hmm import HMM


def mother_model(initial: Any, transition: Any, tables: Mapping[str, Any], emissions: Mapping[str, Emission]) -> HMM:
    """Return an HMM whose state, the mother, draws several hidden children independently at each step.

    Each child has an observation of its own. Parameters and time grow linearly with the number of children.
    `jhmm.component_marginals` gives the children's posteriors. To fit such a model from data, give `fit` a dict of
    `emissions.Mixture.spec(family, num_components=, shared=True)`.

    Args:
        initial: The distribution of the mother's first state, [K].
        transition: The mother's transitions, as for an `HMM`.
        tables: For each child by name, the distribution of its M states given the mother's, [K, M].
        emissions: For each child by name, a family with M states. An observation is a dict with the same names.
    """
    if tables.keys() != emissions.keys():
        raise ValueError(f"tables names the children {list(tables)}, but emissions names {list(emissions)}.")
    children = {}
    for name in tables:
        with naming(name):
            children[name] = Mixture(tables[name], emissions[name])
    return HMM(initial, transition, Independent(children))
