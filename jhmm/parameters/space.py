"""The values that a part may take under some rules, as a function of unconstrained numbers."""

from collections.abc import Callable, Iterable, Mapping
from typing import Protocol, Self, TypeVar, runtime_checkable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.numerics import Mask
from jhmm.parameters.constraints import Constraint, Covariance, Probability, Scaling, Simplex, Slopes
from jhmm.parameters.part import Part
from jhmm.parameters.paths import fixed_entries
from jhmm.parameters.prior_reading import conjugate_fields
from jhmm.parameters.priors import Normal
from jhmm.parameters.rules import UNTIED, Pattern, Rules
from jhmm.parameters.tables import both_outcomes
from jhmm.parameters.ties import Tied
from jhmm.struct import Struct, static

Free = dict[str, Array]
P = TypeVar("P", bound=Part)


def _layouts(patterns: Mapping[str, Pattern], constraints: Mapping[str, Constraint]) -> tuple[Tied | None, Tied | None]:
    """Return the tied fields that are no tables of distributions, and those that are."""
    tied = {path: each for path, each in patterns.items() if path in constraints and np.any(each.groups != UNTIED)}
    tables = {path: each for path, each in tied.items() if isinstance(constraints[path], Simplex)}
    if ragged := [path for path in tables if getattr(type(constraints[path]), "totals", None) is not Simplex.totals]:
        raise ValueError(f"The rows of {ragged[0]} differ in length, so its entries cannot be tied.")
    others = {path: each for path, each in tied.items() if path not in tables}
    return Tied.of(others) if others else None, Tied.of(tables) if tables else None


def _has_like_rows(patterns: Mapping[str, Pattern], tables: Tied) -> bool:
    return len(tables.shapes) == 1 and all(patterns[path].has_like_rows for path in tables.shapes)


class Space(Struct):
    """The fields that are not frozen. Each has unconstrained numbers of its own shape, and zeros give its value now.

    The number of an entry that is frozen, or that follows another in a tie, has no effect.
    """

    constraints: dict[str, Constraint]
    patterns: tuple[tuple[str, Pattern], ...] = static()

    @classmethod
    def of(cls, part: Part, rules: Rules) -> Self:
        """Return the space around a part whose tied entries are equal."""
        fixed, constraints = fixed_entries(part), {}
        for path, constraint in part.constraints(rules).items():
            movable, pattern = rules.movable(path) & ~fixed.get(path, np.False_), rules.pattern(path)
            if np.any(movable):
                movable = None if np.all(movable) else np.broadcast_to(movable, constraint.current.shape)
                by_entry = pattern is not None and pattern.tied.any() and not pattern.is_by_state
                constraints[path] = constraint.restricted(
                    movable, by_entry or path in set().union(*rules.linked_fields())
                )
        return cls(constraints, tuple(each for each in rules.patterns if each[0] in constraints))

    def scaled(self, scaling_of: Callable[[str, Slopes], Scaling | None]) -> Self:
        """Return the space in which slopes move in units that suit their covariates, and turn about their centre."""
        constraints, patterns = dict(self.constraints), dict(self.patterns)
        for path, slopes in self.constraints.items():
            if isinstance(slopes, Slopes) and (scaling := scaling_of(path, slopes)) is not None:
                intercepts = slopes.pairing.intercepts_of(path)
                constraints[path] = slopes.scaled(scaling, intercepts in constraints and intercepts not in patterns)
        return self.replace_unchecked(constraints=constraints)

    def origin(self) -> Free:
        """Return the numbers that give the current values."""
        return {path: jnp.zeros(each.current.shape) for path, each in self.constraints.items()}

    def values(self, free: Free) -> dict[str, Array]:
        """Return the fields at some unconstrained numbers."""
        constraints, patterns = self.constraints, dict(self.patterns)
        free = {
            path: free[path] if c.movable is None else jnp.where(c.movable, free[path], 0)
            for path, c in constraints.items()
        }
        tied, tables = _layouts(patterns, constraints)
        values = {path: each.value(free[path]) for path, each in constraints.items()}
        if tied is not None:
            values |= tied.split(tied.flat(values)[tied.leaders])
        if tables is not None:
            current = tables.flat({path: each.current for path, each in constraints.items()})
            values |= tables.split(tables.balanced(current, tables.flat(free), _has_like_rows(patterns, tables)))
        for path, slopes in constraints.items():
            if isinstance(slopes, Slopes) and slopes.centres is not None:
                intercepts, change = slopes.pairing.intercepts_of(path), slopes.at_centre(values[path] - slopes.current)
                values[intercepts] = constraints[intercepts].shifted(values[intercepts], -change)
        return values

    def _leading(self) -> dict[str, np.ndarray]:
        """Return, for the fields with ties, the entries that stand for their classes."""
        layouts = filter(None, _layouts(dict(self.patterns), self.constraints))
        return {k: v for each in layouts for k, v in each.split(each.leaders == np.arange(len(each.leaders))).items()}

    def effective(self) -> dict[str, np.ndarray]:
        """Return the unconstrained numbers that can have any effect. The space must have been made in this trace."""
        found, leading = {}, self._leading()
        for path, each in self.constraints.items():
            mask = np.ones(each.current.shape, bool) & (True if each.movable is None else each.movable)
            found[path] = (np.tril(mask) if isinstance(each, Covariance) else mask) & leading.get(path, True)
        return found

    def independent(self) -> dict[str, Mask]:
        """Return those that are enough to reach every value. Tied tables keep some more."""
        found: dict[str, Mask] = {path: each.independent() for path, each in self.constraints.items()}
        return found | {path: mask for path, mask in self.estimated({}).items() if path in self._leading()}

    def estimated(self, zeros: Mapping[str, Mask]) -> dict[str, Array]:
        """Return the entries that are parameters, given those that training began with on a boundary."""
        found = {path: each.estimated() & ~zeros.get(path, np.False_) for path, each in self.constraints.items()}
        for layout in filter(None, _layouts(dict(self.patterns), self.constraints)):
            held = layout.flat({path: jnp.asarray(zeros.get(path, False)) for path in found})
            found |= layout.split((layout.total(1 * layout.flat(found)) > 0) & (layout.total(1 * held) == 0))
        return found

    def count(self, zeros: Mapping[str, Mask]) -> Array:
        """Return the degrees of freedom."""
        estimated, (tied, tables) = self.estimated(zeros), _layouts(dict(self.patterns), self.constraints)
        shares, total = {path: 1.0 * each for path, each in estimated.items()}, jnp.zeros(())
        if tied is not None:
            shares |= tied.split(tied.flat(shares) / tied.sizes)
        if tables is not None:
            counted = tables.flat({path: shares.pop(path) for path in tables.shapes})
            total += jnp.sum(counted / tables.sizes) - tables.num_sums(counted)
        counts = [jnp.round(total), *(self.constraints[path].count(each) for path, each in shares.items())]
        whole = [jnp.round(each) for each in counts]  # each is summed as an integer, which holds more digits
        rest = jnp.round(sum(each - rounded for each, rounded in zip(counts, whole, strict=True)))
        return sum((each.astype(jnp.int32) for each in whole), rest.astype(jnp.int32))


