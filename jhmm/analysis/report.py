"""A fit as a table to read, in plain text and in a notebook."""

import html
import itertools
from typing import Self

import numpy as np

from jhmm.analysis.tables import entries_by_field
from jhmm.analysis.uncertainty import MAX_COORDINATES, Uncertainty, count_coordinates, measure
from jhmm.data.frames import Native
from jhmm.learning.convergence import SAME_OPTIMUM
from jhmm.learning.criteria import Fitted, count_parameters, read_fitted
from jhmm.learning.outcome import Fit, Status
from jhmm.learning.setup import count_observations, total_log_likelihood
from jhmm.models.base import Model
from jhmm.models.markov import MarkovChain
from jhmm.models.preparation import prepare_as_trained
from jhmm.numerics import is_traced
from jhmm.parameters.checks import read_count
from jhmm.parameters.prior_reading import PriorLike
from jhmm.parameters.reading import PathsLike, TiesLike

Rows = list[list[str]]


def _aligned(rows: Rows) -> list[str]:
    """Return lines with the first column flush left, and the others flush right."""
    widths = [max(map(len, column)) for column in itertools.zip_longest(*rows, fillvalue="")]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows]


def _html_table(rows: Rows, has_heads: bool) -> str:
    def line(number: int, row: list[str]) -> str:
        tag, sides = "th" if has_heads and not number else "td", ["left", *["right"] * (len(rows[0]) - 1)]
        cells = itertools.zip_longest(sides, map(html.escape, row), fillvalue="")
        return "".join(f'<{tag} style="text-align: {side}">{text}</{tag}>' for side, text in cells)

    return f"<table>{''.join(f'<tr>{line(*each)}</tr>' for each in enumerate(rows))}</table>"


class _Summary(str):
    """A string that a prompt shows as it prints, and a notebook as tables."""

    _html: str

    @classmethod
    def of(cls, titles: list[str], facts: Rows, parameters: Rows, note: str) -> Self:
        blocks = (titles, _aligned(facts), _aligned(parameters), [note])
        text = cls("\n\n".join(map("\n".join, blocks)).rstrip())
        # These classes keep a notebook from reading a name with dollar signs as mathematics.
        text._html = (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{"<br>".join(map(html.escape, titles))}</p>'
            f"{_html_table(facts, False)}{_html_table(parameters, True)}<p>{html.escape(note)}</p></div>"
        )
        return text

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def _on_one_line(name: str) -> str:
    """Return a name with line breaks and other control characters written as escapes."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in name)


def _uncertainty_cells(error: float, lower: float, upper: float) -> list[str]:
    if error == 0 or np.isnan(error):
        return ["fixed" if error == 0 else "n/a"]
    return [f"{error:.3g}", f"{lower:.5g}", f"{upper:.5g}"]


def _parameter_rows(fitted: Fitted, found: Uncertainty | None, max_rows: int) -> Rows:
    rows = []
    for names, numbers, num_left_out in entries_by_field(fitted, found, max_rows):
        for name, (value, *spread) in zip(names, numbers, strict=True):
            rows.append([_on_one_line(name), f"{value:.5g}", *([] if found is None else _uncertainty_cells(*spread))])
        if num_left_out:
            rows.append([f"... and {num_left_out:,} more"])
    return rows


def _titles(fit: Fit | Model, model: Model) -> list[str]:
    """Return what the model is, how its training ended, and how sure any search was."""
    title = f"{type(model).__name__} with {model.num_states} state{'s' * (model.num_states != 1)}"
    if isinstance(model, MarkovChain):
        title = f"MarkovChain of order {model.order} over {model.num_symbols} symbols"
    if not isinstance(fit, Fit):
        return [title]
    title += f": {fit.status.name} after {fit.num_steps} step{'s' * (int(fit.num_steps) != 1)}"
    restarts = np.asarray(fit.restarts)
    if len(restarts) < 2 or not np.isfinite(best := restarts.max()):
        return [title]
    agreeing = np.sum(restarts > best - SAME_OPTIMUM - 8 * np.spacing(abs(best)))
    return [title, f"{agreeing} of {len(restarts)} starts reached this optimum"]


def _facts(fit: Fit | Model, fitted: Fitted, data: Native, found: Uncertainty | None) -> Rows:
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
    data: Native = None,
    *,
    level: float = 0.95,
    freeze: PathsLike = (),
    tie: TiesLike = (),
    prior: PriorLike = None,
    max_rows: int = 30,
) -> str:
    """Return a fit's status, log-likelihood, AIC, BIC and parameters as text, which a notebook shows as tables.

    The rows are those of `parameter_table`.

    Args:
        fit: A `Fit`, or a bare model with the `freeze`, `tie` and `prior` of its fit.
        data: What it was fitted to. This adds standard errors, and confidence intervals at `level`.
        max_rows: The most entries to list of any one field.
    """
    fitted, max_rows = read_fitted(fit, freeze, tie, prior), read_count(max_rows, "max_rows")
    if is_traced(fit):
        raise ValueError("summary makes text, so call it outside jit, vmap and grad.")
    heads, found, note = ["Parameter", "Estimate"], None, ""
    if data is not None and count_coordinates(fitted) > MAX_COORDINATES:
        note = f"Standard errors are limited to {MAX_COORDINATES:,} parameters; use freeze= or jhmm.bootstrap."
    elif data is not None:
        found = measure(fitted, data, level)
        heads += ["Std. error", f"{50 * (1 - level):g}%", f"{50 * (1 + level):g}%"]
    rows = _parameter_rows(fitted, found, max_rows)
    if found is not None and not found.at_maximum:
        note = "n/a: the model is at no maximum for these data. Train it further, or pass the Fit itself."
    elif any("n/a" in row[2:] for row in rows):
        note = "n/a: on a boundary, or not identified."
    if isinstance(fit, Fit) and fit.status == Status.UNBOUNDED:
        note += (
            " UNBOUNDED: some weights run to infinity. Leave their covariate out, freeze them, or give them a prior."
        )
    return _Summary.of(_titles(fit, fitted.model), _facts(fit, fitted, data, found), [heads, *rows], note.strip())
