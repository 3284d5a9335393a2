"""The ways in which a `Regression` is computed. Any family can be taken row by row, and the commonest have a GLM."""

import abc
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.emissions.autoregression import Autoregression
from jhmm.emissions.base import Emission, terms_by_row
from jhmm.emissions.binomial import Bernoulli, Binomial
from jhmm.emissions.categorical import Categorical
from jhmm.emissions.density import Density
from jhmm.emissions.diagonal import DiagonalGaussian, Normal
from jhmm.emissions.gaussian import Gaussian
from jhmm.emissions.glm import Canonical, Given, LinearRegression, LogisticRegression, PoissonRegression
from jhmm.emissions.least_squares import too_few_rows
from jhmm.emissions.linear_gaussian import LinearGaussian
from jhmm.emissions.poisson import Poisson
from jhmm.emissions.vector_regression import VectorRegression
from jhmm.emissions.walking import rows_by_path
from jhmm.initials.softmax import Softmax
from jhmm.numerics import einsum, limits, safe_log
from jhmm.parameters.field_weights import FieldWeights
from jhmm.parameters.normal_priors import Conjugate
from jhmm.parameters.part import Terms
from jhmm.parameters.rules import Rules
from jhmm.struct import Tree
from jhmm.summaries import Rows


class Regressed(NamedTuple):
    """What a family reads, with the covariates of each field."""

    y: Tree
    inputs: dict[str, Array]  # [n, P]


