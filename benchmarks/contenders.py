"""Each library's fastest public way to do the three tasks.

A contender maps each task to a call without arguments. What a call returns starts with the figure that is compared:
the total log-likelihood, or for Viterbi the paths. An EM step adds its transitions and its emission parameters.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jhmm
from benchmarks.workloads import Workload
from jhmm import emissions, transitions

Calls = dict[str, Callable[[], Any]]
TASKS = ("EM step", "Viterbi", "Log-likelihood")


def jhmm_model(work: Workload) -> jhmm.HMM:
    def build(initial: Any, matrix: Any, table: Any) -> jhmm.HMM:
        if work.name == "text":
            emission = emissions.Categorical(table)
        elif work.name == "full":
            emission = emissions.Gaussian(table, np.tile(np.eye(table.shape[1]), (len(table), 1, 1)))
        elif table.shape[1] == 1:
            emission = emissions.Normal(table[:, 0], np.ones(len(table)))
        else:
            emission = emissions.DiagonalGaussian(table, np.ones(table.shape))
        band = transitions.Banded.left_to_right(len(table), 2) if work.name == "banded" else None
        return jhmm.HMM(initial, band or matrix, emission)

    return (jax.vmap(build) if work.name == "many" else build)(work.initial, work.matrix, work.emission)


def jhmm_data(work: Workload) -> Any:
    return jnp.asarray(np.stack(work.sequences)[..., 0]) if work.name == "many" else jhmm.batch(work.sequences)


@functools.cache
def mapped(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Return the function itself, or for `many` its map over models and series."""
    return jax.jit(jax.vmap(function)) if name == "many" else function


_gradient = jax.jit(jax.grad(lambda model, data: jhmm.log_likelihood(model, data).sum()))


def jhmm_functions(work: Workload) -> dict[str, Callable[..., Any]]:
    """The public functions of (model, data)."""
    public = (jhmm.em_step, jhmm.viterbi, jhmm.log_likelihood)
    functions = {task: mapped(function, work.name) for task, function in zip(TASKS, public, strict=True)}
    return functions | {"Gradient": mapped(_gradient, work.name)}


def hmmlearn_calls(work: Workload) -> Calls:
    from hmmlearn import hmm

    def build(initial: np.ndarray, matrix: np.ndarray, table: np.ndarray) -> Any:
        options = {"n_iter": 1, "init_params": "", "implementation": "scaling"}
        if work.name == "text":
            model = hmm.CategoricalHMM(len(initial), n_features=table.shape[1], **options)
            model.emissionprob_ = table
        else:
            full = work.name == "full"
            model = hmm.GaussianHMM(len(initial), "full" if full else "diag", covars_prior=0, **options)
            model.means_ = table
            model.covars_ = np.tile(np.eye(table.shape[1]), (len(table), 1, 1)) if full else np.ones(table.shape)
        model.startprob_, model.transmat_ = initial, matrix
        return model

    if work.name == "many":
        jobs = [(p, x, None) for *p, x in zip(work.initial, work.matrix, work.emission, work.sequences, strict=True)]
    else:
        lengths = [len(x) for x in work.sequences]
        rows = np.concatenate(work.sequences).reshape(sum(lengths), -1)
        jobs = [((work.initial, work.matrix, work.emission), rows, lengths)]
    ready = [(build(*parameters), x, lengths) for parameters, x, lengths in jobs]

    def em_step() -> tuple[float, np.ndarray, np.ndarray]:
        with np.errstate(invalid="ignore", divide="ignore"):  # it divides by the count of a state never visited
            fits = [build(*parameters).fit(x, lengths) for parameters, x, lengths in jobs]
        tables = [fit.emissionprob_ if work.name == "text" else fit.means_ for fit in fits]
        return sum(fit.monitor_.history[0] for fit in fits), np.array([fit.transmat_ for fit in fits]), np.array(tables)

    return {
        "EM step": em_step,
        "Viterbi": lambda: ([model.predict(x, lengths) for model, x, lengths in ready],),
        "Log-likelihood": lambda: (sum(model.score(x, lengths) for model, x, lengths in ready),),
    }


def dynamax_calls(work: Workload) -> Calls:
    """Jitted and mapped. Dynamax takes sequences of one length only, so it sits `text` out."""
    from dynamax.hidden_markov_model import DiagonalGaussianHMM, GaussianHMM

    if work.name == "text":
        return {}
    size, features = work.emission.shape[-2:]
    if work.name == "full":
        family, spread = (
            GaussianHMM(size, features),
            {"emission_covariances": jnp.tile(jnp.eye(features), (size, 1, 1))},
        )
    else:
        family, spread = DiagonalGaussianHMM(size, features), {"emission_scale_diags": jnp.ones((size, features))}

    def build(initial: Any, matrix: Any, means: Any) -> Any:
        return family.initialize(initial_probs=initial, transition_matrix=matrix, emission_means=means, **spread)

    arrays = [jnp.asarray(array) for array in (work.initial, work.matrix, work.emission)]
    x = jnp.asarray(np.stack(work.sequences))
    many = work.name == "many"
    _, properties = build(*(array[0] if many else array for array in arrays))
    parameters = jax.vmap(lambda *arrays: build(*arrays)[0])(*arrays) if many else build(*arrays)[0]

    def each(function: Callable[..., Any], parameters: Any, x: jax.Array) -> Any:
        if len(x) == 1:  # faster than a map of one
            return jax.tree.map(lambda leaf: leaf[None], function(parameters, x[0]))
        return jax.vmap(function, (None, 0))(parameters, x)

    def em_step(parameters: Any, x: jax.Array) -> tuple[jax.Array, Any]:
        statistics, totals = each(family.e_step, parameters, x)
        state = family.initialize_m_step_state(parameters, properties)
        return totals.sum(), family.m_step(parameters, properties, statistics, state)[0]

    def call(function: Callable[..., Any]) -> Callable[[], Any]:
        compiled = jax.jit(jax.vmap(lambda parameters, x: function(parameters, x[None])) if many else function)
        return lambda: compiled(parameters, x)

    return {
        "EM step": call(em_step),
        "Viterbi": call(lambda parameters, x: (each(family.most_likely_states, parameters, x),)),
        "Log-likelihood": call(lambda parameters, x: (each(family.marginal_log_prob, parameters, x),)),
    }
