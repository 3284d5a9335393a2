"""Forecasts of the states and the observations after the end of the data."""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jhmm.data.arrays import refuse, to_array
from jhmm.data.containers import Steps
from jhmm.data.frames import Native, keep_columns
from jhmm.data.originals import may_be_rounded
from jhmm.data.origins import origin_of
from jhmm.data.reading import read
from jhmm.data.table import cast
from jhmm.emissions.base import encode_steps
from jhmm.emissions.predictive import Components
from jhmm.emissions.scoring import looks_back
from jhmm.engine import compiled
from jhmm.inference.gaussian_sums import follow_autoregressions
from jhmm.inference.outlook import Outlook, emission_covariates, last_gaps, look_ahead, mixtures, where_defined
from jhmm.inference.quantiles import quantiles
from jhmm.inference.simulation import continue_sequence
from jhmm.inference.steps_ahead import read_ahead
from jhmm.memory import require_room
from jhmm.models.base import Model, Trained, model_in
from jhmm.models.preparation import prepare
from jhmm.models.rounding import require_fine_precision
from jhmm.numerics import einsum, is_traced, logsumexp
from jhmm.parameters.checks import read_count
from jhmm.struct import Struct, Tree, describe
from jhmm.transitions.continuous import without_exact


def _moment(model: Model, outlook: Outlook, *, is_variance: bool) -> Tree:
    """Return the mean or the variance of each channel after one sequence, [H, ...]."""

    def of_gaussians(weights: Array, means: Array, variances: Array) -> Array:
        mean = einsum("n,nd->d", weights, means)
        return einsum("n,nd->d", weights, variances + (means - mean[None]) ** 2) if is_variance else mean

    def of_mixture(own: Components) -> Array:
        return (own.variance() if is_variance else own.mean())[0]

    def at(log_probs: Array, covariates: Tree, lagged: Tree) -> Tree:
        return where_defined(of_mixture, (), mixtures(model, jnp.exp(log_probs)[None], covariates), lagged)

    lagged = follow_autoregressions(model, outlook, of_gaussians)
    return jax.vmap(at)(outlook.asked(outlook.log_probs), emission_covariates(model, outlook), lagged)


def _log_probs(model: Model, outlook: Outlook, values: Steps) -> Array:
    """Return the log density of n values at each step after one sequence, [H, n]."""

    def repeated(tree: Tree) -> Tree:
        return jax.tree.map(lambda each: jnp.broadcast_to(each, (values.num_rows, *each.shape)), tree)

    def step(log_probs: Array, covariates: Tree) -> Array:
        steps = values.replace(covariates=repeated(covariates), lags=repeated(outlook.lags))
        return logsumexp(log_probs[None] + model.chain(steps).scorer(steps), 1)

    return jax.vmap(step)(outlook.log_probs, outlook.given.covariates)


@compiled
def _for_each(model: Model, outlook: Outlook, *more: Tree, function: Callable[..., Tree], **options: bool) -> Tree:
    """Apply a function of one sequence's outlook to that of one sequence or of many."""
    one = functools.partial(function, model, **options)
    return (one if outlook.log_probs.ndim == 2 else jax.vmap(one, (0, *[None] * len(more))))(outlook, *more)


@functools.partial(compiled, runs=1)
def _draws(key: Array, model: Model, outlook: Outlook, *, num_samples: int) -> Tree:
    def draw(key: Array, own: Outlook) -> Tree:
        return own.asked(continue_sequence(key, model, own.log_probs[0], own.lags, own.given, len(own.log_probs)))

    keys = jax.random.split(key, (num_samples, *outlook.log_probs.shape[:-2]))
    return jax.vmap(draw if outlook.log_probs.ndim == 2 else jax.vmap(draw), (0, None))(keys, outlook)


