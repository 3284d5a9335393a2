"""From the arguments of `fit` to starting models."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from jhmm.data.containers import Batch
from jhmm.data.frames import keep_columns
from jhmm.data.reading import read
from jhmm.data.table import unpack
from jhmm.emissions.base import Emission
from jhmm.emissions.binomial import Bernoulli
from jhmm.emissions.by_chain import ByChain
from jhmm.emissions.independent import Channels, as_spec
from jhmm.emissions.multinomial import Multinomial
from jhmm.engine import Packed, compiled
from jhmm.learning.setup import require_observations
from jhmm.models.base import Model
from jhmm.models.coupled import CoupledHMM
from jhmm.models.factorial import FactorialHMM
from jhmm.models.hmm import HMM
from jhmm.models.hmm_mixture import HMMMixture
from jhmm.models.hsmm import HSMM
from jhmm.models.mixture import Mixture
from jhmm.models.preparation import prepare_as_trained
from jhmm.models.starts import Blueprint, Draw, excerpt, is_template
from jhmm.numerics import is_traced
from jhmm.parameters.checks import read_count
from jhmm.parameters.part import Part, Spec


def _kind_of_model(family: Any, num_states: Any, options: dict[str, Any]) -> type[Model]:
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
    return read_sizes(family.num_states if num_states is None and isinstance(family, Part) else num_states)


def columns_read_by(family: Any) -> tuple[str, ...] | None:
    """Return the columns of a table that a family names, if it does."""
    if isinstance(family, Spec):
        return columns_read_by(family.options.get("families", family.options.get("family")))
    if isinstance(family, Mapping):
        return tuple(map(str, family))
    return family.feature_names if isinstance(family, Emission) else None


def read_blueprint(
    family: Any, data: Any, num_states: Any, model: type[Model] | None = None, **options: Any
) -> tuple[Blueprint, Batch]:
    """Check what is to be fitted against the data, and pack them."""
    data = keep_columns(data, columns_read_by(family))
    table = (None if is_traced(data) else unpack(data)) if isinstance(data, Batch) else read(data)
    steps = data.packed.rows() if table is None else table.steps
    if steps.num_rows == 0:
        raise ValueError("There is no data to train on: every sequence is empty.")

    options = {name: value for name, value in options.items() if value is not None}
    model = _kind_of_model(family, num_states, options) if model is None else model
    if not (isinstance(model, type) and issubclass(model, Model)):
        raise ValueError(f"model is {model!r}, but must be a class such as jhmm.Mixture. For an instance, use refit.")
    own = {name: options.pop(name) for name in inspect.signature(model.blueprint).parameters if name in options}
    num_states = _read_num_states(num_states, family, own.get("transition"))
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
        spec = (
            Spec(Channels, {"families": tuple(map(as_spec, family))}) if isinstance(family, tuple) else as_spec(family)
        )
        return spec.template(steps, size, **options).as_field()

    blueprint = model.blueprint(make_emission, steps, num_states, **own)
    blueprint = blueprint.replace(
        drawn=blueprint.drawn | (set() if given else {"emission"}),
        exchangeable=blueprint.exchangeable
        and not given
        and steps.labels is None
        and not isinstance(blueprint.model.observer, ByChain),
    )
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


@functools.partial(compiled, runs=1)
def draw_start(key: Array, attempt: Array, blueprint: Blueprint, packed: Packed, *, labelled: bool = False) -> Model:
    """Return a starting model on packed data. `labelled` says that every state is known."""
    model = blueprint.model
    rows = excerpt(packed, max(jax.tree.leaves(model.view.sizes())))
    started = model.start(
        Draw(key, attempt, rows, packed.lengths.max(), blueprint.drawn, labelled, blueprint.exchangeable)
    )
    return started.with_fields(model.values_of(blueprint.kept))


def initialize(key: Array, family: Any, data: Any, num_states: Any = None, **options: Any) -> Any:
    """Return one starting model, as `fit` makes them, and with its arguments other than those of `fit_em`."""
    blueprint, batch = read_blueprint(family, data, num_states, **options)
    return draw_start(key, 0, blueprint, batch.packed).named_after(batch.packed.inputs)
