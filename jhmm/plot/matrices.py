"""The transition matrix."""

import itertools
from typing import Any

import jax
import numpy as np

from jhmm.analysis.stays import require_covariates
from jhmm.models.base import Model, require_model
from jhmm.models.coupled import CoupledHMM
from jhmm.models.dbn import DBN
from jhmm.models.factorial import FactorialHMM
from jhmm.models.hmm import HMM
from jhmm.models.hmm_mixture import HMMMixture
from jhmm.models.hsmm import HSMM
from jhmm.models.markov import MarkovChain
from jhmm.plot import style
from jhmm.plot.choices import choose
from jhmm.transitions.higher_order import HigherOrder
from jhmm.transitions.logistic import Logistic

MOST_ROWS = 4096
MOST_LABELLED = 32
MOST_WRITTEN = 12


def _require_rows(count: int) -> None:
    if count > MOST_ROWS:
        raise ValueError(f"The matrix has {count:,} rows, but a picture is limited to {MOST_ROWS:,}.")


def _of_structure(transition: Any, covariates: Any) -> Any:
    if isinstance(transition, HigherOrder):
        return transition.probs
    _require_rows(transition.num_states)
    if not isinstance(transition, Logistic):
        return transition.matrix
    matrices = np.asarray(transition.matrix_at(require_covariates(covariates)))
    return matrices.reshape(-1, *matrices.shape[-2:]).mean(0)


def _of_symbols(model: MarkovChain) -> Any:
    shape = (model.num_symbols,) * max(model.order, 1)
    _require_rows(model.num_symbols ** len(shape))
    return jax.vmap(model.emission.following)(np.array(list(np.ndindex(shape)))).reshape(*shape, -1)


def _table(model: Model, chain: Any, covariates: Any) -> tuple[Any, str | None]:
    """Return the probabilities, with the state entered last, and the other axes' names unless they are its past."""
    if isinstance(model, HMM | HSMM):
        return _of_structure(choose(model.transition, chain, "chain"), covariates), None
    if isinstance(model, FactorialHMM):
        return _of_structure(choose(model.transitions, chain, "chain"), None), None
    if isinstance(model, HMMMixture):
        return choose(tuple(model.transitions), chain, "chain"), None
    if isinstance(model, MarkovChain):
        return _of_symbols(choose(model, chain, "chain")), None
    if isinstance(model, CoupledHMM):
        table, parents = choose(tuple(zip(model.transitions, model.parents, strict=True)), chain, "chain")
        return table, ", ".join(f"chain {parent}" for parent in parents)
    if isinstance(model, DBN):
        name = choose({name: name for name in model.initials}, chain, "chain")
        given = [*(f"previous {parent}" for parent in dict(model.previous)[name]), *dict(model.parents)[name]]
        return model.tables[name], ", ".join(given)
    raise ValueError(f"A {type(model).__name__} has no probabilities of moving between states, so no matrix to draw.")


def transition_matrix(
    model: Model, *, names: Any = None, chain: Any = None, covariates: Any = None, ax: Any = None
) -> Any:
    """Draw the probabilities of moving, with a row for each state left, or each combination that a move depends on.

    Args:
        names: A name for each state.
        chain: Which chain, variable of a `DBN` or cluster of an `HMMMixture`; else the first.
        covariates: For `Logistic` transitions, one row [P] to draw them at, or rows [T, P] to average over.
    """
    require_model(model)
    table, given = _table(model, chain, covariates)
    matrix = np.asarray(table).reshape(-1, table.shape[-1])
    _require_rows(len(matrix))
    names = model.symbols if names is None and isinstance(model, MarkovChain) else names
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