class Forecast(Struct):
    """The H steps after the data, from `jhmm.forecast`. Each statistic is computed when it is asked for.

    Shapes are for one sequence. For many, an axis [N] comes before [H]. Channels give a dict or a tuple of arrays.
    """

    log_marginals: Tree  # [H, K]
    model: Model
    outlook: Outlook
    mapped: Array | np.ndarray  # a scalar, which gains an axis from each vmap that returns it

    @property
    def marginals(self) -> Tree:
        """The distribution of the state at each step ahead, [H, K]."""
        return jax.tree.map(jnp.exp, self.log_marginals)

    def _moment(self, is_variance: bool) -> Tree:
        self.outlook.require_lags()
        if self.mapped.ndim:
            return jax.vmap(lambda own: own._moment(is_variance))(self)
        return _for_each(self.model, self.outlook, function=_moment, is_variance=is_variance)

    @property
    def mean(self) -> Tree:
        """The expected observation at each step ahead, [H, ...]. For an angle, it is the mean direction."""
        return self._moment(is_variance=False)

    @property
    def variance(self) -> Tree:
        """The variance of each feature at each step ahead, [H, ...]. For an angle, it is the circular variance."""
        return self._moment(is_variance=True)

    def _quantiles(self, levels: np.ndarray) -> Tree:
        if self.mapped.ndim:
            each = (jax.tree.map(operator.itemgetter(i), self)._quantiles(levels) for i in range(len(self.mapped)))
            return jax.tree.map(lambda *parts: np.stack(parts), *each)
        single = self.outlook.log_probs.ndim == 2
        outlook = jax.tree.map(lambda values: values[None], self.outlook) if single else self.outlook
        found = quantiles(self.model, outlook, levels.ravel())
        return jax.tree.map(lambda each: each.reshape(levels.shape + each.shape[1 + single :]), found)

    def quantile(self, q: ArrayLike) -> Tree:
        """Return the smallest x with P(X <= x) >= q, for each feature at each step ahead, [H, ...].

        Several levels `q`, [Q], give [Q, H, ...]. The quantiles of counts are whole numbers. Those of an autoregression
        are close approximations beyond the first step. It uses SciPy, so it does not run under a transform.
        """
        if is_traced(self, levels := to_array(q, "q")):
            raise ValueError(
                "quantile uses SciPy's distribution functions, so call it outside jit, vmap and grad. A forecast can "
                "be returned from those, and .mean, .variance and .sample work inside them."
            )
        if not levels.size:
            raise ValueError("q is empty, but must hold at least one level, such as 0.5 for the median.")
        cause = "but must lie strictly between 0 and 1; for 95%, write 0.95"
        refuse(~((levels > 0) & (levels < 1)), levels, "q", cause, lambda index: f"entry {index[0]}" if index else "")
        self.outlook.require_lags()
        return jax.device_put(jax.device_get(self)._quantiles(levels.astype(float)))

    def _sample(self, key: Array, num_samples: int) -> Tree:
        if self.mapped.ndim:
            return jax.vmap(Forecast._sample, (0, 0, None))(self, jax.random.split(key, len(self.mapped)), num_samples)
        return _draws(key, self.model, self.outlook, num_samples=num_samples)

    def sample(self, key: Array, num_samples: int) -> Tree:
        """Draw continuations of the data, [num_samples, H, ...]. Each follows one path of states through all H steps.

        So they answer questions about several steps at once, such as a total or a maximum. Symbols come back as in
        `jhmm.sample`.
        """
        num_samples = read_count(num_samples, "num_samples")
        require_room((num_samples, *self.outlook.log_probs.shape[:-1], 4), "These draws")
        self.outlook.require_lags()
        return self.model.observer.decode(self._sample(key, num_samples))

    def log_prob(self, values: Native) -> Array:
        """Return the log density of each of n values, at each step ahead, [H, n]."""
        model, outlook = self.model, self.outlook
        if outlook.lags is not None and outlook.log_probs.shape[-2] > 1:
            raise ValueError(
                "Under an autoregression, the density is known only one step ahead of the last observation; use "
                "horizon=1, on data that do not end in a gap. For a MarkovChain, use its .to_hmm()."
            )
        table = read(keep_columns(values, model.observer.feature_names))
        if not table.single:
            raise ValueError("log_prob takes values as one sequence, but they are many.")
        table = table.encoded(functools.partial(encode_steps, model.observer, []))
        stand_ins = jax.tree.map(
            lambda c: np.zeros((table.steps.num_rows, *c.shape[outlook.log_probs.ndim - 1 :])), outlook.given.covariates
        )
        model.check(table.steps.replace(covariates=stand_ins), table.place)
        require_fine_precision(model.observer, table.steps if may_be_rounded(table.steps) else None)
        log_probs = _for_each(model, outlook, cast(table.steps), function=_log_probs)
        if not is_traced(log_probs) and np.isnan(log_probs).any():  # values of other channels need no lags
            outlook.require_lags()
        return log_probs

    def __repr__(self) -> str:
        return describe("Forecast", {"marginals": self.marginals})


def forecast(
    model: Model | Trained, data: Native, horizon: int | None = None, *, covariates: Native = None, times: Native = None
) -> Forecast:
    """Predict the `horizon` steps after the data, taking the model's parameters as known.

    Args:
        horizon: The number of steps, H. By default it is 1, or the number of rows of `covariates` or `times`.
        covariates: The covariates of the steps ahead, [H, P]. In a dict, a single value holds for all of them. For many
            sequences, give one set for all, or one for each: in a list, a dict by id, or a long table with the column
            that the data were split by.
        times: For a model in continuous time, the times of the steps ahead, [H], on the clock of the data. For many
            sequences, give them as for `covariates`.

    Returns:
        A `Forecast`. It has the states' `.marginals`, [H, K], and for the observations `.mean`, `.variance`,
        `.quantile(q)`, `.sample(key, num_samples)` and `.log_prob(values)`.

    >>> import jhmm
    >>> model = jhmm.HMM([1, 0], [[0, 1], [1, 0]], jhmm.emissions.Poisson([1, 9]))
    >>> ahead = jhmm.forecast(model, [0], horizon=2)
    >>> ahead.mean.tolist(), ahead.quantile(0.95).tolist()
    ([9.0, 1.0], [14.0, 3.0])
    """
    model = model_in(model)
    batch = prepare(model, data)
    ahead, horizon = read_ahead(model, batch, origin_of(data).id_column, horizon, covariates, times)
    # A last gap can be crossed only where the model needs to be told nothing about its steps.
    crosses = looks_back(model.observer) and not jax.tree.leaves(ahead) and not is_traced(batch)
    longest = int((skipped := last_gaps(batch.packed)).max()) if crosses else 0
    found = look_ahead(
        model, batch.packed, ahead, skipped if longest else None, horizon=horizon, num_steps=horizon + longest
    )
    shown, outlook = jax.tree.map(batch.per_sequence, found)
    return Forecast(shown, without_exact(model), outlook, np.zeros((), np.float32))
