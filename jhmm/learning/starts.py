"""From the arguments of `fit` to starting models."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm import control
from jhmm.data.containers import Batch
from jhmm.data.frames import keep_columns
from jhmm.data.reading import read
from jhmm.data.table import Table, unpack
from jhmm.emissions.base import Emission
from jhmm.emissions.binomial import Bernoulli
from jhmm.emissions.by_chain import ByChain
from jhmm.emissions.independent import Channels, as_spec
from jhmm.emissions.multinomial import Multinomial
from jhmm.engine import Packed, compiled, filter_rows, in_log_space
from jhmm.learning.setup import require_observations
from jhmm.models.base import NO_EM, Generative, Model
from jhmm.models.coupled import CoupledHMM
from jhmm.models.factorial import FactorialHMM
from jhmm.models.hmm import HMM, ReadsRuns
from jhmm.models.hmm_mixture import HMMMixture
from jhmm.models.hsmm import HSMM
from jhmm.models.mixture import Mixture
from jhmm.models.preparation import prepare_as_trained
from jhmm.models.split_merge import Guide
from jhmm.models.start_kinds import Excerpt, excerpt
from jhmm.models.starts import Blueprint, Draw, is_template
from jhmm.numerics import any_mapped, is_traced
from jhmm.parameters.checks import read_count
from jhmm.parameters.part import Part, Spec, refuse_unknown
from jhmm.parameters.reading import read_rules
from jhmm.parameters.space import conformed

PartLike: TypeAlias = type[Part] | Spec | Part
"""A part to learn: its class, its class with options, or an instance to start from."""
FamilyLike: TypeAlias = PartLike | Mapping | tuple
"""An emission to learn: one family, a dict of them by channel, or a tuple with one for each chain."""


def _kind_of_model(family: Any, num_states: Any, options: dict[str, Any]) -> type[Generative]:
    """Return the model that the arguments describe."""
    if isinstance(num_states, tuple | list) or isinstance(family, tuple):
        return CoupledHMM if isinstance(family, tuple) else FactorialHMM
    if options.keys() & {"durations", "longest"}:
        return HSMM
    return HMMMixture if "num_clusters" in options else HMM


def read_sizes(num_states: Any) -> Any:
    """Check a number of states, or one for each chain."""
    return (
        tuple(map(read_sizes, num_states))
        if isinstance(num_states, tuple | list)
        else read_count(num_states, "num_states")
    )


def _read_num_states(num_states: Any, family: Any, transition: Any) -> Any:
    if num_states is None and not (transition is None or is_template(transition)):
        return transition.num_states if isinstance(transition, Part) else len(transition)
    if num_states is None and isinstance(family, Part):
        num_states = family.size_of("K") if isinstance(family, ReadsRuns) else family.num_states
    return read_sizes(num_states)


def _columns_read_by(family: Any) -> tuple[str, ...] | None:
    """Return the columns of a table that a family names, if it does."""
    if isinstance(family, Spec):
        return _columns_read_by(family.options.get("families", family.options.get("family")))
    if isinstance(family, Mapping):
        return tuple(map(str, family))
    return family.feature_names if isinstance(family, Emission) else None


def read_for(family: Any, data: Any) -> tuple[Any, Table | None]:
    """Return the data without the columns that a family does not read, and their table unless it is a traced batch."""
    data = keep_columns(data, _columns_read_by(family))
    if isinstance(data, Batch):
        return data, None if is_traced(data) else unpack(data)
    return data, read(data)


def _spec_of(family: Any) -> Spec:
    if isinstance(family, tuple):
        return Spec(Channels, {"families": tuple(map(_spec_of, family))})
    return Spec(type(family), {}) if isinstance(family, Emission) else as_spec(family)


def _refuse_strays(options: Collection[str], model: type[Model], family: Any, others: Collection[str]) -> None:
    """Refuse a keyword that neither the model nor the family takes, in the name of the one that it looks meant for."""
    spec = _spec_of(family)
    known = {*spec.known_options() - {"family", "families"}, *model.options, *others, "model"}
    for_models = {name for kind in (HMM, HSMM, HMMMixture, CoupledHMM, Mixture) for name in kind.options}
    refuse_unknown(for_models.intersection(options), known, model.__name__)
    refuse_unknown(options, known, f"{model.__name__} with {spec.family.__name__}")


def read_blueprint(
    family: Any, data: Any, num_states: Any, options: Mapping[str, Any], others: Collection[str] = ()
) -> tuple[Blueprint, Batch]:
    """Check what is to be fitted against the data, and pack them. `others` are the caller's own keywords."""
    data, table = read_for(family, data)
    steps = data.packed.rows() if table is None else table.steps
    if steps.num_rows == 0:
        raise ValueError("There is no data to train on: every sequence is empty.")

    options = {name: value for name, value in options.items() if value is not None}
    model = options.pop("model", None) or _kind_of_model(family, num_states, options)
    if not (isinstance(model, type) and issubclass(model, Model)):
        raise ValueError(f"model is {model!r}, but must be a class such as jhmm.Mixture. For an instance, use refit.")
    if not issubclass(model, Generative):
        raise ValueError(NO_EM.format(model.__name__))
    own = {name: options.pop(name) for name in model.options if name in options}
    _refuse_strays(options, model, family, others)
    num_states = _read_num_states(num_states, family, own.get("transition") if model in (HMM, HSMM) else None)
    if table is not None:
        # Labels show which axis is time, and bags of words are wide by nature.
        kind = family.family if isinstance(family, Spec) else family
        wide = steps.labels is not None or kind is Multinomial or (kind is Bernoulli and model is Mixture)
        _check_size(jax.tree.leaves(steps.observations), int(np.max(num_states)), table.weights, wide)

    given = all(isinstance(part, Emission) for part in (family if isinstance(family, tuple) else [family]))
    if given and options:
        raise ValueError(f"{min(options)}= applies to a family's class, but family is an instance already.")

    def make_emission(size: Any) -> Any:
        if given:
            return family
        return _spec_of(family).template(steps, size, **options).as_field()

    blueprint = model.blueprint(make_emission, steps, num_states, **own)
    blueprint = blueprint.replace(
        drawn=blueprint.drawn | (set() if given else {"emission"}),
        exchangeable=blueprint.exchangeable
        and not given
        and steps.labels is None
        and not isinstance(blueprint.model.observer, ByChain),
    )
    blueprint = blueprint.replace(rules=read_rules(blueprint.model))
    batch = prepare_as_trained(blueprint.model, data if isinstance(data, Batch) else table, is_start=True)
    require_observations(batch)
    return blueprint, batch


