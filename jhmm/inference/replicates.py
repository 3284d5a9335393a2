"""A replicate of the data in the caller's own terms, for `sample(like=)`."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.data.arrays import Columns
from jhmm.data.containers import Batch, Sequence, Steps
from jhmm.data.frames import Native, keep_columns
from jhmm.data.levels import Coded, Levels, Numbers
from jhmm.data.origins import origin_of, origins
from jhmm.data.ragged import Ragged
from jhmm.data.reading import read
from jhmm.data.symbols import decode_symbols
from jhmm.data.times import whole
from jhmm.emissions.base import Emission
from jhmm.emissions.walking import each_family, innermost
from jhmm.engine import Packed, compiled
from jhmm.inference.simulation import Grouping, replicate
from jhmm.memory import require_room
from jhmm.models.base import Generative
from jhmm.models.preparation import prepare_as_trained
from jhmm.numerics import namespace
from jhmm.struct import Tree, static


class _Decoded(Ragged):
    """Values that JAX cannot hold, such as text or times in float64. They are decoded on the way out."""

    decode: Callable[[Numbers], Numbers] = static(kw_only=True)

    def _coded(self) -> Ragged:
        return Ragged.unchecked(**vars(self))

    def padded(self) -> Tree:
        return self.decode(self._coded().padded())

    def to_rows(self) -> Tree:
        return self.decode(self._coded().to_rows())

    def to_list(self) -> list[np.ndarray]:
        return self._slices(np.asarray(self.decode(self.rows)))

    def __getitem__(self, sequence: int) -> Tree:
        return self.decode(self._coded()[sequence])

    def __iter__(self) -> Iterator[Tree]:
        return map(self.decode, self._coded())


def _symbols_of(family: Emission) -> Levels | None:
    return getattr(innermost(family), "symbols", None)


def _as_data(family: Emission, steps: Steps, values: Array) -> Tree:
    """Return one family's draws with the names of its symbols or its columns, which a trainer then remembers."""
    if (symbols := _symbols_of(family)) is not None:
        return Coded(values.reshape(len(values)), symbols)
    given = steps.observations
    return Columns(values, family.feature_names or given.names) if isinstance(given, Columns) else values


def _as_drawn(family: Emission, steps: Steps) -> Array:
    """Return one family's draws as its `sample` gives them. Counts stay floats, to hold the gaps."""
    (values,) = jax.tree.leaves(steps.observations)
    return values if _symbols_of(family) is None else jnp.nan_to_num(values, nan=-1).astype(jnp.int32)


def _each_family(function: Callable[..., Tree], model: Generative, steps: Steps | None, values: Tree) -> Tree:
    """Return `function(family, its steps, its values)` for each family."""
    bound = each_family(lambda family, own: functools.partial(function, family, own), model.observer, steps)
    return jax.tree.map(lambda apply, own: apply(own), bound, values)


@compiled
def _replicate(key: Array, model: Generative, prepared: Packed, given: Packed, grouping: Grouping) -> Tree:
    """Return the states, the observations and the steps by row of `given`, and that with those steps as its data."""
    marks, rows = given.marks(), prepared.rows()
    places = jnp.asarray(grouping.firsts)[marks.owners] + given.positions().clip(0)
    states, drawn = replicate(key, model, rows, grouping, places)
    named = _each_family(_as_data, model, rows, drawn.observations)
    steps = Steps(named, drawn.labels, given.rows().covariates, allowed=drawn.allowed, times=drawn.times)
    packed = given.with_rows(steps).cleared(steps.blanks())
    values = each_family(_as_drawn, model.observer, packed.rows())
    return jax.tree.map(lambda own: jnp.where(marks.real, own, -1), states), values, packed.rows(), packed


def _decoded(batch: Batch, rows: Array, decode: Callable[[Numbers], Numbers]) -> Tree:
    shaped = batch.per_step(rows)
    return decode(shaped) if batch.single else _Decoded.unchecked(**vars(shaped), decode=decode)


def sample_like(key: Array, model: Generative, data: Native) -> tuple[Tree, Tree, Tree, Sequence | Batch]:
    """Return the fields of a `Sample` that has the design of some data."""
    table = data if isinstance(data, Batch) else read(keep_columns(data, model.observer.feature_names))
    prepared, batch = prepare_as_trained(model, table).packed, table if isinstance(table, Batch) else table.pack()
    require_room((prepared.num_rows, 8), "This sample")
    grouping = Grouping.of(model, prepared.offsets, prepared.lengths, max(batch.longest, 1))
    states, values, rows, packed = _replicate(key, model, prepared, batch.packed, grouping)

    def shown(family: Emission, _: None, rows: Array) -> Tree:
        if (symbols := _symbols_of(family)) is None:
            return batch.per_step(rows)
        return _decoded(batch, rows, functools.partial(decode_symbols, symbols=symbols))

    # The lengths are the caller's own, so that they stay concrete under a transform.
    again: Sequence | Batch = (
        Sequence(batch.per_step(rows), namespace(batch.lengths).asarray(batch.lengths)[0])
        if batch.single
        else batch.replace(packed=batch.packed.replace(inputs=packed.inputs))
    )
    origins[again] = origin_of(data)
    times = None if rows.times is None else _decoded(batch, rows.times, whole)
    return batch.per_step(states), _each_family(shown, model, None, values), times, again
