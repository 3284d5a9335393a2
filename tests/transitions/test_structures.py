import jax
import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import softmax

import jhmm
from jhmm import emissions, transitions
from tests import reference
from tests.models import KEY, assert_log_close, assert_probs_close, emit, random_model, simulate, unit


def test_sparse_from_a_matrix_with_rows_of_different_sizes():
    matrix = np.array([[0.2, 0.3, 0.5], [0, 0, 1], [0.5, 0, 0.5]])
    sparse = transitions.Sparse.from_matrix(matrix)
    assert_probs_close(sparse.matrix, matrix, atol=1e-7)
    assert jhmm.num_parameters(jhmm.HMM([1, 0, 0], sparse, unit(0, 1, 2)), freeze=("initial", "emission")) == 3


def test_switch_counts_changes_over_transitions():
    model = jhmm.HMM(np.full(3, 1 / 3), transitions.Switch(3, 0.5), unit(0, 1, 2))
    data = jhmm.batch([np.zeros(4), np.zeros(3)], labels=[[0, 0, 2, 1], [1, 1, 1]])
    assert_probs_close(jhmm.em_step(model, data)[0].transition.rate, 2 / 5)


@pytest.mark.parametrize(
    "structure",
    [
        "Banded",
        "Sparse",
        pytest.param("Switch", marks=pytest.mark.exhaustive),
    ],
)
def test_twenty_thousand_states_never_form_a_matrix(structure):
    rng = np.random.default_rng(0)
    model = random_model(rng, "Normal", structure, size=20_000)
    x = rng.normal(size=1000)

    def work(model, x):
        return jhmm.em_step(model, x), jhmm.viterbi(model, x), jhmm.smooth(model, x).marginals

    compiled = jax.jit(work).lower(model, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1e9  # a matrix alone takes 1.6e9
    if structure == "Banded":  # running takes long, and the structures' answers are tested at other sizes
        (fitted, before), best, _ = compiled(model, x)
        assert best.log_prob < before < compiled(fitted, x)[0][1]


def test_fit_cuts_sequences_evenly_for_a_left_to_right_model():
    rng, truth = np.random.default_rng(1), unit(5, 0, 5, 9)  # no clustering could tell the 5s apart
    xs = [emit(rng, truth, np.repeat(np.arange(4), rng.integers(6, 12, 4))) for _ in range(20)]
    band = transitions.Banded.left_to_right(4, 1)
    assert_probs_close(
        jhmm.initialize(KEY, emissions.Normal, xs, transition=band).emission.means, truth.means, atol=1.2
    )
    model = jhmm.fit(KEY, emissions.Normal, xs, transition=band, final=[0, 0, 0, 1]).model
    assert_probs_close(model.emission.means, truth.means, atol=0.25)
    assert model.initial.tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("matrix", "expected"),
    [
        ([[0.9, 0.1, 0], [0, 0.5, 0.5], [0, 0, 1]], [0, 0, 1]),
        ([[0, 1, 0], [0, 0, 1], [1, 0, 0]], [1 / 3] * 3),
        ([[0.5, 0.5, 0], [0, 0.9, 0.1], [0, 0.3, 0.7]], [0, 0.75, 0.25]),
        ([[1, 1e-15, 0], [0.5, 0.5, 1e-15], [0, 1, 0]], [1, 2e-15, 2e-30]),
    ],
)
def test_stationary_distribution_is_accurate_in_every_entry(matrix, expected):
    assert_log_close(jhmm.HMM(jhmm.Stationary(), matrix, unit(0, 1, 2)).initial_probs, expected, atol=0)


@pytest.mark.parametrize("length", [2, 8])
def test_stationary_m_step_agrees_with_a_numerical_optimiser(length, float64):
    rng = np.random.default_rng(2)
    model = random_model(rng)
    xs = np.array([simulate(rng, model.replace(initial=[0.8, 0.1, 0.1]), length)[0] for _ in range(40)])
    model = model.replace(initial=jhmm.Stationary())
    solved = [reference.solve(*reference.chain_of(model, x)) for x in xs]
    starts, counts = sum(each.marginals[0] for each in solved), sum(each.counts for each in solved)

    def loss(logits):
        matrix = softmax(logits.reshape(3, 3), 1)
        return -np.sum(counts * np.log(matrix)) - starts @ np.log(reference.stationary(matrix))

    fitted, total = jhmm.em_step(model, jhmm.batch(xs))
    assert_log_close(total, sum(each.log_likelihood for each in solved))
    assert_probs_close(fitted.transition.matrix, softmax(minimize(loss, np.zeros(9)).x.reshape(3, 3), 1), atol=1e-3)


def test_a_stationary_fit_of_short_sequences_with_rare_changes():
    """Here the starts say far more about the ratio of the two rates than the moves say about either."""
    paths = np.repeat([[0] * 5, [1] * 5, [0, 0, 1, 1, 1], [1, 1, 1, 1, 0]], [600, 396, 3, 1], 0)
    fit = jhmm.fit_supervised(
        unit(0, 0), jhmm.batch(np.zeros(paths.shape), labels=paths), initial=jhmm.Stationary(), freeze="emission"
    )

    def loss(logs):
        up, down = np.exp(logs)
        moves = 3 * np.log(up) + np.log(down) + 2403 * np.log1p(-up) + 1593 * np.log1p(-down)
        return -moves - 603 * np.log(down / (up + down)) - 397 * np.log(up / (up + down))

    assert_log_close(
        fit.model.transition.matrix[[0, 1], [1, 0]], np.exp(minimize(loss, [-6, -6], method="Nelder-Mead").x), 0.01, 0
    )
