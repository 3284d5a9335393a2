"""The Bayesian trainers beside hmmlearn, with spare states, on many sequences, and with bad input."""

import jax
import numpy as np
import pytest
from hmmlearn import vhmm

import jhmm
from jhmm import emissions, priors, transitions

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
PATH = np.cumsum(RNG.random(300) < 0.05) % 2
MOVES = [0.6, 0.4], [[0.8, 0.2], [0.3, 0.7]]
COUNTS, POISSON = RNG.poisson(np.array([1, 12])[PATH]), jhmm.HMM(*MOVES, emissions.Poisson([2, 8]))


def with_states(size):
    return jhmm.HMM(
        np.full(size, 1 / size), 0.5 * np.eye(size) + 0.5 / size, emissions.Poisson(np.linspace(1, 12, size))
    )


def assert_never_falls(fit):
    history = np.asarray(fit.history)[: fit.num_steps + 1]
    assert np.diff(history).min() > -8 * np.finfo(history.dtype).eps * abs(history[-1])


@pytest.mark.parametrize("kind", ["Gaussian", "Categorical"])
def test_the_bound_and_the_posterior_are_hmmlearns(kind, float64):
    rng, names = np.random.default_rng(1), {"emissionprob": "concentrations"}
    x, emission = (COUNTS // 5).clip(0, 2), emissions.Categorical([[0.5, 0.3, 0.2], [0.2, 0.3, 0.5]])
    if kind == "Gaussian":
        names = {"means": "mean", "beta": "mean_count", "dof": "degrees", "scale": "scale"}
        x, emission = rng.normal(1.5 * PATH[:, None], 1, (300, 2)), emissions.Gaussian(np.eye(2), [np.eye(2)] * 2)
    data = np.split(x, [100])
    start, fit = (
        jhmm.fit_variational(jhmm.HMM(*MOVES, emission), data, max_steps=10, tol=tol) for tol in (np.inf, -np.inf)
    )

    def in_their_terms(found):
        moves = {"startprob": found["initial"].concentrations, "transmat": found["transition"].concentrations}
        return moves | {name: getattr(found["emission"], field) for name, field in names.items()}

    first = int(start.num_steps)
    peer = getattr(vhmm, f"Variational{kind}HMM")(2, n_iter=10 - first, tol=-np.inf, init_params="")
    for stage, found in (("prior", start.prior), ("posterior", start.posterior)):
        for name, value in in_their_terms(found).items():
            setattr(peer, f"{name}_{stage}_", np.array(value))
    peer.fit(x.reshape(300, -1), [100, 200])
    left_out = (kind == "Gaussian") * x.size / 2 * np.log(2 * np.pi)  # of hmmlearn's bound
    np.testing.assert_allclose(fit.history[first:10], np.array(peer.monitor_.history) - left_out, rtol=1e-9)
    for name, value in in_their_terms(fit.posterior).items():
        np.testing.assert_allclose(value, getattr(peer, f"{name}_posterior_"), rtol=1e-7, err_msg=name)
    converted = jhmm.interop.from_hmmlearn(peer)
    assert jhmm.log_likelihood(converted, x) == pytest.approx(peer.score(x.reshape(300, -1)), rel=1e-9)


def test_spare_states_empty_out_and_small_concentrations_do_not_underflow():
    prior = {"initial": priors.Dirichlet(1e-6), "transition": priors.Dirichlet(1e-6, stickiness=1)}
    fits = {size: jhmm.fit_variational(with_states(size), COUNTS, prior=prior) for size in (2, 5)}
    assert fits[5].converged and fits[2].lower_bound > fits[5].lower_bound
    assert_never_falls(fits[5])
    steps = np.asarray(fits[5].posterior["emission"].rate - fits[5].prior["emission"].rate)
    assert np.sum(steps > 3) == 2
    draws = jhmm.sample_parameters(KEY, with_states(5), COUNTS, prior=prior, num_samples=50)
    assert np.all(draws.transition.matrix > 0)  # a zero would stay one
    np.testing.assert_allclose(draws.transition.matrix.sum(-1), 1, rtol=1e-5)

    orders = np.array([np.random.default_rng(seed).permutation(5) for seed in range(50)])
    shuffled = jhmm.permute(jax.tree.map(lambda leaf: np.repeat(leaf[None], 50, 0), with_states(5)), orders)
    for data in (None, COUNTS):
        assert np.array_equal(jhmm.match_states(with_states(5), shuffled, data), np.argsort(orders))


def test_the_bound_never_falls_for_a_mixture_of_mixtures_with_gaps(float64):
    y = np.random.default_rng(2).normal(np.array([0, 3, 6])[COUNTS % 3, None], 1, (300, 2))
    y[::7, 0], y[::11] = np.nan, np.nan
    components = emissions.Gaussian([[0, 0], [2, 2], [4, 4], [6, 6]], [np.eye(2)] * 4)
    model = jhmm.Mixture([0.5, 0.5], emissions.Mixture([[0.5, 0.5]] * 2, components))
    assert_never_falls(jhmm.fit_variational(model, y, max_steps=40, tol=-np.inf))


def test_a_posterior_is_a_prior_for_more_data_and_for_em_and_can_be_saved(tmp_path):
    inputs, y = np.random.default_rng(3).normal(5, 1, (2, 2, 40, 2))
    first, second = (jhmm.sequence(y[i, :, 0], covariates=inputs[i]) for i in range(2))
    model = jhmm.Mixture([1], emissions.LinearRegression([[0, 0]], [0], [1]))
    jhmm.save(tmp_path / "fit.npz", jhmm.fit_variational(model, first, prior=priors.NormalInverseGamma(0, 1, 2, 2)))
    fit = jhmm.load(tmp_path / "fit.npz")
    design = np.column_stack([inputs.reshape(80, 2), np.ones(80)])
    ridge = np.linalg.solve(design.T @ design + np.eye(3), design.T @ y[..., 0].ravel())
    for trainer in (jhmm.fit_variational, jhmm.fit_em):
        line = trainer(fit.model, second, prior={"emission": fit.posterior["emission"]}).model.emission
        np.testing.assert_allclose([*line.weights[0], *line.intercepts], ridge, rtol=1e-3)


def test_a_weight_counts_as_copies_of_a_sequence():
    weighted, copied = jhmm.batch([COUNTS[:9], COUNTS[9:20]], weights=[2, 1]), [COUNTS[:9], COUNTS[:9], COUNTS[9:20]]
    after = [jhmm.gibbs_step(KEY, POISSON, data) for data in (weighted, jhmm.batch(copied))]
    jax.tree.map(np.testing.assert_array_equal, *after)
    with pytest.raises(ValueError, match=r"weights.*0\.5.*fit_variational"):
        jhmm.gibbs_step(KEY, POISSON, jhmm.batch(copied, weights=[1, 0.5, 1]))


def test_tiles_draw_paths_of_their_own_and_count_them_once():
    """Nothing is observed, so each of the sequences starts in a state by the toss of a coin."""
    count, model = 4096, jhmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.4, 0.6]], emissions.Poisson([1, 1]))
    packed = jhmm.models.preparation.prepare(model, jhmm.batch(np.full((count, 64), np.nan))).packed
    assert jhmm.engine.tiles.tile_width(model.chain(packed.inputs), packed) < count
    summarize = jax.tree_util.Partial(lambda key, expected: (expected.initial, expected.transition))
    draw = jax.jit(lambda key: jhmm.engine.drawn_statistics(key, model.chain(packed.inputs), packed, summarize)[1])
    starts, moves = map(np.array, zip(*map(draw, jax.random.split(KEY, 100)), strict=True))
    assert np.all(starts.sum(1) == count)
    assert starts[:, 0].var() == pytest.approx(count / 4, rel=0.4)
    assert np.all(moves.sum((1, 2)) == 63 * count)
    np.testing.assert_allclose(moves.sum(0) / moves.sum((0, 2))[:, None], model.transition.matrix, atol=1e-3)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (POISSON.replace(emission=emissions.NegativeBinomial([1, 9], [2, 2])), {}, "NegativeBinomial.*bayesian.py"),
        (POISSON.replace(initial=jhmm.Stationary()), {}, "'transition'.*Stationary.*BlackJAX"),
        (POISSON, {"tie": "emission.rates"}, "'emission.rates' has no conjugate prior"),
        (POISSON, {"prior": {"emission.rates": priors.Normal(0, 1)}}, "Normal, which is not conjugate"),
        (POISSON, {"prior": priors.Gamma(1, 0)}, "rate of the prior on 'emission.rates'.*improper"),
        (POISSON, {"prior": {"initial": priors.Dirichlet(1, stickiness=2)}}, "stickiness"),
        (POISSON.replace(emission=emissions.Poisson([0, 0]), transition=transitions.Switch(2, 0.1)), {}, "impossible"),
    ],
)
def test_what_is_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        jhmm.fit_variational(model, COUNTS[:8], **options)


def test_a_maximum_takes_stickiness_but_no_shape_below_one():
    data = jhmm.sequence([1, 1, 9, 9], labels=[0, 0, 1, 1])
    model, _ = jhmm.em_step(POISSON, data, prior=priors.Dirichlet(1, stickiness=2))
    np.testing.assert_allclose(model.transition.matrix, [[0.75, 0.25], [0, 1]], rtol=1e-6)
    with pytest.raises(ValueError, match="no maximum"):
        jhmm.em_step(POISSON, data, prior=priors.Gamma(0.5, 1))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("model", "freeze"),
    [
        (jhmm.HSMM([0.4, 0.3, 0.3], (1 - np.eye(3)) / 2, [[0.2, 0.8]] * 3, emissions.Poisson([1, 4, 9])), "durations"),
        (jhmm.HMM([0.4, 0.6], transitions.HigherOrder([[[0.8, 0.2], [0.3, 0.7]]] * 2), POISSON.emission), ()),
    ],
)
def test_the_bound_never_falls_where_the_chain_has_inner_states(model, freeze, float64):
    assert_never_falls(jhmm.fit_variational(model, COUNTS[:60], freeze=freeze, max_steps=25, tol=-np.inf))
