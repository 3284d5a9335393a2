"""The transition matrix."""

import itertools
from typing import Any

import jax
import numpy as np

from jhmm.models.base import Model, Trained, as_generative, model_in
from jhmm.plot import style
from jhmm.plot.choices import choose

MOST_ROWS = 4096
MOST_LABELLED = 32
MOST_WRITTEN = 12


def _require_rows(count: int) -> None:
    if count > MOST_ROWS:
        raise ValueError(f"The matrix has {count:,} rows, but a picture is limited to {MOST_ROWS:,}.")


def transition_matrix(
    model: Model | Trained, *, names: Any = None, chain: Any = None, covariates: Any = None, ax: Any = None
) -> Any:
    """Draw the probabilities of moving, with a row for each state left, or each combination that a move depends on.

    Args:
        names: A name for each state.
        chain: Which chain, variable of a `DBN` or cluster of an `HMMMixture`; else the first.
        covariates: For `Logistic` transitions, one row [P] to draw them at, or rows [T, P] to average over.
    """
    model = as_generative(model_in(model), "A {} has no probabilities of moving between states, so no matrix to draw.")
    _require_rows(max(jax.tree.leaves(model.view.sizes())))
    table, given = choose(model.moves_to_show(covariates), chain, "chain")
    matrix = np.asarray(table).reshape(-1, table.shape[-1])
    _require_rows(len(matrix))
    names = getattr(model, "symbols", None) if names is None else names
    names = style.state_names(names, matrix.shape[1], "{}")
    digits = [names if given is None else list(map(str, range(size))) for size in table.shape[:-1]]

    ax = style.one_axes(ax, (5, 4))
    square = len(matrix) == len(names)
    image = ax.imshow(matrix, cmap="Blues", vmin=0, vmax=1, aspect="equal" if square else "auto")
    ax.figure.colorbar(image, ax=ax, label="Probability")
    if len(names) <= MOST_LABELLED:
        slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if len("".join(names)) > 30 else {}
        ax.set_xticks(range(len(names)), names, **slant, **style.LITERAL)
    if len(matrix) <= MOST_LABELLED:
        ax.set_yticks(range(len(matrix)), list(map(", ".join, itertools.product(*digits))), **style.LITERAL)
    if max(matrix.shape) <= MOST_WRITTEN:
        for (row, column), prob in np.ndenumerate(matrix):
            text = (
                f"{prob:.0f}"
                if prob in (0, 1)
                else "<.01"
                if prob < 0.005
                else ">.99"
                if prob >= 0.995
                else f"{prob:.2f}"
            )
            color, size = "white" if prob > 0.6 else "black", min(10, 75 / len(names))
            ax.text(column, row, text, ha="center", va="center", color=color, fontsize=size, **style.LITERAL)
    ax.set_xlabel("To")
    ax.set_ylabel(f"From ({given})" if given else "From" if table.ndim < 3 else "From (oldest first)", **style.LITERAL)
    return ax
