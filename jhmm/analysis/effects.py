"""What covariates do to a model, one covariate at a time."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol, cast, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.data.arrays import Columns, is_number, to_entries
from jhmm.data.channels import Channels, to_table
from jhmm.data.containers import Batch
from jhmm.data.covariates import names_of
from jhmm.data.factors import covariate_named, with_name
from jhmm.data.frames import Native, columns_of, is_frame
from jhmm.data.levels import Coded, Level, to_column
from jhmm.data.reading import read
from jhmm.data.table import unpack
from jhmm.models.base import Model
from jhmm.models.preparation import read_covariates
from jhmm.numerics import einsum
from jhmm.parameters.linear import OnCovariates, Sloped, covariate_readers
from jhmm.parameters.rules import Rules

NUM_POINTS = 60  # along a numeric covariate


@runtime_checkable
class Responds(Protocol):
    """A part whose weights act on something that is no field, as those of a softmax act on probabilities."""

    def response(self, covariates: Array) -> tuple[str, Array]:
        """Return the name of that quantity, and its values, [..., n], at the part's own covariates [n, P]."""


def weighted_parts(model: Model) -> dict[str, OnCovariates]:
    """Return the parts that have weights on covariates, by the path of those weights."""
    fields = ((path, field.owner) for path, field in model.fields() if field.name == "weights")
    return {path: part for path, part in fields if isinstance(part, OnCovariates)}


def effect_of(model: Model, path: str, covariates: Channels) -> tuple[str, Array]:
    """Return the name of what the weights at a path act on, and its values, [n, ...], at n rows of a `Grid`."""
    part = weighted_parts(model)[path]
    inputs = part.select(covariates)
    if isinstance(part, Responds):
        name, values = part.response(inputs)
        return name, jnp.moveaxis(values, -1, 0)
    target = cast(Sloped, part).pairing.intercepts_of(path)
    field, shifts = model.constraints(Rules())[target], einsum("...p,np->n...", part.weights, inputs)
    return target.rpartition(".")[2], jax.vmap(field.shifted, (None, 0))(field.current, shifts)


class Grid(NamedTuple):
    """Rows of covariates along which one changes."""

    positions: np.ndarray  # [n], that one's values
    is_factor: bool
    covariates: Channels  # as the model reads them
    paths: list[str]  # of the weights on any covariate that changes


def _reads(columns: tuple[str, ...] | None, name: Level) -> bool:
    return columns is None or any(each == name or each.startswith(f"{name}[") for each in columns)


def _columns_read(model: Model, data: Native) -> dict[Level, np.ndarray | Coded]:
    """Return the covariates that a model reads, as they were given, by name or else by number."""
    designs = [design for part in covariate_readers(model) if (design := part.design)]
    covariates = with_name((unpack(data) if isinstance(data, Batch) else read(data)).steps.covariates, designs)
    if (names := names_of(covariates)) is None:
        values = np.asarray(covariates)
        return dict(enumerate(values.reshape(len(values), -1).T))
    read_by_any = (name for name in names if any(_reads(design.columns, name) for design in designs))
    return {name: jax.device_get(covariate_named(covariates, name)) for name in read_by_any}


def _span_and_centre(column: np.ndarray | Coded) -> tuple[np.ndarray, Level]:
    """Return the values to show a covariate at, and the one to hold it at: its mean, or its commonest level."""
    if not isinstance(column, Coded):
        values = column[~np.isnan(column)].astype(float)
        distinct = np.unique(values)
        return distinct if len(distinct) < 3 else np.linspace(distinct[0], distinct[-1], NUM_POINTS), values.mean()
    codes, counts = np.unique(column.values[~np.isnan(column.values)].astype(int), return_counts=True)
    return np.array(column.levels, object)[codes], column.levels[codes[counts.argmax()]]


def grid_over(model: Model, data: Native, column: Level, at: Native) -> Grid:
    """Return rows in which `column` spans its values in the data, and the others are typical, unless set in `at`."""
    if not weighted_parts(model):
        raise ValueError(f"This {type(model).__name__} has no weights on covariates, so it has no effects to show.")
    columns = _columns_read(model, data)
    if not (at is None or is_frame(at) or isinstance(at, Mapping)):
        raise ValueError(f"at is a {type(at).__name__}, but must be a dict or a table of values by covariate.")
    given = columns_of(at, "at") if is_frame(at) else dict({} if at is None else at)
    if column not in columns and column not in given:
        raise ValueError(f"column is {column!r}, but the model reads only the covariates {list(columns)}.")
    if unknown := [name for name in given if name not in columns and name != column and not is_frame(at)]:
        raise ValueError(f"at has {unknown[0]!r}, but the model reads only the covariates {list(columns)}.")

    summaries = {name: _span_and_centre(values) for name, values in columns.items()}
    chosen = {name: span if name == column else centre for name, (span, centre) in summaries.items()} | given
    values = {name: np.ravel([own] if is_number(own) else to_entries(own, "at")) for name, own in chosen.items()}
    positions = values[column]
    for name, own in values.items():
        if len(own) not in (1, len(positions)):
            raise ValueError(
                f"at has {len(own)} values for {name!r}; give one, or as many as for {column!r}, {len(positions)}."
            )
    rows = {name: np.broadcast_to(values[name], positions.shape) for name in columns}
    table = to_table({str(name): own for name, own in rows.items()}, "at")
    has_names = all(isinstance(name, str) for name in columns)
    covariates = read_covariates(model, table if has_names else cast(Columns, table).values)

    changing = [name for name, own in rows.items() if name == column or np.any(own != own[0])]
    parts = weighted_parts(model).items()
    paths = [path for path, part in parts if any(not has_names or _reads(part.columns, name) for name in changing)]
    is_factor = isinstance(columns[column] if column in columns else to_column(positions, "at"), Coded)
    return Grid(positions, is_factor, covariates, paths)
