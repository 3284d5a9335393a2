"""An HMM as a scikit-learn estimator."""

import warnings
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jhmm.data.arrays import refuse
from jhmm.data.builders import number_in_order, split
from jhmm.data.containers import Batch
from jhmm.data.ragged import Ragged
from jhmm.emissions.diagonal import DiagonalGaussian
from jhmm.extras import import_extra
from jhmm.inference.posterior import log_likelihood, smooth, viterbi
from jhmm.inference.sampling import sample
from jhmm.learning.fitting import fit
from jhmm.learning.outcome import Status
from jhmm.learning.setup import MAX_STEPS, TOL

_base = import_extra("sklearn.base", "sklearn")
_validation = import_extra("sklearn.utils.validation", "sklearn")
_exceptions = import_extra("sklearn.exceptions", "sklearn")

_REQUESTED = {"lengths": True, "groups": True, "covariates": True}
_ADVICE = {
    Status.OUT_OF_STEPS: "Raise max_steps or tol.",
    Status.COLLAPSED: "A state shrank onto repeated values; use fewer states, or give a prior.",
    Status.FAILED: "The likelihood was not finite; rescale the data, or give a prior.",
    Status.UNBOUNDED: "Some weights run to infinity; give them a jhmm.priors.Normal.",
}


def _key(random_state: Any) -> Array:
    return jax.random.key(_validation.check_random_state(random_state).randint(2**31 - 1))


def _rows(results: Any) -> Any:
    return jax.tree.map(lambda each: np.array(each.to_rows()), results, is_leaf=lambda node: isinstance(node, Ragged))


def _by_sequence(
    sample_weight: ArrayLike, count: int, lengths: ArrayLike | None, groups: ArrayLike | None
) -> np.ndarray:
    """Return each sequence's weight, [N], from that of each of `count` rows."""
    by_row = np.asarray(sample_weight, float)
    if by_row.shape != (count,):
        raise ValueError(f"sample_weight has shape {by_row.shape}, but must have an entry for each of {count} rows.")
    if groups is None:
        sizes = np.asarray(lengths, int)
        owners, weights = np.repeat(np.arange(len(sizes)), sizes), np.zeros(len(sizes))
    else:
        ids, owners = number_in_order(groups, "groups", "row")
        weights = np.zeros(len(ids))
    weights[owners] = by_row
    cause = "unlike that of another row of its sequence, but only whole sequences have weights"
    refuse(by_row != weights[owners], by_row, "sample_weight", cause, lambda index: f"row {index[0]}")
    return weights


