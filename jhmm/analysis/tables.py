"""A model's parameters as named rows."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jax import Array

from jhmm.analysis.uncertainty import Spread, Uncertainty, measure
from jhmm.data.frames import Native
from jhmm.data.levels import Level
from jhmm.emissions.grams import BEFORE_START
from jhmm.extras import import_extra
from jhmm.learning.criteria import Fitted, count_and_zeros, read_fitted
from jhmm.learning.outcome import Fit
from jhmm.models.base import Model
from jhmm.models.markov import MarkovChain
from jhmm.numerics import is_traced
from jhmm.parameters.linear import Sloped
from jhmm.parameters.part import Field
from jhmm.parameters.prior_reading import PriorLike
from jhmm.parameters.reading import PathsLike, TiesLike

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ("estimate", "standard_error", "lower", "upper")
_NAMES_OF_AXES = {"P": "columns", "V": "symbols", "D": "features"}


def axis_labels(fields: dict[str, Field], path: str) -> list[Sequence[Level]]:
    """Return, for each axis of a field, the names of its covariates, symbols or features, or else numbers."""
    field = fields[path]
    known = vars(field.owner)
    if isinstance(field.owner, Sloped) and field.name == "weights":  # whose other axes are those of what they move
        known = vars(fields[field.owner.pairing.intercepts_of(path)].owner) | known
    names = [known.get(_NAMES_OF_AXES.get(axis, "")) or () for axis in field.axes or [""] * field.value.ndim]
    return [own if len(own) == size else range(size) for own, size in zip(names, field.value.shape, strict=True)]


def _gram_name(chain: MarkovChain, gram: list[int]) -> str:
    symbols, (*context, symbol) = chain.symbols or range(chain.num_symbols), gram
    given = ", ".join("start" if each == BEFORE_START else str(symbols[each]) for each in context)
    return f"P({'other' if symbol == chain.num_symbols else symbols[symbol]}{given and ' | '}{given})"


def _entry_names(model: Model, path: str, places: np.ndarray) -> list[str]:
    """Return the names of some entries of a field, given their indices [n, axes]."""
    if isinstance(model, MarkovChain):
        return [_gram_name(model, gram) for gram in np.asarray(model.emission.grams)[places[:, 0]].tolist()]
    labels = axis_labels(dict(model.fields()), path)
    indices = (", ".join(str(own[i]) for own, i in zip(labels, index, strict=True)) for index in places.tolist())
    return [f"{path}[{index}]" if labels else path for index in indices]


class Entries(NamedTuple):
    """The entries of one field that are worth a row."""

    names: list[str]
    numbers: np.ndarray  # [n, 4], as `COLUMNS` names them
    num_left_out: int


def entries_by_field(fitted: Fitted, found: Uncertainty | None, most: int | None = None) -> Iterator[Entries]:
    """Yield the `most` first entries of each field, and then of any random effects' scales."""
    model = fitted.model
    spreads, of_scales = ({}, {}) if found is None else (found.spreads, found.scales)
    _, hidden = count_and_zeros(fitted)

    def entries(path: str, values: Array, spread: Spread | None, shown: np.ndarray, prefix: str = "") -> Entries:
        columns = np.stack([values, *(spread or (np.zeros(values.shape), values, values))], -1, dtype=float)
        names = [prefix + name for name in _entry_names(model, path, np.argwhere(shown)[:most])]
        return Entries(names, columns[shown][:most], int(shown.sum()) - len(names))

    for path, field in model.fields():
        yield entries(path, field.value, spreads.get(path), ~np.asarray(hidden[path]))
    for path, scales in ({} if fitted.population is None else fitted.population.scales).items():
        yield entries(path, scales, of_scales.get(path), np.asarray(scales) > 0, "scale of ")


def parameter_table(
    fit: Fit | Model,
    data: Native,
    level: float = 0.95,
    *,
    freeze: PathsLike = (),
    tie: TiesLike = (),
    prior: PriorLike = None,
) -> "pd.DataFrame":
    """Return a pandas table of the parameters, with the columns `estimate`, `standard_error`, `lower` and `upper`.

    Rows are named as `emission.means[1]`. Covariates, features and symbols go by their names where they have some, as
    in `transition.weights[0, 1, temp]`. Zeros that belong to the model's structure, such as forbidden moves, are left
    out. The numbers are those of `standard_errors` and `confidence_intervals`, which explain a 0 or a NaN.

    Args:
        fit: A `Fit`, or a bare model with the `freeze`, `tie` and `prior` of its fit.
        data: What the model was fitted to.
        level: The confidence level of the intervals.

    >>> import jhmm
    >>> counts = [3, 5, 4, 4]
    >>> fit = jhmm.fit_em(jhmm.HMM([1], [[1]], jhmm.emissions.Poisson([1])), counts)
    >>> jhmm.parameter_table(fit, counts).loc["emission.rates[0]"].round(2).tolist()
    [4.0, 1.0, 2.45, 6.53]
    """
    pandas = import_extra("pandas", "tables")
    if is_traced(fit, data):
        raise ValueError("parameter_table makes a table, so call it outside jit, vmap and grad.")
    fitted = read_fitted(fit, freeze, tie, prior)
    entries = list(entries_by_field(fitted, measure(fitted, data, level)))
    index = pandas.Index([name for each in entries for name in each.names], name="parameter")
    return pandas.DataFrame(np.concatenate([each.numbers for each in entries]), index, list(COLUMNS))
