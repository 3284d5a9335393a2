"""hmmlearn, scikit-learn and BlackJAX."""

import pickle
import re
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from hmmlearn import hmm
from sklearn import config_context
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jhmm
from jhmm import emissions, transitions
from jhmm.interop import from_hmmlearn, to_hmmlearn
from tests import zoo
from tests.models import BASE_STATES, STICKY, assert_log_close, gaussian_pair

# hmmlearn's own training sets an array's shape, which NumPy 2.5 deprecates.
pytestmark = pytest.mark.filterwarnings("ignore:Setting the shape:DeprecationWarning:hmmlearn")

RNG = np.random.default_rng(0)
REALS = RNG.normal(size=(200, 2)) @ [[1, 0.5], [0, 2]] + 8 * BASE_STATES[:, None]
COUNTS = RNG.poisson(1 + 5 * BASE_STATES[:, None], (200, 11))
TRIALS = RNG.multinomial(6, [0.2, 0.3, 0.5], 200)
KINDS = ("spherical", "diag", "full", "tied")
OPTIONS = {"n_components": 2, "n_iter": 2, "random_state": 0}


def same_both_ways(peer, x, data=None, **options):
    model = from_hmmlearn(peer)
    assert_log_close(jhmm.log_likelihood(model, x if data is None else data), peer.score(x))
    back = to_hmmlearn(model, **options)
    assert type(back) is type(peer)
    assert_log_close(back.score(x), peer.score(x))
    return back


@pytest.mark.parametrize("kind", KINDS)
def test_every_covariance_type(kind):
    for peer in (
        hmm.GaussianHMM(covariance_type=kind, **OPTIONS),
        hmm.GMMHMM(n_mix=3, covariance_type=kind, **OPTIONS),
    ):
        back = same_both_ways(peer.fit(REALS), REALS, covariance_type=kind)
        assert back.covariance_type == kind
        assert back.set_params(n_iter=1).fit(REALS).score(REALS) >= peer.score(REALS) - 1e-3
        if type(peer) is hmm.GaussianHMM:
            assert to_hmmlearn(from_hmmlearn(peer)).covariance_type == kind.replace("spherical", "diag")


def test_discrete_families():
    same_both_ways(hmm.CategoricalHMM(**OPTIONS).fit(COUNTS[:, :1]), COUNTS[:, :1])
    same_both_ways(hmm.MultinomialHMM(n_trials=6, **OPTIONS).fit(TRIALS), TRIALS)
    same_both_ways(hmm.MultinomialHMM(**OPTIONS).fit(COUNTS[:, :3]), COUNTS[:, :3])
    same_both_ways(hmm.PoissonHMM(**OPTIONS).fit(COUNTS[:, :1]), COUNTS[:, :1])
    same_both_ways(hmm.PoissonHMM(**OPTIONS).fit(COUNTS), COUNTS, tuple(COUNTS.T))


def test_models_set_by_hand():
    peer, x = hmm.GaussianHMM(2, "spherical"), REALS[:, :1]
    with pytest.raises(ValueError, match="fit it"):
        from_hmmlearn(peer)
    peer.startprob_, peer.transmat_, peer.means_, peer.covars_ = [0.6, 0.4], STICKY, [[0], [3]], [1, 4]
    np.testing.assert_allclose(from_hmmlearn(peer).emission.scales, [[1], [2]])
    shared = emissions.Mixture([[0.3, 0.7], [0.9, 0.1]], emissions.Normal([0, 8], [1, 2]))
    for model in (jhmm.HMM(jhmm.Stationary(), transitions.Switch(2, 0.1), shared), jhmm.Mixture([0.3, 0.7], shared)):
        assert_log_close(jhmm.log_likelihood(model, x), to_hmmlearn(model).score(x))


def test_a_tiny_probability_is_refused_if_set_by_hand_and_stays_positive_if_trained():
    peer = hmm.GaussianHMM(2, "diag", random_state=0).fit(REALS)
    assert 0 < peer.startprob_.min() < 1e-50
    assert np.asarray(from_hmmlearn(peer).initial).min() > 0
    same_both_ways(peer, REALS)
    by_hand = hmm.PoissonHMM(2)
    by_hand.startprob_, by_hand.transmat_, by_hand.lambdas_ = [1, 0], [[1, 1e-120], [0, 1]], [[1], [900]]
    with pytest.raises(ValueError, match=r"row 0, column 1 is 1e-120.*jax_enable_x64"):
        from_hmmlearn(by_hand)
    with jax.enable_x64():
        assert_log_close(jhmm.log_likelihood(from_hmmlearn(by_hand), [1, 900]), by_hand.score([[1], [900]]))


def test_what_hmmlearn_lacks_is_refused():
    for model, cause in [
        (zoo.CASES["HSMM"].model, "durations"),
        (zoo.CASES["covariates"].model, "covariates"),
        (gaussian_pair().replace(final=[0, 1]), "last state"),
        (gaussian_pair().replace(emission=emissions.Gamma([1, 2], [1, 1])), "Gamma"),
    ]:
        with pytest.raises(ValueError, match=cause):
            to_hmmlearn(model)
    with pytest.raises(ValueError, match="not of that form"):
        to_hmmlearn(gaussian_pair().replace(emission=emissions.Normal([0, 1], [1, 2])), "tied")
    with pytest.raises(ValueError, match="must be one of"):
        from_hmmlearn(gaussian_pair())