class Form:
    """Row by row: the family is mapped over the rows, each with parameters of its own."""

    def __init__(self, base: Emission, weights: Mapping[str, FieldWeights]) -> None:
        self.base, self.weights = base, weights

    def values(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Return the fields that covariates move, [*field, n]."""
        constraints = self.base.constraints(Rules())
        return {
            path: jax.vmap(constraints[path].shifted, (None, -1), -1)(
                constraints[path].current, each.shifts(inputs[path])
            )
            for path, each in self.weights.items()
        }

    def by_row(self, function: Callable[..., Tree], inputs: Mapping[str, Array], *rows: Tree) -> Tree:
        """Return `function(family, *rows)`, [n, ...], with each row given to the family at its own covariates."""

        def at_row(values: Mapping[str, Array], rows: Tree) -> Tree:
            found = function(self.base.with_fields(values), *jax.tree.map(lambda each: each[None], rows))
            return jax.tree.map(lambda each: each[0], found)

        return jax.vmap(at_row, (-1, 0))(self.values(inputs), rows)

    def typical(self, x: Regressed) -> Emission:
        """Return the family at the mean covariates of the rows that are observed."""
        seen = self.base.observed(x.y)[:, None]
        centres = {path: (seen * each).sum(0, keepdims=True) / seen.sum().clip(1) for path, each in x.inputs.items()}
        return self.base.with_fields({path: each[..., 0] for path, each in self.values(centres).items()})

    def log_density(self, x: Regressed) -> Array:
        """Return [n, K]."""
        return self.by_row(type(self.base).log_density, x.inputs, x.y)

    def objective(self, rows: Rows) -> Terms:
        """Return the objective of the M-step, without the scalings of the covariates."""
        return terms_by_row(self.base, rows.weights, self.log_density(rows.x))

    def solves(self, rules: Rules) -> set[str]:
        """Return the paths of the regression's fields that have a closed form under some rules."""
        return set()

    def solved(self, rows: Rows, rules: Rules) -> dict[str, Array]:
        """Return the best values of those fields, given the others."""
        return {}

    def _fits_exactly(self, rows: Rows) -> Array:
        """Return whether some state's density of a feature is no wider than a few roundings of its values."""
        (weights, values, *_), y = self.objective(rows), rows.x.y
        if not isinstance(y, Array) or values.shape[1:] != y.T.shape:
            return jnp.array(False)
        peaks = values + safe_log(32 * limits().eps * abs(y.T[None]))
        return jnp.any(jnp.where((weights > 0) & jnp.isfinite(peaks), weights * peaks, 0).sum(-1) > 0.5)

    def collapsed(self, rows: Rows, rules: Rules) -> Array:
        """Return whether the family would collapse on a state's rows, or the weights fit them exactly."""
        base, weights = self.typical(rows.x), rows.weights * self.base.observed(rows.x.y)[:, None]
        if base.is_discrete:
            return jnp.array(False)
        x, problems = rows_by_path(base, rows.x.y), base.problems(base.statistics(rows.x.y, weights))
        flags = [
            part.collapsed(own, rules.of("base").of(path), x.get(path))
            for path, (part, own, _) in problems.items()
            if hasattr(part, "collapsed")
        ]
        if flags and not (rules.priors or rules.patterns or rules.frozen):
            flags.append(too_few_rows(weights.sum(0), max(each.shape[1] for each in rows.x.inputs.values())))
        flags += [self._fits_exactly(rows)] if flags else []
        return functools.reduce(jnp.logical_or, flags, jnp.array(False))


class _Elementwise(Form):
    """A `Density`, in which each state and feature is a problem of its own."""

    base: Density

    def _by_feature(self, x: Regressed) -> dict[str, Array]:
        shape = self.base.num_states, max(self.base.event_shape, default=1), len(x.y)
        return {path: values.reshape(shape) for path, values in self.values(x.inputs).items()}

    def log_density(self, x: Regressed) -> Array:
        return self.base.log_density_by_row(x.y, self._by_feature(x))

    def objective(self, rows: Rows) -> Terms:
        return self.base.objective_by_row(Rows(rows.x.y, rows.weights), self._by_feature(rows.x))


class Generalized(Form, abc.ABC):
    """A family of one field, under its canonical link. Logits stay exact where probabilities would round to 0 or 1."""

    @abc.abstractmethod
    def glm(self, rows: Rows) -> tuple[Canonical | Softmax, Rows]:
        """Return the same regression with intercepts on the scale of the link, and the rows as that reads them."""

    def objective(self, rows: Rows) -> Terms:
        glm, own = self.glm(rows)
        return glm.objective(own)


class _Counts(Generalized, abc.ABC):
    @abc.abstractmethod
    def _given(self, x: Regressed) -> tuple[Canonical, Given]: ...

    def glm(self, rows: Rows) -> tuple[Canonical, Rows]:
        glm, given = self._given(rows.x)
        return glm, Rows(given, rows.weights)

    def log_density(self, x: Regressed) -> Array:
        glm, given = self._given(x)
        return glm.log_density(given)


class _Events(_Counts):
    base: Poisson

    def _given(self, x: Regressed) -> tuple[Canonical, Given]:
        glm = PoissonRegression.unchecked(weights=self.weights["rates"].weights, intercepts=safe_log(self.base.rates))
        return glm, Given(x.y, x.inputs["rates"])


class _FromChances(LogisticRegression):
    """Its intercepts are stored as probabilities, so weights that run to infinity halt where those round to 1."""

    def unbounded(self, statistics: Rows, free: Array) -> Array:
        is_halted = jnp.isfinite(self.intercepts) & (self.intercepts > -np.log(4 * limits().eps))
        is_steep = jnp.ptp(einsum("...p,np->...n", jnp.where(free, self.weights, 0), statistics.x.inputs), -1) > 5
        return super().unbounded(statistics, free) | (is_halted & is_steep).reshape(len(free), -1).any(1)


class _Successes(_Counts):
    base: Binomial

    def _given(self, x: Regressed) -> tuple[Canonical, Given]:
        base, (successes, trials) = self.base, x.y
        logits = safe_log(base.probs) - safe_log(1 - base.probs)
        if base.num_trials != 1:
            trials = jnp.full(len(successes), 1.0 * int(base.num_trials)) if trials is None else trials[:, 0]
        given = Given(successes.reshape(len(successes), *base.event_shape), x.inputs["probs"], trials)
        return _FromChances.unchecked(weights=self.weights["probs"].weights, intercepts=logits), given


class _Choices(Generalized):
    base: Categorical

    def _softmax(self) -> Softmax:
        return Softmax.unchecked(weights=self.weights["probs"].weights, intercepts=safe_log(self.base.probs))

    def _chosen(self, x: Regressed) -> Array:
        """Return each row's symbol as a mask, [V, n]."""
        return jnp.arange(self.base.num_symbols)[:, None] == x.y[None]

    def glm(self, rows: Rows) -> tuple[Softmax, Rows]:
        counts = rows.weights.T[:, None] * self._chosen(rows.x)[None]
        return self._softmax(), Rows(rows.x.inputs["probs"], jnp.moveaxis(counts, -1, 0))

    def log_density(self, x: Regressed) -> Array:
        return jnp.where(self._chosen(x)[None], self._softmax().log_probs_at(x.inputs["probs"]), 0).sum(1).T


class _LeastSquares(Form, abc.ABC):
    """A Gaussian whose mean alone depends on covariates."""

    centre, spread = "means", "covariances"  # the family's fields

    @abc.abstractmethod
    def _each_line(self, function: Callable[[LinearGaussian, Given], Tree], x: Regressed) -> Tree:
        """Return `function(line, its rows)` for each independent set of features, along a new last axis."""

    @abc.abstractmethod
    def _fields_of(self, lines: Tree) -> dict[str, Array]:
        """Return the regression's fields by path, given lines as `_each_line` stacks them."""

    def _coefficients(self) -> set[str]:
        return {f"weights.{self.centre}", *(f"base.{path}" for path, _ in self.base.fields() if path != self.spread)}

    def log_density(self, x: Regressed) -> Array:
        return self._each_line(lambda line, given: line.log_density(given), x).sum(-1)

    def solves(self, rules: Rules) -> set[str]:
        spread, coefficients = f"base.{self.spread}", self._coefficients()
        if isinstance(rules.prior(spread), Conjugate):
            return set()
        is_free = not any(path in rules.frozen or rules.holds_apart(path) for path in coefficients)
        pattern = rules.pattern(spread)
        is_pooled = spread not in rules.priors and (
            pattern is None or (pattern.is_shared and not rules.linked_fields())
        )
        return (coefficients if is_free else set()) | ({spread} - rules.frozen if is_pooled else set())

    def _for_line(self, rules: Rules) -> Rules:
        solved, own = self.solves(rules), rules.renamed({f"base.{self.spread}": self.spread})
        own = own if f"base.{self.spread}" in solved else Rules().holding([self.spread])
        return own if self._coefficients() <= solved else own.holding(["weights", "intercepts"])

    def solved(self, rows: Rows, rules: Rules) -> dict[str, Array]:
        if not (paths := self.solves(rules)):
            return {}
        own = self._for_line(rules)
        lines = self._each_line(lambda line, x: line.update(line.statistics(x, rows.weights), own), rows.x)
        return {path: values for path, values in self._fields_of(lines).items() if path in paths}

    def collapsed(self, rows: Rows, rules: Rules) -> Array:
        if f"base.{self.spread}" not in self.solves(rules):
            return super().collapsed(rows, rules)
        own = self._for_line(rules)
        return self._each_line(lambda line, x: line.collapsed(line.statistics(x, rows.weights), own, x), rows.x).any()


class _ByFeature(_LeastSquares):
    base: Normal | DiagonalGaussian
    spread = "scales"

    def _each_line(self, function: Callable[[LinearGaussian, Given], Tree], x: Regressed) -> Tree:
        def of_feature(weights: Array, means: Array, scales: Array, y: Array) -> Tree:
            line = LinearRegression.unchecked(weights=weights, intercepts=means, scales=scales)
            return function(line, Given(y, x.inputs["means"]))

        features = self.weights["means"].weights, self.base.means, self.base.scales, x.y
        if self.base.event_shape:
            return jax.vmap(of_feature, 1, -1)(*features)
        return jax.tree.map(lambda each: each[..., None], of_feature(*features))

    def _for_line(self, rules: Rules) -> Rules:
        own = super()._for_line(rules)
        return own.replace_unchecked(patterns=tuple((path, each.by_state()) for path, each in own.patterns))

    def _fields_of(self, lines: LinearRegression) -> dict[str, Array]:
        shape = self.base.means.shape
        return {
            "weights.means": lines.weights.mT.reshape(*shape, -1),
            "base.means": lines.intercepts.reshape(shape),
            "base.scales": lines.scales.reshape(shape),
        }


class _Correlated(_LeastSquares):
    base: Gaussian

    def _each_line(self, function: Callable[[LinearGaussian, Given], Tree], x: Regressed) -> Tree:
        line = VectorRegression.unchecked(
            weights=self.weights["means"].weights, intercepts=self.base.means, covariances=self.base.covariances
        )
        return jax.tree.map(lambda each: each[..., None], function(line, Given(x.y, x.inputs["means"])))

    def _fields_of(self, lines: VectorRegression) -> dict[str, Array]:
        values = (each[..., 0] for each in (lines.weights, lines.intercepts, lines.covariances))
        return dict(zip(("weights.means", "base.means", "base.covariances"), values, strict=True))


class _WithLags(_LeastSquares):
    """The covariates come before the lags, as further inputs of the same line."""

    base: Autoregression
    centre = "intercepts"

    def _each_line(self, function: Callable[[LinearGaussian, Given], Tree], x: Regressed) -> Tree:
        base = self.base
        weights = jnp.concatenate([self.weights["intercepts"].weights, base.as_slopes(base.weights)], 2)
        line = VectorRegression.unchecked(weights=weights, intercepts=base.intercepts, covariances=base.covariances)
        given = Given(x.y.y, jnp.concatenate([x.inputs["intercepts"], x.y.inputs], 1))
        return jax.tree.map(lambda each: each[..., None], function(line, given))

    def _fields_of(self, lines: VectorRegression) -> dict[str, Array]:
        weights, slopes = jnp.split(lines.weights[..., 0], [self.weights["intercepts"].weights.shape[-1]], 2)
        base = self.base.with_line(slopes, lines.intercepts[..., 0])
        return {
            "weights.intercepts": weights,
            "base.weights": base.weights,
            "base.intercepts": base.intercepts,
            "base.covariances": lines.covariances[..., 0],
        }


# By the exact type, as a subclass may have a density of its own.
_GLMS: dict[tuple[type | str, ...], type[Form]] = {
    (Poisson, "rates"): _Events,
    (Bernoulli, "probs"): _Successes,
    (Binomial, "probs"): _Successes,
    (Categorical, "probs"): _Choices,
    (Normal, "means"): _ByFeature,
    (DiagonalGaussian, "means"): _ByFeature,
    (Gaussian, "means"): _Correlated,
    (Autoregression, "intercepts"): _WithLags,
}


def form_of(base: Emission, weights: Mapping[str, FieldWeights]) -> Form:
    """Return the quickest way to compute a family with weights on some of its fields."""
    return _GLMS.get((type(base), *weights), _Elementwise if isinstance(base, Density) else Form)(base, weights)
