"""A fit as a table to read."""

import itertools
from typing import Any

import numpy as np

from jhmm.analysis.uncertainty import MAX_COORDINATES, Spread, Uncertainty, count_coordinates, measure
from jhmm.data.levels import Levels
from jhmm.emissions.grams import BEFORE_START
from jhmm.learning.convergence import SAME_OPTIMUM
from jhmm.learning.criteria import Fitted, count_parameters, read_fitted
from jhmm.learning.outcome import Fit
from jhmm.learning.setup import count_observations, total_log_likelihood
from jhmm.models.base import Model
from jhmm.models.markov import MarkovChain
from jhmm.models.preparation import prepare_as_trained
from jhmm.numerics import is_traced
from jhmm.parameters.checks import read_count
from jhmm.parameters.part import Field


class _Text(str):
    """A string that a prompt or a notebook shows as it prints."""

    def __repr__(self) -> str:
        return str(self)


def _aligned(rows: list[list[str]]) -> list[str]:
    """Return lines with the first column flush left, and the others flush right."""
    widths = [max(map(len, column)) for column in itertools.zip_longest(*rows, fillvalue="")]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows]


def _uncertainty_cells(spread: Spread | None, index: tuple[int, ...]) -> list[str]:
    if spread is None or spread.error[index] == 0:
        return ["fixed"]
    if np.isnan(spread.error[index]):
        return ["n/a"]
    return [f"{spread.error[index]:.3g}", f"{spread.lower[index]:.5g}", f"{spread.upper[index]:.5g}"]


def _last_axis_names(field: Field) -> Levels | None:
    """Return the covariates or the symbols that the last axis of a field runs over, if they have names."""
    return vars(field.owner).get({"P": "columns", "V": "symbols"}.get(field.axes[-1], "")) if field.axes else None


def _entry_name(model: Model, path: str, field: Field, index: tuple[int, ...]) -> str:
    if not isinstance(model, MarkovChain):
        names = _last_axis_names(field)
        return f"{path}{list(index) or ''}" + (f" {names[index[-1]]}" if names else "")
    symbols = model.symbols or range(model.num_symbols)
    *context, symbol = np.asarray(model.emission.grams)[index].tolist()
    given = ", ".join("start" if each == BEFORE_START else str(symbols[each]) for each in context)
    return f"P({'other' if symbol == model.num_symbols else symbols[symbol]}{given and ' | '}{given})"


def _parameter_rows(model: Model, spreads: dict[str, Spread] | None, max_rows: int) -> list[list[str]]:
    rows = []
    for path, field in model.fields():
        values, spread = np.asarray(field.value), (spreads or {}).get(path)
        spread = None if spread is None else Spread._make(map(np.asarray, spread))
        for index in itertools.islice(np.ndindex(values.shape), max_rows):
            cells = [] if spreads is None else _uncertainty_cells(spread, index)
            rows.append([_entry_name(model, path, field, index), f"{values[index]:.5g}", *cells])
        if values.size > max_rows:
            rows.append([f"... and {values.size - max_rows:,} more"])
    return rows


def _scale_rows(fitted: Fitted, found: Uncertainty | None) -> list[list[str]]:
    """Return the rows of any random effects' scales."""
    rows, fields = [], dict(fitted.model.fields())
    for path, scales in ({} if fitted.population is None else fitted.population.scales).items():
        spread = None if found is None else Spread._make(map(np.asarray, found.scales[path]))
        for index in map(tuple, np.argwhere(np.asarray(scales) > 0).tolist()):
            name, cells = _entry_name(fitted.model, path, fields[path], index), [f"{np.asarray(scales)[index]:.5g}"]
            rows.append([f"scale of {name}", *cells, *([] if found is None else _uncertainty_cells(spread, index))])
    return rows


def _agreement(restarts: np.ndarray) -> str:
    """Return a further line that says how sure a search is, if there was one."""
    if len(restarts) < 2 or not np.isfinite(best := restarts.max()):
        return ""
    agreeing = np.sum(restarts > best - SAME_OPTIMUM - 8 * np.spacing(abs(best)))
    return f"\n{agreeing} of {len(restarts)} starts reached this optimum"


def _facts(fit: Fit | Model, fitted: Fitted, data: Any, found: Uncertainty | None) -> list[list[str]]:
    """Return the rows that judge the model as a whole."""
    model, count, size = fitted.model, count_parameters(fitted), None
    rows = [["Parameters", str(count)]]
    if data is not None:
        packed = prepare_as_trained(model, data).packed
        total = float(total_log_likelihood(model, packed) if found is None else found.log_likelihood)
        size = float(count_observations(packed))
    elif isinstance(fit, Fit):
        total, size = float(fit.log_likelihood), fit.num_observations and float(fit.num_observations)
    else:
        return rows
    if size is not None:
        rows.append(["Observations", f"{size:.10g}"])
    rows += [["Log-likelihood", f"{total:.3f}"], ["AIC", f"{2 * count - 2 * total:.3f}"]]
    return [*rows, ["BIC", f"{count * np.log(size) - 2 * total:.3f}" if size else "needs data"]]


def summary(
    fit: Fit | Model,
    data: Any = None,
    *,
    level: float = 0.95,
    freeze: Any = (),
    tie: Any = (),
    prior: Any = None,
    max_rows: int = 30,
) -> str:
    """Return a table of a fit's status, log-likelihood, AIC, BIC and parameters. A bare model will do for `fit`.

    Args:
        data: What it was fitted to, which adds standard errors and confidence intervals at `level`.
        freeze: For a bare model, what its fit held; likewise `tie` and `prior`. A `Fit` knows its own.
        max_rows: The most entries to list of any one field.
    """
    fitted, max_rows = read_fitted(fit, freeze, tie, prior), read_count(max_rows, "max_rows")
    model = fitted.model
    if is_traced(fit):
        raise ValueError("summary makes text, so call it outside jit, vmap and grad.")
    title = f"{type(model).__name__} with {model.num_states} state{'s' * (model.num_states != 1)}"
    if isinstance(model, MarkovChain):
        title = f"MarkovChain of order {model.order} over {model.num_symbols} symbols"
    if isinstance(fit, Fit):
        title += f": {fit.status.name} after {fit.num_steps} step{'s' * (int(fit.num_steps) != 1)}"
        title += _agreement(np.asarray(fit.restarts))

    heads, found, note = ["Parameter", "Estimate"], None, ""
    if data is not None and count_coordinates(fitted) > MAX_COORDINATES:
        note = f"Standard errors are limited to {MAX_COORDINATES:,} parameters; use freeze= or jhmm.bootstrap."
    elif data is not None:
        found = measure(fitted, data, level)
        heads += ["Std. error", f"{50 * (1 - level):g}%", f"{50 * (1 + level):g}%"]
        if not found.at_maximum:
            note = "n/a: the model is at no maximum for these data. Train it further, or pass the Fit itself."
        elif any(np.isnan(spread.error).any() for spread in found.spreads.values()):
            note = "n/a: on a boundary, or not identified."
    blocks = (
        [title],
        _aligned(_facts(fit, fitted, data, found)),
        _aligned(
            [
                heads,
                *_parameter_rows(model, None if found is None else found.spreads, max_rows),
                *_scale_rows(fitted, found),
            ]
        ),
        [note],
    )
    return _Text("\n\n".join(map("\n".join, blocks)).rstrip())
