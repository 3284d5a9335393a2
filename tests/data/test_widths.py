"""Padded results are as wide as the longest sequence wherever that is known."""

import jax
import numpy as np

import jhmm
from tests.models import gaussian_pair


def test_a_batch_that_a_transform_closes_over_keeps_its_width():
    batch = jhmm.batch([np.zeros(length) for length in (5, 9, 7)])
    smoothed = jax.jit(lambda model: jhmm.smooth(model, batch).marginals)
    assert jax.eval_shape(lambda model: smoothed(model).padded(), gaussian_pair()).shape == (3, 9, 2)