def test_the_estimator_in_a_pipeline():
    estimator, lengths = jhmm.interop.HMMEstimator(num_restarts=2, options={"tied": True}), [100, 100]
    with pytest.raises(NotFittedError):
        estimator.predict(REALS)
    with pytest.raises(ValueError, match="lengths="):  # as hmmlearn takes them
        clone(estimator).fit(REALS, lengths)
    pipeline = clone(make_pipeline(StandardScaler(), estimator)).fit(REALS, hmmestimator__lengths=lengths)
    pipeline = pickle.loads(pickle.dumps(pipeline))
    fitted, x = pipeline[-1], pipeline[0].transform(REALS)
    peer = to_hmmlearn(fitted.model_)

    assert fitted.model_.emission.tied
    np.testing.assert_array_equal(pipeline.predict(REALS, lengths=lengths), BASE_STATES)
    np.testing.assert_allclose(
        pipeline.predict_proba(REALS, lengths=lengths), peer.predict_proba(x, lengths), atol=1e-4
    )
    assert_log_close(fitted.score(x, lengths=lengths), peer.score(x, lengths))
    assert_log_close(pipeline.score(REALS), peer.score(x))
    rows, states = fitted.sample(2000)
    np.testing.assert_allclose(rows[states == 1].mean(0), fitted.model_.emission.means[1], atol=0.1)
    assert not np.array_equal(fitted.sample(2000, random_state=1)[0], rows)
    with pytest.raises(ValueError, match="features"):
        fitted.predict(x[:, :1])


def test_routing_carries_lengths_and_ids_to_the_score():
    groups, estimator = np.arange(200) // 10 % 4, jhmm.interop.HMMEstimator(num_restarts=2, options={"tied": True})

    def total(fitted, rows, chosen):
        return sum(to_hmmlearn(fitted.model_).score(rows[groups == group]) for group in chosen)

    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler(), clone(estimator)).fit(REALS, lengths=[100, 100])
        x, peer = pipeline[0].transform(REALS), to_hmmlearn(pipeline[-1].model_)
        assert_log_close(pipeline.score(REALS, lengths=[100, 100]), peer.score(x, [100, 100]))
        assert_log_close(pipeline.score(REALS, groups=groups), total(pipeline[-1], x, range(4)))
        np.testing.assert_array_equal(pipeline.fit_predict(REALS, groups=groups % 2), BASE_STATES)

        folds = cross_validate(
            estimator, REALS, cv=GroupKFold(2), params={"groups": groups}, return_estimator=True, return_indices=True
        )
        for fitted, rows, score in zip(folds["estimator"], folds["indices"]["test"], folds["test_score"], strict=True):
            assert_log_close(score, total(fitted, REALS, set(groups[rows])))
            assert_log_close(fitted.fit_.log_likelihood, total(fitted, REALS, set(groups) - set(groups[rows])))
        search = GridSearchCV(estimator, {"num_states": [2]}, cv=GroupKFold(2), refit=False).fit(REALS, groups=groups)
        assert_log_close(search.best_score_, folds["test_score"].mean())
        with pytest.raises(ValueError, match="groups="):
            cross_validate(estimator, REALS, cv=2, params={"lengths": [100, 100]}, error_score="raise")

    weighted = pipeline[-1].score(x, groups=groups, sample_weight=np.array([2, 0, 1, 1])[groups])
    assert_log_close(weighted, total(pipeline[-1], x, [0, 0, 2, 3]))
    with pytest.raises(ValueError, match=r"sample_weight at row 0 is 0.*whole sequences"):
        estimator.fit(x, lengths=[100, 100], sample_weight=np.arange(200))
    with pytest.raises(ValueError, match="only one of them"):
        estimator.fit(x, lengths=[100, 100], groups=groups)


def test_a_fit_that_does_not_converge_warns():
    with pytest.warns(ConvergenceWarning, match="OUT_OF_STEPS after 1 steps"):
        jhmm.interop.HMMEstimator(num_restarts=1, max_steps=1).fit(REALS)


def test_the_estimator_takes_channels_and_gaps():
    frame = pd.DataFrame({"x": REALS[:, 0], "n": COUNTS[:, 0]}).mask(np.eye(200, 2, dtype=bool))
    family = {"x": emissions.Normal.spec(tied=True), "n": emissions.Poisson}
    estimator = clone(jhmm.interop.HMMEstimator(family, num_restarts=1))
    np.testing.assert_array_equal(estimator.fit_predict(frame), BASE_STATES)
    rows = estimator.sample(20)[0]
    assert (rows % 1 == 0).all(0).tolist() == [False, True]


def test_extras_load_late_and_a_missing_one_gives_the_command():
    code = """
import sys, jhmm
jhmm.plot.series, jhmm.interop.from_hmmlearn, jhmm.save
names = ["matplotlib", "sklearn", "hmmlearn", "scipy.stats"]
print([name for name in names if name in sys.modules])

class Absent:
    def find_spec(name, path, target=None):
        if name in names:
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, Absent)
for use in ("plot.series(0, 0)", "interop.HMMEstimator", "interop.to_hmmlearn(0)"):
    try:
        eval("jhmm." + use)
    except ImportError as error:
        print(error)
"""
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert output.startswith("[]\n")
    assert re.findall(r'pip install "\.\[(\w+)\]"', output) == ["plot", "sklearn", "hmmlearn"]


@pytest.mark.exhaustive
def test_the_bayesian_example(data_dir, monkeypatch, capsys):
    from examples import bayesian

    monkeypatch.setattr(sys, "argv", ["bayesian", str(data_dir / "earthquakes" / "earthquakes.csv")])
    bayesian.main()
    middle, low, high = np.array(
        re.findall(r"rate (\S+) \(95% from (\S+) to (\S+)\)", capsys.readouterr().out), float
    ).T
    assert middle == pytest.approx([15.472, 26.125], abs=0.6)  # the published maximum
    assert high - low == pytest.approx([3, 5.5], rel=0.3)  # about four standard errors
