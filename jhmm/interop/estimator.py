"""An HMM as a scikit-learn estimator."""

from typing import Any, Self

import jax
import numpy as np
from jax import Array

from jhmm.data.arrays import is_frame
from jhmm.data.builders import split
from jhmm.data.containers import Batch
from jhmm.data.ragged import Ragged
from jhmm.emissions.diagonal import DiagonalGaussian
from jhmm.extras import import_extra
from jhmm.inference.posterior import log_likelihood, smooth, viterbi
from jhmm.inference.sampling import sample
from jhmm.learning.restarts import NUM_RESTARTS, fit
from jhmm.learning.setup import MAX_STEPS, TOL

_base = import_extra("sklearn.base", "sklearn")
_validation = import_extra("sklearn.utils.validation", "sklearn")


def _key(random_state: Any) -> Array:
    return jax.random.key(_validation.check_random_state(random_state).randint(2**31 - 1))


def _rows(results: Any) -> Any:
    return jax.tree.map(lambda each: np.array(each.to_rows()), results, is_leaf=lambda node: isinstance(node, Ragged))


class HMMEstimator(_base.DensityMixin, _base.BaseEstimator):  # type: ignore[name-defined]
    """`jhmm.fit` with scikit-learn's interface. `X` has a row a step, and `lengths` cuts it into sequences.

    NaN marks a missing value. After `fit`, `model_` is the model and `fit_` the whole `jhmm.Fit`.

    Args:
        family: As for `jhmm.fit`, like the arguments up to `prior`. A dict of families takes a DataFrame.
        options: A dict of any other options of `jhmm.fit`, such as `{"tied": True}`.
        random_state: A seed, a `numpy.random.RandomState`, or None for NumPy's global one.
    """

    def __init__(
        self,
        family: Any = DiagonalGaussian,
        num_states: Any = 2,
        *,
        num_restarts: int = NUM_RESTARTS,
        max_steps: int = MAX_STEPS,
        tol: float = TOL,
        prior: Any = None,
        options: dict[str, Any] | None = None,
        random_state: Any = 0,
    ) -> None:
        self.family = family
        self.num_states = num_states
        self.num_restarts = num_restarts
        self.max_steps = max_steps
        self.tol = tol
        self.prior = prior
        self.options = options
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _read(self, X: Any, y: Any, lengths: Any, covariates: Any, fitting: bool = False) -> Batch:
        if not fitting:
            _validation.check_is_fitted(self)
        rows = _validation.validate_data(self, X, reset=fitting, ensure_all_finite="allow-nan")
        if y is not None and np.shape(np.asarray(y))[:1] != rows.shape[:1]:
            raise ValueError(
                f"y is ignored, and does not have one entry for each of the {len(rows)} rows. If it holds the lengths "
                "of sequences, pass it as lengths=."
            )
        return split(X if is_frame(X) else rows, [len(rows)] if lengths is None else lengths, covariates=covariates)

    def fit(self, X: Any, y: Any = None, *, lengths: Any = None, covariates: Any = None) -> Self:
        """Fit the model to rows [R, D]. `y` is ignored."""
        options = {name: getattr(self, name) for name in ("num_restarts", "max_steps", "tol", "prior")}
        data = self._read(X, y, lengths, covariates, fitting=True)
        self.fit_ = fit(_key(self.random_state), self.family, data, self.num_states, **options | (self.options or {}))
        self.model_ = self.fit_.model
        return self

    def predict(self, X: Any, lengths: Any = None, *, covariates: Any = None) -> Any:
        """Return the most probable path, [R]."""
        data = self._read(X, None, lengths, covariates)
        return _rows(viterbi(self.model_, data).states)

    def fit_predict(self, X: Any, y: Any = None, *, lengths: Any = None, covariates: Any = None) -> Any:
        """Fit, and return the most probable path, [R]."""
        return self.fit(X, y, lengths=lengths, covariates=covariates).predict(X, lengths, covariates=covariates)

    def predict_proba(self, X: Any, lengths: Any = None, *, covariates: Any = None) -> Any:
        """Return the posterior of each state, [R, K]."""
        data = self._read(X, None, lengths, covariates)
        return _rows(smooth(self.model_, data).marginals)

    def score(self, X: Any, y: Any = None, *, lengths: Any = None, covariates: Any = None) -> float:
        """Return the log-likelihood, summed over sequences. `y` is ignored."""
        data = self._read(X, y, lengths, covariates)
        return float(np.sum(np.asarray(log_likelihood(self.model_, data), float)))

    def sample(self, n_samples: int = 1, random_state: Any = None, *, covariates: Any = None) -> tuple[Any, Any]:
        """Draw one sequence, by default with the estimator's own `random_state`. Return its rows and its states."""
        _validation.check_is_fitted(self)
        key = _key(self.random_state if random_state is None else random_state)
        drawn = jax.tree.map(np.array, sample(key, self.model_, n_samples, covariates=covariates))
        x = drawn.observations
        if isinstance(x, dict):
            x = np.column_stack([x[name] for name in self.feature_names_in_ if name in x])
        return x[:, None] if x.ndim == 1 else x, drawn.states
