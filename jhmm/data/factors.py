"""Text and categorical covariates, which a model reads as an indicator for each level but the first."""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from jhmm.data.arrays import Columns, Place
from jhmm.data.channels import Channels
from jhmm.data.covariates import names_of
from jhmm.data.levels import (
    Coded,
    Level,
    Levels,
    Numbers,
    are_numbers,
    has_levels,
    known_codes,
    numbers_of,
    read_levels,
)
from jhmm.numerics import is_traced, namespace
from jhmm.struct import static

Factors: TypeAlias = tuple[tuple[str, Levels], ...]
"""The name of each factor, with its levels. The first level is the reference."""

GivenFactors: TypeAlias = Mapping[str, Iterable[Hashable]] | Factors | None

UNNAMED = "covariate"  # what a factor is called that came without a name


class Design(NamedTuple):
    """What one part reads: a column for each of its weights, such as `temp` or `site[b]`, or else all by position."""

    columns: tuple[str, ...] | None
    factors: Factors | None


class Indicators(Columns):
    """Covariates in which the indicators of `factors` have taken their place."""

    factors: Factors = static()


def indicator_name(factor: str, level: Level) -> str:
    """Return the name of a level's column."""
    return f"{factor}[{level}]"


def expand(columns: Iterable[str], factors: Factors) -> tuple[str, ...]:
    """Replace the name of each factor by those of its indicators."""
    indicators = {name: [indicator_name(name, level) for level in levels[1:]] for name, levels in factors}
    return tuple(label for name in columns for label in indicators.get(name, [name]))


def read_factors(factors: GivenFactors) -> Factors | None:
    """Check the levels of each factor."""
    pairs = dict(factors or ()).items()
    return tuple((name, read_levels(levels, f"factors[{name!r}]")) for name, levels in pairs) or None


def covariate_named(covariates: Channels, name: str) -> Numbers | Coded:
    """Return one named covariate, [n]."""
    if isinstance(covariates, Columns):
        return covariates.column(name, "covariates")
    if not isinstance(covariates, dict) or name not in covariates:
        raise ValueError(f"covariates lacks the columns {[name]}; it has {list(names_of(covariates) or ())}.")
    column = covariates[name]
    if isinstance(column, Columns) and len(column.names) == 1:
        return column.column(column.names[0], "covariates")
    values = column.values if isinstance(column, Columns | Coded) else column
    if getattr(values, "shape", (0, 0))[1:] not in ((), (1,)):
        raise ValueError(f"covariates[{name!r}] must be one column; pass several as a table, or each by its name.")
    flat = values.reshape(-1)  # type: ignore[union-attr]
    return Coded(flat, column.levels) if isinstance(column, Coded) else flat


def with_name(covariates: Channels, designs: Iterable[Design]) -> Channels:
    """Give a lone factor the name that a part knows it by."""
    if not isinstance(covariates, Coded):
        return covariates
    names = {name for design in designs for name, _ in design.factors or ()}
    names = names or {name for design in designs for name in design.columns or () if "[" not in name}
    return {names.pop() if len(names) == 1 else UNNAMED: covariates}


def _implied_factors(covariates: Channels, columns: tuple[str, ...]) -> Factors:
    """Return the factors that names such as `site[b]` speak of. The one level that they leave out is the reference."""
    factors, present = [], names_of(covariates) or ()
    for name in present:
        own = [label for label in columns if label.startswith(f"{name}[") and label not in present]
        if own and isinstance(column := covariate_named(covariates, name), Coded):
            levels = {indicator_name(name, level): level for level in column.levels}
            others = [level for label, level in levels.items() if label not in own]
            if len(others) > 1:
                raise ValueError(
                    f"covariates, column {name!r}, has the levels {others}, for which the model has no weights, and "
                    f"only one can be the reference. List the levels, as factors={{{name!r}: [...]}}, that one first."
                )
            factors.append((name, (*others, *(levels.get(label, label[len(name) + 1 : -1]) for label in own))))
    return tuple(factors)


