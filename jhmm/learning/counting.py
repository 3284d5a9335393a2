"""Models without hidden states, fitted straight from the data."""

import functools
from collections.abc import Iterable
from typing import Any, overload

import numpy as np

from jhmm.data.builders import sequence
from jhmm.data.containers import Batch
from jhmm.data.levels import Level
from jhmm.data.reading import read
from jhmm.data.table import Table, unpack
from jhmm.emissions.base import encode_steps
from jhmm.emissions.categorical import Categorical
from jhmm.emissions.grams import BEFORE_START
from jhmm.emissions.noisy_or import NoisyOrRegression
from jhmm.learning.em import fit_em
from jhmm.learning.outcome import Fit
from jhmm.memory import require_room
from jhmm.models.hmm import HMM
from jhmm.models.markov import MarkovChain
from jhmm.models.markovian import structure_of
from jhmm.models.mixture import Mixture
from jhmm.numerics import is_traced, positions_in
from jhmm.parameters.checks import read_count, read_nonnegative
from jhmm.parameters.part import Spec
from jhmm.parameters.prior_reading import PriorLike
from jhmm.parameters.reading import read_paths
from jhmm.transitions.base import Transition

Structure = Transition | type[Transition] | Spec


def _with_structure(table: Table, alphabet: Categorical, transition: Structure) -> HMM:
    """Return the HMM in which each state shows as its own symbol, and may come first if it could in the data."""
    size, firsts = alphabet.num_symbols, alphabet.read(table.steps)[table.starts()]
    begins = np.isin(np.arange(size), firsts) | np.isnan(firsts).any()
    emission = alphabet.replace(probs=np.eye(size))
    return HMM(begins / begins.sum(), structure_of(transition, table.steps, size), emission)


@overload
def fit_markov_chain(
    data: Any,
    order: int = 1,
    *,
    num_symbols: int | None = None,
    symbols: Iterable[Level] | None = None,
    prior: float = 0,
) -> MarkovChain: ...


@overload
def fit_markov_chain(
    data: Any,
    *,
    transition: Structure,
    num_symbols: int | None = None,
    symbols: Iterable[Level] | None = None,
    **options: Any,
) -> Fit: ...


def fit_markov_chain(
    data: Any,
    order: int = 1,
    *,
    num_symbols: int | None = None,
    symbols: Iterable[Level] | None = None,
    prior: PriorLike = None,
    transition: Structure | None = None,
    **options: Any,
) -> MarkovChain | Fit:
    """Fit a Markov chain to observed symbols, by counting which symbol follows each context.

    A symbol with a gap in its context is not counted. The data cannot be traced.

    Args:
        data: Symbols, as one sequence or many. They are text, categories or whole numbers from 0.
        order: The number of earlier symbols that make up a context.
        num_symbols: The size of the alphabet, V. By default it is the largest symbol plus one.
        symbols: The whole alphabet, for text or categories of which the data may lack some.
        prior: A pseudo-count, added for every symbol after every context.
        transition: A structure to learn in place of the counts, as in `fit`, such as `Continuous` for data with
            `times=`. The result is then the `Fit` of an `HMM` whose states are the symbols, and `prior` and further
            `options` are those of `fit_em`.

    >>> import jhmm
    >>> jhmm.fit_markov_chain([0, 0, 1, 0, 0, 1, 0], order=2).probs_after([0, 0]).tolist()
    [0.0, 1.0]
    """
    if is_traced(data):
        raise ValueError("fit_markov_chain needs concrete data, as the contexts set its shapes; under jit, use fit_em.")
    order, table = read_count(order, "order", least=0), unpack(data) if isinstance(data, Batch) else read(data)
    if transition is None and options:
        raise ValueError(f"fit_markov_chain takes {min(options)}= only with transition=; counting has no such option.")
    if transition is not None and order != 1:
        raise ValueError(f"order is {order}, but transition= sets the order; pass HigherOrder.spec(order={order}).")
    if isinstance(transition, Transition) and num_symbols is None and symbols is None:
        num_symbols = transition.num_states
    alphabet = Categorical.template(table.steps, 1, num_symbols, symbols)
    table = table.encoded(functools.partial(encode_steps, alphabet, []))
    alphabet.check(table.steps, table.place)
    if transition is not None:
        freeze = ("emission", *read_paths(options.pop("freeze", ()), "freeze"))
        return fit_em(_with_structure(table, alphabet, transition), data, freeze=freeze, prior=prior, **options)
    codes, positions = alphabet.read(table.steps).astype(float), positions_in(table.sizes)
    require_room((4, len(codes), order + 1), "The contexts")
    grams = np.stack(
        [np.where(positions >= back, np.roll(codes, back), BEFORE_START) for back in range(order, -1, -1)], 1
    )
    weights = np.repeat(np.ones(len(table.sizes)) if table.weights is None else np.asarray(table.weights), table.sizes)
    known = ~np.isnan(grams).any(1) & (weights > 0)
    if not known.any():
        raise ValueError("There is no data to train on: no symbol has a whole context.")
    prior = float(read_nonnegative(0 if prior is None else prior, "prior", ""))
    return MarkovChain.from_counts(
        grams[known].astype(np.int32), weights[known], alphabet.num_symbols, prior, alphabet.symbols
    )


def fit_noisy_or(causes: Any, outcomes: Any, **options: Any) -> Fit:
    """Fit a noisy-OR model by EM: the probability that each observed cause, by itself, sets off a binary outcome.

    The fit's model is a `Mixture` of one `NoisyOrRegression`, so those probabilities are `.model.emission.weights[0]`.

    Args:
        causes: Which of P causes are present in each row, [T, P].
        outcomes: 0 or 1 for each row, [T].
        options: As for `fit_em`.
    """
    data = sequence(outcomes, covariates=causes)
    return fit_em(Mixture([1], NoisyOrRegression.template(data.steps, 1)), data, **options)
