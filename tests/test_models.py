"""Models as immutable pytrees, and what their constructors refuse."""

import copy
import dataclasses
import pickle

import chex
import jax
import numpy as np
import pytest

import jhmm
from jhmm import emissions, transitions
from tests.models import STICKY, gaussian_pair, unit


def test_a_model_is_an_immutable_pytree():
    model = gaussian_pair()
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.initial = None
    changed = model.replace(transition=np.eye(2))
    assert isinstance(changed.transition, transitions.Dense)
    assert model.transition.matrix[0, 1] > changed.transition.matrix[0, 1] == 0
    assert len(jax.tree.leaves(model)) == 4
    chex.assert_trees_all_equal(model, pickle.loads(pickle.dumps(model)), copy.deepcopy(model))
    assert "means=[0., 3.]" in repr(model)
    assert "means=None" in repr(jax.tree.map(lambda _: None, model))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: transitions.Dense([[0.5, 0.5], [0.333, 0.666]]),
            "row 1 of transition matrix is 0.999.*jhmm.normalize",
        ),
        (lambda: transitions.Dense(np.transpose(STICKY)), "columns sum to 1"),
        (lambda: transitions.Dense([[1.1, -0.1], [0, 1]]), "row 0, column 1 is -0.1.*negative"),
        (lambda: transitions.Dense([[0.5, 0.5]]), "square"),
        (lambda: transitions.Dense([[1, 0], [1]]), "different lengths"),
        (lambda: transitions.Banded([[0.5, 0.5], [0.5, 0.5]]), "row 1, column 1.*outside"),
        (lambda: transitions.Sparse([[0], [2]], [[1], [1]]), "row 1, column 0 is 2"),
        (lambda: transitions.Sparse([[0, 0], [0, 1]], np.full((2, 2), 0.5)), "repeated successors at index 0"),
        (lambda: transitions.Switch(3, 1.5), "rate is 1.5"),
        (lambda: emissions.Normal([0, 1], [1, 0]), "scales at index 1 is 0.*positive"),
        (lambda: emissions.Normal([0, np.nan], [1, 1]), "means at index 1 is nan"),
        (lambda: emissions.Normal([0, 1], [1, 1, 1]), "must agree"),
        (lambda: emissions.Normal([0, 1], [1, 2], tied=True), "tied"),
        (lambda: emissions.Normal([1e10 + 5], [1]), "float32 cannot hold"),
        (lambda: emissions.DiagonalGaussian([0, 1], [1, 1]), r"must be \[K, D\]"),
        (lambda: emissions.Poisson([-1]), "rates at index 0 is -1"),
        (lambda: emissions.Gaussian([[0, 0]], [[[1, 0.5], [0, 1]]]), "symmetric"),
        (lambda: emissions.Gaussian([[0, 0]], [[[1, 2], [2, 1]]]), "index 0.*positive definite"),
        (lambda: emissions.Gaussian([[0, 0]], [[[1, 1], [1, 1]]]), "positive definite"),
        (lambda: emissions.Gaussian([[0, 0]], [[[1, 0], [0, -1]]]), "positive definite"),
        (lambda: jhmm.HMM([0.5, 0.6], STICKY, unit(0, 1)), "initial is 1.1"),
        (lambda: jhmm.HMM([0.5, 0.5], STICKY, unit(0, 1, 2)), "transition has 2, emission has 3"),
        (lambda: jhmm.HMM([0.5, 0.5], STICKY, emissions.Normal), "instance"),
        (lambda: jhmm.HMM([0.5, 0.5], STICKY, unit(0, 1), final=[0, 0]), "no path can end"),
        (lambda: jhmm.HMM(jhmm.Stationary(), np.eye(2), unit(0, 1)), "no unique stationary"),
        (lambda: jhmm.HMM(jhmm.Stationary(), transitions.Switch(2, 0), unit(0, 1)), "no unique stationary"),
        (lambda: gaussian_pair().replace(initial=[1, 1]), "initial is 2"),
        (lambda: gaussian_pair().replace(start=[1, 0]), "no field 'start'"),
        (lambda: jhmm.normalize([[1, 1], [0, 0]]), "index 1 is 0"),
    ],
)
def test_bad_parameters(build, message):
    with pytest.raises(ValueError, match=message):
        build()
