"""Draws from a model, and from its posterior."""

import jax
from jax import Array

from jhmm.data.containers import Batch, Sequence, Steps
from jhmm.data.frames import Native
from jhmm.data.times import whole
from jhmm.engine import Packed, compiled, draw_paths
from jhmm.inference.replicates import sample_like
from jhmm.inference.simulation import simulate, unless_flawed
from jhmm.memory import require_room
from jhmm.models.base import NO_DRAWS, Generative, Model, Trained, as_generative, model_in
from jhmm.models.preparation import prepare, read_given
from jhmm.parameters.checks import read_count
from jhmm.struct import Struct, Tree


class Sample(Struct):
    """The result of `sample`. Shapes are for one sequence. For many, each array is a `Ragged`.

    Attributes:
        states: The state at each step, [T].
        observations: [T, ...], or a dict or a tuple of such arrays for several channels.
        times: The time of each step, [T], if any were given.
        data: With `like=`, the draws in the form that queries and trainers take, with the data's ids and covariates.
    """

    states: Tree
    observations: Tree
    times: Tree = None
    data: Sequence | Batch | None = None


@compiled
def _sample(key: Array, model: Generative, given: Steps, *, num_steps: int) -> Sample:
    states, steps = simulate(key, model, num_steps, given)
    return unless_flawed(Sample(states, steps.observations, steps.times), states, (model, given.covariates))


def sample(
    key: Array,
    model: Model | Trained,
    num_steps: int | None = None,
    *,
    covariates: Native = None,
    times: Native = None,
    like: Native = None,
) -> Sample:
    """Draw one sequence from a model, or with `like=` a replicate of some data. Map over keys for more.

    Args:
        num_steps: The length, T. It may be left out if `covariates` or `times` give it.
        covariates: The covariates of each step, [T, P].
        times: For a model in continuous time, the time of each step, [T].
        like: In place of those three, data of one sequence or many. The draws get their lengths, covariates, times
            and gaps, and an autoregression starts from their first values.

    Returns:
        A `Sample` with `.states`, [T], `.observations`, [T, ...], and any `.times`. With `like=`, its `.data` holds the
        draws with the original ids and covariates, ready for any query or trainer.

    Symbols come back as the model knows them, but under a transform text stays as numbers into `.symbols`. With final
    weights, paths are drawn in proportion to their weight, and the states are -1 if no path can end. A step that enters
    an `exact` state of a `Continuous` is brought forward to the moment of entry.

    >>> import jax, jhmm
    >>> model = jhmm.HMM([1, 0], [[0, 1], [1, 0]], jhmm.emissions.Poisson([0, 9]))
    >>> jhmm.sample(jax.random.key(0), model, 4).states.tolist()
    [0, 1, 0, 1]
    >>> jhmm.sample(jax.random.key(0), model, like=[0, float("nan"), 0]).observations.tolist()
    [0.0, nan, 0.0]
    """
    model = as_generative(model_in(model), NO_DRAWS)
    if like is not None:
        if any(each is not None for each in (num_steps, covariates, times)):
            raise ValueError(
                "like= gives the lengths, covariates and times, so leave out num_steps, covariates= and times=. To "
                "attach covariates or times to the data, use jhmm.sequence or jhmm.split."
            )
        return Sample(*sample_like(key, model, like))
    given = read_given(model, covariates, times)
    lengths = {len(values) for values in jax.tree.leaves(given)}
    num_steps = read_count(max(lengths, default=None) if num_steps is None else num_steps, "num_steps", least=0)
    if lengths - {num_steps}:
        name = "covariates" if times is None else "times"
        raise ValueError(f"{name} has {min(lengths - {num_steps})} rows, but there are {num_steps} steps to draw.")
    require_room((num_steps, 4), "This sample")
    drawn = _sample(key, model, given, num_steps=num_steps)
    times = None if drawn.times is None else whole(drawn.times)
    return drawn.replace(observations=model.observer.decode(drawn.observations), times=times)


@compiled
def _sample_posterior(key: Array, model: Model, packed: Packed, *, num_samples: int | None) -> Tree:
    chain, inputs, keys = model.chain(packed.inputs), packed.rows(), jax.random.split(key, num_samples or 1)

    def shown(path: Array, key: Array) -> Tree:
        return chain.view.states(path, inputs, jax.random.split(key)[0])

    paths = jax.vmap(shown, (1, 0), 1)(draw_paths(chain, packed, keys), keys)
    return jax.tree.map(lambda states: states[:, 0], paths) if num_samples is None else paths


def sample_posterior(key: Array, model: Model, data: Native, num_samples: int | None = None) -> Tree:
    """Draw a path of states given the data, from p(z | x). It is [T], or with `num_samples` it is [T, num_samples].

    >>> import jax, jhmm
    >>> model = jhmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], jhmm.emissions.Normal([0, 20], [1, 1]))
    >>> jhmm.sample_posterior(jax.random.key(0), model, [0, 20, 20]).tolist()
    [0, 1, 1]
    """
    batch = prepare(model, data)
    num_samples = None if num_samples is None else read_count(num_samples, "num_samples")
    require_room((batch.packed.num_rows, num_samples or 1), "The paths")
    return batch.per_step(_sample_posterior(key, model, batch.packed, num_samples=num_samples))