def choose_design(covariates: Channels, columns: tuple[str, ...] | None, fitting: bool) -> Design:
    """Return the design for the named covariates, or for all. In `fitting`, levels that do not occur are left out."""
    covariates = with_name(covariates, [Design(columns, None)])
    columns, factors = columns or names_of(covariates) or (), []
    for name in columns:
        if name in (names_of(covariates) or ()) and isinstance(column := covariate_named(covariates, name), Coded):
            levels = column.levels
            if fitting and not is_traced(column):
                levels = tuple(levels[int(code)] for code in np.unique(column.values) if not np.isnan(code))
            if fitting and len(levels) < 2:
                raise ValueError(
                    f"covariates, column {name!r}, is constant, with the levels {list(levels)}, so it cannot be told "
                    "from the intercepts. Leave it out."
                )
            factors.append((name, levels))
    return Design(expand(columns, tuple(factors)), (*factors, *_implied_factors(covariates, columns)) or None)


def _refuse_ambiguous(design: Design) -> None:
    """Refuse a plain array where its numbers could as well be levels as indicators."""
    factors = design.factors or ()
    numeric = [name for name, levels in factors if are_numbers(levels) and levels != (0, 1)]
    if numeric and all(len(levels) == 2 for _, levels in factors):
        raise ValueError(
            f"covariates has no names, so it cannot be told whether it holds the levels of {numeric[0]!r} or their "
            f"indicator. Pass a table or a dict, with the column {numeric[0]!r}."
        )


def _read_columns(covariates: Channels, design: Design, place: Place | None) -> dict[str, Numbers]:
    """Return the columns of a design as numbers, [n] each."""
    found, present = {}, names_of(covariates) or ()
    for name, levels in design.factors or ():
        if name not in present and set(expand([name], ((name, levels),))) <= set(present):
            continue  # its indicators are given
        fix = "A level needs weights of its own, so fit the model to data that hold it."
        codes = known_codes(covariate_named(covariates, name), levels, f"covariates, column {name!r},", fix, place)
        xp = namespace(codes)
        for code, level in enumerate(levels):
            indicator = (codes == code).astype(codes.dtype)
            found[indicator_name(name, level)] = xp.where(xp.isfinite(codes), indicator, codes)
    return {
        name: found[name]
        if name in found
        else numbers_of(covariate_named(covariates, name), f"covariates, column {name!r},")
        for name in design.columns or ()
    }


def encode_covariates(covariates: Channels, designs: list[Design], place: Place | None) -> Channels:
    """Return just the covariates that some parts read, as numbers. Without a `place`, an unseen level gives inf."""
    if covariates is None or not designs:
        return covariates
    if not has_levels(covariates) and not any(design.factors for design in designs):
        if type(covariates) is not Columns or any(design.columns is None for design in designs):
            return covariates
        names = tuple(dict.fromkeys(name for design in designs for name in design.columns or ()))
        return covariates if names == covariates.names else Columns(covariates.select(names, "covariates"), names)
    covariates = with_name(covariates, designs)
    if names_of(covariates) is None:
        for design in designs:
            _refuse_ambiguous(design)
        return covariates
    columns: dict[str, Numbers] = {}
    factors = dict(covariates.factors if isinstance(covariates, Indicators) else ())
    for design in sorted(designs, key=lambda design: design.columns is not None):  # positions count from the first
        if design.columns is None:
            design = choose_design(covariates, None, fitting=False)
        elif design.factors is None:
            design = Design(design.columns, _implied_factors(covariates, design.columns))
        for name, values in _read_columns(covariates, design, place).items():
            # Under a trace, a level that any part lacks must show.
            columns[name] = namespace(values).maximum(columns[name], values) if name in columns else values
        factors |= dict(design.factors or ())
    if not columns:
        raise ValueError("covariates is a factor of one level, and the model lists no others; give it factors=.")
    xp = namespace(columns)
    stacked = xp.stack([values if xp is np else values.astype(float) for values in columns.values()], 1)
    return Indicators(stacked, tuple(columns), tuple(factors.items()))
