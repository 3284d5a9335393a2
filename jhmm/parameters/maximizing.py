"""The M-step of any part: in closed form where that applies, and by Newton's method for the rest."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Protocol, Self, TypeVar, cast, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jhmm.parameters.composite import Kept
from jhmm.parameters.constraints import Real
from jhmm.parameters.newton import ascend
from jhmm.parameters.part import Part, Problem, Terms, under_path
from jhmm.parameters.paths import fixed_entries
from jhmm.parameters.priors import Normal
from jhmm.parameters.rules import Rules, by_newton, joined, within
from jhmm.parameters.space import Space, prior_terms
from jhmm.struct import Struct, Tree, static
from jhmm.summaries import KeptRows, Rows

P = TypeVar("P", bound=Part)
Objective = Callable[[Tree, Tree], Terms]  # of a part and its statistics


@runtime_checkable
class HasClosedForm(Protocol):
    """A part that knows its own maximum. See `Part.closed_form`."""

    def update(self, statistics: Tree, rules: Rules) -> Self:
        """Return the best part. Frozen entries are put back, so they matter only where others depend on them."""


def _with_rows_moved(statistics: Tree, source: int, destination: int) -> Tree:
    def is_rows(node: Tree) -> bool:
        return isinstance(node, Rows)

    def move(node: Tree) -> Tree:
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, source, destination), node) if is_rows(node) else node

    return jax.tree.map(move, statistics, is_leaf=is_rows)


class _Ascent(Struct):
    """A part's objective as a function of the unknowns of B problems, [B, p]."""

    part: Part
    statistics: Tree  # with the axis of any rows last, as objectives read them, so that no step transposes them again
    space: Space
    rules: Rules
    objective: Objective = static()
    num_problems: int = static()
    places: dict[str, np.ndarray | None]  # see `_places`; None where every entry is an unknown
    sizes: tuple[tuple[str, int], ...] = static()  # each field's unknowns, within one problem

    def moved(self, point: Array) -> Part:
        free, first = {}, 0
        for path, size in self.sizes:
            constraint, own = self.space.constraints[path], point[:, first : first + size]
            if (places := self.places[path]) is not None:
                own = (
                    jnp.pad(own, ((0, 0), (0, 1)))
                    .ravel()
                    .at[places]
                    .get(mode="promise_in_bounds", wrap_negative_indices=False)
                )
            own = own if constraint.least_change == -np.inf else jnp.maximum(own, constraint.least_change)
            free[path], first = own.reshape(constraint.current.shape), first + size
        return self.part.with_fields(self.space.values(free))

    def _evaluated(self, point: Array) -> tuple[Terms, Array | None, Array]:
        """Return the objective, each problem's log prior, [B, 1], and the terms of both together."""
        part = self.moved(point)
        terms = self.objective(part, _with_rows_moved(self.statistics, -1, 0))
        priors = [each.reshape(self.num_problems, -1) for each in prior_terms(part, self.rules).values()]
        values = terms.values.reshape(self.num_problems, -1)
        log_prior = jnp.concatenate(priors, 1).sum(1, keepdims=True) if priors else None
        return terms, log_prior, values if log_prior is None else jnp.concatenate([values, log_prior], 1)

    def values(self, point: Array) -> Array:
        return self._evaluated(point)[2]

    def expansion(self, point: Array) -> tuple[Array, Array]:
        terms, log_prior, values = self._evaluated(point)
        return terms.expanded() + (0 if log_prior is None else log_prior.sum()), values


def _own_objective(part: Part, statistics: Tree) -> Terms:
    return part.objective(statistics)


def _places(mask: np.ndarray, size: int) -> np.ndarray:
    """Return where each entry, [B, width], lies in the flat rows of `size` unknowns and a zero."""
    return (np.where(mask, mask.cumsum(1) - 1, size) + (size + 1) * np.arange(len(mask))[:, None]).astype(np.int32)


def numerically(part: P, statistics: Tree, rules: Rules, objective: Objective = _own_objective) -> P:
    """Return the part that maximises an objective and its priors, by Newton's method."""
    space = Space.of(part, rules)
    if not space.constraints:
        return part
    terms = objective(part, statistics)
    space = space.scaled(lambda path, slopes: terms.scalings.get(path))
    blocks, priors = terms.values.shape[:-1], prior_terms(part, rules)
    shapes = [each.current.shape for each in space.constraints.values()] + [each.shape for each in priors.values()]
    apart = all(shape[: len(blocks)] == blocks for shape in shapes) and not any(
        each.tied.any() for _, each in space.patterns
    )
    count = math.prod(blocks) if apart else 1
    masks = {path: mask.reshape(count, -1) for path, mask in space.effective().items()}
    sizes = {path: int(mask.sum(1).max()) for path, mask in masks.items()}
    places = {path: None if mask.all() else _places(mask, sizes[path]) for path, mask in masks.items()}
    weights = jnp.broadcast_to(terms.weights, terms.values.shape).reshape(count, -1)
    weights = jnp.pad(weights, ((0, 0), (0, 1)), constant_values=1) if priors else weights
    turned = _with_rows_moved(statistics, 0, -1)
    ascent = _Ascent(part, turned, space, rules, objective, count, places, tuple(sizes.items()))
    values, expansion = Partial(_Ascent.values, ascent), terms.expansion and Partial(_Ascent.expansion, ascent)
    return cast(P, ascent.moved(ascend(values, expansion, weights, sum(sizes.values()), rules.rough)))