class HMMEstimator(_base.DensityMixin, _base.BaseEstimator):  # type: ignore[name-defined]
    """`jhmm.fit` as a scikit-learn estimator. `X` has R rows, one per step, and NaN marks a missing value.

    For several sequences, pass either their `lengths`, [N], or `groups`, [R], which names each row's sequence. With
    metadata routing enabled, `lengths`, `groups` and `covariates` are requested by default. `sample_weight`, [R], must
    be constant within each sequence.

    After `fit`, `model_` is the fitted model and `fit_` is the whole `jhmm.Fit`.

    Args:
        family: As for `jhmm.fit`, as are `num_states`, `num_restarts`, `max_steps`, `tol` and `prior`. With a dict of
            families, `X` must be a DataFrame.
        options: A dict of any other keywords of `jhmm.fit`, such as `{"tied": True}`.
        random_state: A seed, a `numpy.random.RandomState`, or None for NumPy's global generator.
    """

    __metadata_request__fit: ClassVar = _REQUESTED
    __metadata_request__predict: ClassVar = _REQUESTED
    __metadata_request__predict_proba: ClassVar = _REQUESTED
    __metadata_request__score: ClassVar = _REQUESTED

    def __init__(
        self,
        family: Any = DiagonalGaussian,
        num_states: Any = 2,
        *,
        num_restarts: int | None = None,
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

    def _read(
        self,
        X: Any,
        y: ArrayLike | None,
        lengths: ArrayLike | None,
        groups: ArrayLike | None,
        covariates: Any,
        sample_weight: ArrayLike | None = None,
        fitting: bool = False,
    ) -> Batch:
        if not fitting:
            _validation.check_is_fitted(self)
        # A table stays one, so that its columns are read by name and may hold text.
        named = hasattr(X, "columns")
        rows = _validation.validate_data(self, X, reset=fitting, skip_check_array=named, ensure_all_finite="allow-nan")
        if y is not None and np.shape(np.asarray(y))[:1] != (len(rows),):
            raise ValueError(
                f"y is ignored, and does not have one entry for each of the {len(rows)} rows. If it holds the lengths "
                "of sequences, pass it as lengths=."
            )
        if lengths is not None and groups is not None:
            raise ValueError("lengths and groups both say where the sequences lie; pass only one of them.")
        if lengths is not None and (total := np.sum(np.asarray(lengths))) != len(rows):
            raise ValueError(
                f"lengths add up to {total}, but there are {len(rows)} rows. Cross-validation cannot split lengths; "
                "for that, pass each row's sequence as groups=, with metadata routing enabled."
            )
        lengths = [len(rows)] if lengths is None and groups is None else lengths
        weights = None if sample_weight is None else _by_sequence(sample_weight, len(rows), lengths, groups)
        return split(rows, lengths, by=groups, covariates=covariates, weights=weights)

    def fit(
        self,
        X: Any,
        y: ArrayLike | None = None,
        *,
        lengths: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        covariates: Any = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Fit the model to `X`, [R, D]. Issues a `ConvergenceWarning` if the fit does not converge. `y` is ignored."""
        options = {name: getattr(self, name) for name in ("num_restarts", "max_steps", "tol", "prior")}
        data = self._read(X, y, lengths, groups, covariates, sample_weight, fitting=True)
        self.fit_ = fit(_key(self.random_state), self.family, data, self.num_states, **options | (self.options or {}))
        self.model_ = self.fit_.model
        if not self.fit_.converged:
            message = f"The fit ended with {self.fit_.status} after {self.fit_.num_steps} steps. "
            warnings.warn(message + _ADVICE[self.fit_.status], _exceptions.ConvergenceWarning, stacklevel=2)
        return self

    def predict(
        self, X: Any, lengths: ArrayLike | None = None, *, groups: ArrayLike | None = None, covariates: Any = None
    ) -> Any:
        """Return the most probable path, [R]."""
        data = self._read(X, None, lengths, groups, covariates)
        return _rows(viterbi(self.model_, data).states)

    def fit_predict(
        self,
        X: Any,
        y: ArrayLike | None = None,
        *,
        lengths: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        covariates: Any = None,
        sample_weight: ArrayLike | None = None,
    ) -> Any:
        """Fit, and return the most probable path, [R]."""
        self.fit(X, y, lengths=lengths, groups=groups, covariates=covariates, sample_weight=sample_weight)
        return self.predict(X, lengths, groups=groups, covariates=covariates)

    def predict_proba(
        self, X: Any, lengths: ArrayLike | None = None, *, groups: ArrayLike | None = None, covariates: Any = None
    ) -> Any:
        """Return the posterior of each state, [R, K]."""
        data = self._read(X, None, lengths, groups, covariates)
        return _rows(smooth(self.model_, data).marginals)

    def score(
        self,
        X: Any,
        y: ArrayLike | None = None,
        *,
        lengths: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        covariates: Any = None,
        sample_weight: ArrayLike | None = None,
    ) -> float:
        """Return the sum of the sequences' log-likelihoods, each multiplied by its weight. `y` is ignored."""
        data = self._read(X, y, lengths, groups, covariates, sample_weight)
        totals = np.asarray(log_likelihood(self.model_, data), float)
        weights = np.ones(len(data)) if data.weights is None else np.asarray(data.weights)
        return float(totals[weights > 0] @ weights[weights > 0])

    def sample(self, n_samples: int = 1, random_state: Any = None, *, covariates: Any = None) -> tuple[Any, Any]:
        """Draw one sequence, and return `(X, states)`. `random_state` defaults to the estimator's own."""
        _validation.check_is_fitted(self)
        key = _key(self.random_state if random_state is None else random_state)
        drawn = jax.tree.map(np.array, sample(key, self.model_, n_samples, covariates=covariates))
        x = drawn.observations
        if isinstance(x, dict):
            x = np.column_stack([x[name] for name in self.feature_names_in_ if name in x])
        return x[:, None] if x.ndim == 1 else x, drawn.states
