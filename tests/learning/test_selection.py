import numpy as np
import pytest

import jhmm
from jhmm import emissions, transitions
from tests.models import BASE, KEY, assert_log_close, gaussian_pair, random_model, simulate


@pytest.mark.parametrize(
    ("family", "structure", "freeze", "expected"),
    [
        ("Categorical", "Dense", (), 2 + 6 + 9),
        ("Poisson", "Banded", (), 2 + 4 + 3),
        ("Normal", "Sparse", "initial", 3 + 6),
        ("DiagonalGaussian", "Switch", "emission.scales", 2 + 1 + 9),
        ("Gaussian", "Dense", "transition", 2 + 9 + 18),
    ],
)
def test_parameters_are_counted_by_structure(family, structure, freeze, expected):
    assert jhmm.num_parameters(random_model(np.random.default_rng(0), family, structure), freeze) == expected


def test_bic_counts_only_observed_steps():
    assert_log_close(
        jhmm.bic(gaussian_pair(), [*BASE, np.nan]), jhmm.aic(gaussian_pair(), BASE) + 7 * (np.log(200) - 2)
    )


@pytest.mark.parametrize("pieces", [1, 4], ids=["blocks of one sequence", "sequences"])
def test_cross_validation_scores_held_out_data(pieces):
    x = simulate(np.random.default_rng(0), gaussian_pair(), 240)[0]
    folds = np.split(x, 4)
    chosen = jhmm.select(KEY, emissions.Normal, x if pieces == 1 else folds, [1, 2], "cv", num_folds=4, num_restarts=2)
    assert chosen.num_states == chosen.fit.model.num_states == 2
    rests = [np.delete(folds, i, 0) for i in range(4)]
    one_state = sum(
        np.sum(0.5 * (fold - r.mean()) ** 2 / r.var() + 0.5 * np.log(2 * np.pi * r.var()))
        for fold, r in zip(folds, rests, strict=True)
    )
    assert_log_close(chosen.scores[0], one_state)


def test_a_state_of_repeated_values_does_not_leave_one_state_to_be_chosen():
    chosen = jhmm.select(KEY, emissions.Normal, np.maximum(BASE, 2.5), [1, 2], "aic", num_restarts=2)
    assert (chosen.num_states, chosen.fit.status) == (2, jhmm.Status.COLLAPSED)


def test_select_can_count_sequences():
    data = jhmm.batch(BASE.reshape(4, 50))
    chosen = jhmm.select(KEY, emissions.Normal, data, [2], count="sequences", num_restarts=2)
    assert_log_close(chosen.scores[0], 7 * np.log(4) - 2 * chosen.fit.log_likelihood)


def test_refusals():
    with pytest.raises(ValueError, match="criterion"):
        jhmm.select(KEY, emissions.Normal, BASE, [1], "BIC")
    with pytest.raises(ValueError, match="list the candidates"):
        jhmm.select(KEY, emissions.Normal, BASE, 3)
    with pytest.raises(ValueError, match="num_states is 2, but transition has 3"):
        jhmm.select(KEY, emissions.Normal, BASE, [3, 2], transition=transitions.Switch(3, 0.1))
