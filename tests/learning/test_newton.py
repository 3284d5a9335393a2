"""The numerical M-step, and the shorter ways that it takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from scipy import special

from jhmm import emissions, transitions
from jhmm.emissions.glm import Given
from jhmm.emissions.special import log_half_step, stirling_error
from jhmm.parameters.newton import ascend
from jhmm.summaries import Rows


@pytest.mark.parametrize("kind", ["Logistic", "LogisticRegression", "PoissonRegression"])
def test_an_expansion_has_the_derivatives_of_its_objective(kind):
    rng = np.random.default_rng(0)
    covariates = rng.normal(3, 1, (20, 2))
    with jax.enable_x64():
        if kind == "Logistic":
            allowed = np.array([[1, 1, 0], [1, 1, 1], [1, 1, 1]], bool)
            part = transitions.Logistic(rng.normal(size=(3, 3, 2)), np.where(allowed, rng.normal(size=(3, 3)), -np.inf))
            rows = Rows(covariates, rng.random((20, 3, 3)) * allowed)
        else:
            part = getattr(emissions, kind)(rng.normal(0, 0.3, (2, 2)), [0.5, -1])
            rows = Rows(Given(rng.choice([0, 1, np.nan], 20), covariates), rng.random((20, 2)))
        point, rebuild = ravel_pytree(part)

        def derivatives(total):
            slopes = jax.grad(lambda point: total(rebuild(point).objective(jax.tree.map(jnp.asarray, rows))))
            return jax.jit(lambda point: jnp.vstack([slopes(point), jax.jacfwd(slopes)(point)]))(point)

        expected = derivatives(lambda terms: jnp.sum(terms.weights * jnp.where(terms.weights > 0, terms.values, 0)))
        np.testing.assert_allclose(derivatives(lambda terms: terms.expansion()), expected, atol=1e-9, equal_nan=False)


def test_a_rough_ascent_stops_early_only_where_little_is_left():
    tops = np.array([[0.1], [3], [-30]], np.float32)
    values = Partial(lambda tops, point: (point - tops) - jnp.exp(point - tops).clip(max=1e30), tops)
    full, rough = (np.asarray(ascend(values, None, jnp.ones((3, 1)), 1, each)) for each in (False, True))
    np.testing.assert_allclose(full, tops, atol=1e-4)
    np.testing.assert_allclose(rough[0], np.expm1(0.1), rtol=1e-4)  # one step of Newton's
    np.testing.assert_allclose(rough, tops, atol=0.15)


@pytest.mark.parametrize(("x64", "tolerance"), [(False, 1e-6), (True, 1e-13)])
def test_gamma_functions_by_recurrence(x64, tolerance):
    x = np.geomspace(1 / 64, 32, 45).astype(np.float32).astype(float)
    stirling = (x + 0.5) * np.log(x) - x + 0.5 * np.log(2 * np.pi)
    with jax.enable_x64(x64):
        errors, steps = jax.jit(lambda x: (stirling_error(x), log_half_step(x)))(x)
    np.testing.assert_allclose(errors, special.gammaln(x + 1) - stirling, rtol=0, atol=tolerance)
    np.testing.assert_allclose(steps, np.log(special.poch(x, 0.5) / np.sqrt(x)), rtol=0, atol=tolerance)
