"""Linear regressions and autoregressions under their priors: Gaussians whose means have slopes."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.emissions.base import Emission
from jhmm.emissions.glm import Given
from jhmm.emissions.least_squares import Residuals
from jhmm.emissions.linear_gaussian import LinearGaussian
from jhmm.learning.conjugate.gaussians import Gaussians
from jhmm.learning.conjugate.wishart import Values
from jhmm.numerics import einsum
from jhmm.parameters.normal_priors import Conjugate, MatrixNormal, as_slopes
from jhmm.parameters.rules import Pattern


def _by_input(entries: np.ndarray) -> np.ndarray:
    """Return marks on the weights as [K, D, P]."""
    by_response = entries[:, None] if entries.ndim == 2 else entries.swapaxes(1, 2)
    return by_response.reshape(*by_response.shape[:2], -1)


class Regressions(Gaussians):
    """A `LinearRegression` or an `Autoregression`."""

    part: LinearGaussian

    def _as_weights(self, slopes: Array) -> Array:
        return vars(self.part.with_line(slopes, self.values.intercepts))["weights"]

    def _slopes(self, shape: tuple[int, ...]) -> tuple[Array, np.ndarray]:
        return as_slopes(vars(self.part)["weights"]), _by_input(self._movable("weights"))[:, 0]

    def _line(self, prior: Conjugate) -> MatrixNormal:
        return prior.line(vars(self.part)["weights"].shape)

    def _fields(self, line: MatrixNormal) -> dict[str, Array]:
        weights = self._as_weights(line.slopes)
        own = {"weights": weights, "weight_count": jnp.zeros((1,) * weights.ndim)}
        return super()._fields(line) | own | {"centre": line.centre, "weight_precision": line.precision}

    def _with_values(self, values: Values) -> Emission:
        weights = self.rules.unless_frozen("weights", self._as_weights(values.slopes), vars(self.part)["weights"])
        return super()._with_values(values).with_fields({"weights": weights})

    def _residuals(self, statistics: Residuals) -> Residuals:
        return statistics

    def _means_at(self, x: Given, states: Array) -> Array:
        return self.values.intercepts[states] + einsum("ndp,np->nd", self.values.slopes[states], x.inputs)

    def allows(self, name: str, pattern: Pattern) -> bool:
        if name != "weights":
            return super().allows(name, pattern)
        frozen = _by_input(pattern.frozen)  # an input's weights on all responses go together
        return bool(np.all(frozen == frozen[:, :1]) and not pattern.tied.any())

    def columns(self, x: Given) -> Array:
        inputs = jnp.where(self.part.observed(x)[:, None], x.inputs, jnp.nan)
        return jnp.concatenate([inputs, super().columns(x.y)], 1)

    def completed(self, key: Array, x: Given, weights: Array) -> Given:
        return x._replace(y=self._filled(key, x.y, x, weights))