def in_closed_form(part: Part, rules: Rules) -> set[str]:
    """Return the paths of the fields that the part's `update` serves for under some rules."""
    fields, linked = dict(part.fields()), set().union(*rules.linked_fields())
    normal = {path for path, prior in rules.priors.items() if isinstance(prior, Normal)}
    if not isinstance(part, HasClosedForm):
        return set()
    if not part.closed_form:
        return set() if rules.frozen or rules.patterns or normal else set(fields)
    own = part.own_fields()
    allows = {
        path: each
        for name, each in part.closed_form.items()
        for path in fields
        if within(path, own.get(name, name)) is not None
    }
    served = {path for path, each in allows.items() if (pattern := rules.pattern(path)) is None or each(pattern)}
    served -= {path for path in (normal | linked) - rules.frozen if allows.get(path) is not by_newton}
    # Slopes and intercepts depend on each other strongly, so Newton's method takes both or neither.
    real = {path for path, field in fields.items() if issubclass(field.declared.kind.constraint, Real)} - rules.frozen
    return served if real <= served else served - real


def _solve(problem: Problem, rules: Rules) -> Part:
    part, statistics, objective = problem
    if objective is not None or isinstance(statistics, KeptRows):
        return numerically(part, statistics, rules, objective or _own_objective)
    paths, served = [path for path, _ in part.fields()], in_closed_form(part, rules)
    # Fields are taken in their order, so that a spread is found about the new mean.
    for is_served, group in itertools.groupby(
        (path for path in paths if path not in rules.frozen), served.__contains__
    ):
        own = rules.holding(set(paths) - set(group))
        if is_served:
            part = _keeping_frozen(cast(Part, cast(HasClosedForm, part).update(statistics, own)), part, own)
        else:
            part = numerically(part, statistics, own)
    return part


def _keeping_frozen(new: Part, old: Part, rules: Rules) -> Part:
    moved = dict(new.fields())
    kept = {
        path: rules.unless_frozen(path, moved[path].value, field.value)
        for path, field in old.fields()
        if rules.movable(path) is not True
    }
    return new.with_fields(kept) if kept else new


def _joint_objective(objectives: tuple[Objective, ...], group: Part, statistics: Tree) -> Terms:
    each = zip(objectives, group.members().values(), statistics, strict=True)
    terms = [objective(part, own) for objective, part, own in each]
    return Terms.together(own._replace(scalings=under_path(str(n), own.scalings)) for n, own in enumerate(terms))


def _solve_together(problems: Mapping[str, Problem], rules: Rules, owners: Mapping[str, str]) -> dict[str, Array]:
    """Take one numerical M-step for parts that ties join, and return their fields by path."""
    group = Kept.unchecked(parts=tuple(problem.part for problem in problems.values()))
    names = {
        joined(prefix, path): joined(str(number), path)
        for number, (prefix, problem) in enumerate(problems.items())
        for path, _ in problem.part.fields()
    }
    own = rules.holding(path for path in names if owners[path] not in problems).renamed(names)
    objective = functools.partial(
        _joint_objective, tuple(each.objective or _own_objective for each in problems.values())
    )
    solved = dict(numerically(group, [each.statistics for each in problems.values()], own, objective).fields())
    return {path: solved[name].value for path, name in names.items() if owners[path] in problems}


def maximized(part: P, statistics: Tree, rules: Rules) -> P:
    """Take the M-step of a part whose tied entries are equal."""
    problems = part.problems(statistics)
    owners = {
        path: max((prefix for prefix in problems if within(path, prefix) is not None), key=len, default="?")
        for path, _ in part.fields()
    }
    rules = rules.holding(path for path, fixed in fixed_entries(part).items() if fixed.all())
    sets = [{prefix} for prefix in problems]
    for linked in rules.linked_fields():
        touched = [each for each in sets if each & {owners[path] for path in linked}]
        sets = [each for each in sets if each not in touched] + [set().union(*touched)]
    values: dict[str, Array] = {}
    for prefixes in sets:
        if len(prefixes) > 1:
            values |= _solve_together({prefix: problems[prefix] for prefix in sorted(prefixes)}, rules, owners)
            continue
        (prefix,) = prefixes
        others = [path for path, owner in owners.items() if owner != prefix]
        solved = _solve(problems[prefix], rules.holding(others).of(prefix))
        values |= {
            joined(prefix, path): field.value for path, field in solved.fields() if joined(prefix, path) not in others
        }
    return part.with_fields(values)