def _check_size(channels: list[Any], num_states: int, weights: Any, may_be_wide: bool) -> None:
    """Refuse data too small for the model, which most often have their axes the wrong way round."""
    steps = len(channels[0])
    for x in channels:
        if x.ndim == 2 and x.shape[1] > steps and not may_be_wide:
            raise ValueError(
                f"data has more features ({x.shape[1]}) than steps ({steps}). If it is transposed, put time first; "
                "if each row is a sequence, pass jhmm.batch(data)."
            )
    if not is_traced(channels):
        steps = int(np.any([(x == x).reshape(steps, -1).any(1) for x in channels], axis=0).sum())
    if 0 < steps < num_states and weights is None:
        raise ValueError(f"There are more states ({num_states}) than observations ({steps}); lower num_states.")


def _excerpt_for(model: Generative, packed: Packed) -> Excerpt:
    return excerpt(packed, max(jax.tree.leaves(model.view.sizes())))


def can_move(blueprint: Blueprint) -> bool:
    """Return whether the model has one hidden variable, with an emission for each state that starts are to draw."""
    model, size = blueprint.model, blueprint.model.view.sizes()
    return "emission" in blueprint.drawn and isinstance(size, int) and model.observer.num_states == size


def guide_by(model: Generative, packed: Packed, is_wanted: Array) -> Guide:
    """Return how a model explains the rows that starts are drawn from. Filtering suffices, and is less to compile."""
    rows = _excerpt_for(model, packed)

    def explain() -> tuple[Array, Array]:
        filtered = filter_rows(model.chain(packed.inputs).replace(log_final=None), in_log_space(packed))[1]
        members = model.view.marginals(jnp.exp(filtered[rows.places]), rows.steps) * rows.weights[:, None]
        scores = model.observer.log_density(model.observer.read(rows.steps))
        return jnp.where(members > 0, members, 0), jnp.fmax(scores, -1e6)

    blank = jnp.zeros((len(rows.weights), model.observer.num_states))
    return Guide(is_wanted, *control.cond(any_mapped(is_wanted), explain, lambda: (blank, blank)))


@functools.partial(compiled, runs=1)
def draw_start(
    key: Array,
    shared_key: Array,
    attempt: Array,
    blueprint: Blueprint,
    packed: Packed,
    guide: Guide | None = None,
    *,
    labelled: bool = False,
) -> Generative:
    """Return a starting model on packed data. `labelled` says that every state is known."""
    model = blueprint.model
    rows, own = _excerpt_for(model, packed), jax.random.fold_in(key, attempt)
    started = model.start(
        Draw(own, shared_key, attempt, rows, blueprint.drawn, labelled, blueprint.exchangeable, guide)
    )
    if blueprint.kept.frozen or any(pattern.frozen.any() for _, pattern in blueprint.kept.patterns):
        started = conformed(started, blueprint.kept, model)
    return conformed(started, blueprint.rules)


def initialize(
    key: Array, family: FamilyLike, data: Any, num_states: int | Sequence[int] | None = None, **options: Any
) -> Any:
    """Return one random starting model, of the kind that `fit` draws, to pass to a trainer such as `fit_gradient`.

    The arguments are those of `fit` that describe the model, such as `transition=` and the family's options.
    """
    blueprint, batch = read_blueprint(family, data, num_states, options)
    return draw_start(key, key, 0, blueprint, batch.packed).named_after(batch.packed.inputs)