def conformed(part: P, rules: Rules, source: P | None = None) -> P:
    """Return the nearest part whose tied entries are equal, and whose frozen ones are those of `source`, if given."""
    patterns = dict(rules.patterns)
    if not patterns and (source is None or not rules.frozen):
        return part
    constraints, fixed = part.constraints(rules), fixed_entries(part)
    values = {path: constraints[path].current for path in patterns}
    for path, field in () if source is None else source.fields():
        if (movable := rules.movable(path)) is not True:
            moved = constraints[path].current
            if isinstance(table := constraints[path], Simplex) and np.any(movable):
                left = table.totals(jnp.where(movable, field.value, 0))
                moved = left * moved / jnp.maximum(table.totals(jnp.where(movable, moved, 0)), 1e-30)
            values[path] = (
                field.value
                if movable is False
                else jnp.where(movable & ~fixed.get(path, np.False_), moved, field.value)
            )
    tied, tables = _layouts(patterns, constraints)
    for layout in filter(None, (tied, tables)):
        pinned = {path: constraints[path].replace_unchecked(current=values[path]).pinned() for path in layout.shapes}
        merged = layout.merged(layout.flat(values), layout.flat(pinned))
        if layout is tables:
            merged = layout.balanced(merged, jnp.zeros(()), _has_like_rows(patterns, layout))
        values |= layout.split(merged)
    return part.with_fields(values)


def jittered(part: P, noise: Array, held: Iterable[str] = ()) -> P:
    """Return a random part nearby, given a uniform number for each entry of its fields."""
    space, first, free = Space.of(part, Rules().holding(held)), 0, {}
    for path, each in space.constraints.items():
        free[path] = 4 * (noise[first : first + each.current.size].reshape(each.current.shape) - 0.5)
        first += each.current.size
    return part.with_fields(space.values(free))


@runtime_checkable
class HasMultiplicities(Protocol):
    """A table in which one entry may stand for several cells, each of which takes the prior."""

    def multiplicities(self) -> Array:
        """Return the number of cells for each entry."""


def prior_terms(part: Part, rules: Rules) -> dict[str, Array]:
    """Return the terms of each prior's log density, up to a constant, by path."""
    if not rules.priors:
        return {}
    fields, found = dict(part.fields()), {}
    normal = any(isinstance(prior, Normal) for prior in rules.priors.values())
    space = Space.of(part, rules) if normal else Space({}, ())
    shares = {path: 1.0 * each for path, each in space.estimated({}).items()}
    for layout in filter(None, _layouts(dict(space.patterns), space.constraints)):
        shares |= layout.split(layout.flat(shares) / layout.sizes)
    for path, prior in rules.priors.items():
        field = fields[path]
        if not isinstance(prior, Normal):
            values = [getattr(field.owner, name) for name in conjugate_fields(field)]
            is_chance = field.declared.kind.constraint is Probability
            terms = prior.log_density(*(map(both_outcomes, values) if is_chance else values))
            found[path] = terms * field.owner.multiplicities() if isinstance(field.owner, HasMultiplicities) else terms
        elif path in shares:
            constraint = space.constraints[path]
            terms = shares[path] * prior.log_density(constraint.linked(constraint.current))
            found[path] = jnp.tril(terms) if isinstance(constraint, Covariance) else terms
    return found


def log_prior(part: Part, rules: Rules) -> Array:
    """Return the log density of the priors, up to a constant."""
    return sum((terms.sum() for terms in prior_terms(part, rules).values()), jnp.zeros(()))
