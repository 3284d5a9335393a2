"""Read `freeze=`, `tie=` and `prior=` against the fields of a model."""

import functools
from collections.abc import Iterable

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jhmm.numerics import is_traced
from jhmm.parameters.constraints import Covariance, Simplex
from jhmm.parameters.part import Part
from jhmm.parameters.paths import Fields, entries_named, fields_named, fixed_entries
from jhmm.parameters.prior_reading import read_priors
from jhmm.parameters.rules import UNTIED, Pattern, Rules

Paths = tuple[str, ...]
Ties = tuple[str | Paths, ...]
PathsLike = str | Iterable[str] | None
"""What `freeze=` takes: one path, or several."""
TiesLike = str | Iterable[str | Iterable[str]] | None
"""What `tie=` takes: one path, or a list of paths and of tuples of paths."""


def read_paths(names: object, argument: str) -> Paths:
    """Return one path, or several, as a tuple."""
    if names is None or (type(names) is tuple and not names):
        return ()
    found = (names,) if isinstance(names, str) or not isinstance(names, Iterable) else tuple(names)
    if not all(isinstance(name, str) for name in found):
        raise ValueError(f"{argument} is {names!r}, but must name fields, such as 'emission.means[0]'.")
    return found


def read_ties(tie: object) -> Ties:
    """Return `tie=` as a tuple of paths and of groups of paths."""
    if type(tie) is not tuple and (isinstance(tie, str) or not isinstance(tie, Iterable)):
        return read_paths(tie, "tie")
    return tuple(each if isinstance(each, str) else read_paths(each, "tie") for each in tie)


class _Entries:
    """All entries of a model, laid end to end, as they are being frozen and tied."""

    def __init__(self, model: Part, fields: Fields) -> None:
        self.model, self.fields = model, fields
        self.sizes = {path: int(np.prod(field.value.shape)) for path, field in fields.items()}
        self.first = dict(zip(fields, np.cumsum([0, *self.sizes.values()]).tolist(), strict=False))
        self.frozen, self.fixed = np.zeros((2, sum(self.sizes.values())), bool)
        self.edges: list[np.ndarray] = []
        for path, fixed in fixed_entries(model).items():
            if path in fields:
                self.own(self.fixed, path)[...] = fixed

    def own(self, values: np.ndarray, path: str) -> np.ndarray:
        """Return a view of one field's entries."""
        return values[self.first[path] : self.first[path] + self.sizes[path]].reshape(self.fields[path].value.shape)

    def _mirrored(self, path: str, places: np.ndarray) -> np.ndarray:
        """Return the numbers of entries, [2, ...], and of their mirror images in a covariance."""
        numbers = np.arange(self.sizes[path]).reshape(self.fields[path].value.shape)
        is_symmetric = issubclass(self.fields[path].declared.kind.constraint, Covariance)
        return self.first[path] + np.stack([places, numbers.mT.ravel()[places] if is_symmetric else places])

    def freeze(self, name: str) -> None:
        for path, places in entries_named(self.model, self.fields, name, "freeze"):
            self.frozen[self._mirrored(path, places)] = True

    def tie_states(self, path: str, places: np.ndarray, name: str) -> None:
        """Tie those of some entries that differ only in their state."""
        field = self.fields[path]
        axis = field.axes.index("K") if "K" in field.axes else 0
        chosen = np.zeros(self.sizes[path], bool)
        chosen[self._mirrored(path, places) - self.first[path]] = True
        numbers = self.first[path] + np.arange(self.sizes[path]).reshape(field.value.shape)
        chosen, numbers = (
            np.moveaxis(np.atleast_1d(each.reshape(numbers.shape)), axis, 0) for each in (chosen, numbers)
        )
        if len(chosen) > 1 and chosen.sum(0).max() == 1:
            raise ValueError(
                f"tie names {name!r}, which lies in one state. To share an entry between all states, write ':' for the "
                "state. To give some entries one value, list them in a tuple, as in tie=[('a[0]', 'a[1]')]."
            )
        chosen = chosen & ~self.fixed[numbers]
        leaders = np.take_along_axis(numbers, chosen.argmax(0)[None], 0)
        self.edges.append(np.stack(np.broadcast_arrays(numbers, leaders))[:, chosen])

    def tie_group(self, names: Paths) -> None:
        """Tie selections entry by entry, or all the entries of a single one."""
        found = [list(entries_named(self.model, self.fields, name, "tie")) for name in names]
        if len({len(each) for each in found}) != 1 or not found[0]:
            raise ValueError(f"tie groups {names}, but those must each name the same number of fields, and some.")
        for members in zip(*found, strict=True):
            kinds = {self.fields[path].declared.kind.constraint.linked for path, _ in members}
            rows = {issubclass(self.fields[path].declared.kind.constraint, Simplex) for path, _ in members}
            if len(kinds) > 1 or len(rows) > 1:
                raise ValueError(f"tie groups {names}, but those are parameters with different ranges.")
            if len(names) == 1:
                members += ((members[0][0], members[0][1].flat[0]),)
            try:
                places = np.broadcast_arrays(*(places for _, places in members))
            except ValueError:
                shapes = [places.shape for _, places in members]
                raise ValueError(f"tie groups {names}, but their shapes {shapes} do not match.") from None
            first, *others = (self._mirrored(path, own) for (path, _), own in zip(members, places, strict=True))
            self.edges += [np.stack([first.ravel(), other.ravel()]) for other in others]

    def groups(self) -> np.ndarray:
        """Return the lowest number in each entry's group, or `UNTIED`."""
        labels, (left, right) = np.arange(len(self.frozen)), np.concatenate([np.zeros((2, 0), int), *self.edges], 1)
        while np.any(labels[left] != labels[right]):
            lowest = np.minimum(labels[left], labels[right])
            for side in (left, right):
                np.minimum.at(labels, side, lowest)
            labels = labels[labels]
        return np.where(np.bincount(labels)[labels] > 1, labels, UNTIED)


@functools.lru_cache(256)
def _read_patterns(structure: PyTreeDef, shapes: tuple[tuple[int, ...], ...], freeze: Paths, tie: Ties) -> Rules:
    model = jax.tree.unflatten(structure, [np.broadcast_to(np.float32(0), shape) for shape in shapes])
    fields = dict(model.fields())
    own_ties = [path for path, field in fields.items() if field.declared.tied and field.owner.tied]
    if not (tie or own_ties or any(name.endswith("]") for name in freeze)):
        return Rules({}, frozenset(path for name in freeze for path in fields_named(model, fields, name, "freeze")))
    entries = _Entries(model, fields)
    for name in freeze:
        entries.freeze(name)
    for each in (*own_ties, *tie):
        if not isinstance(each, str):
            entries.tie_group(each)
            continue
        for path, places in entries_named(model, fields, each, "tie"):
            entries.tie_states(path, places, each)
    groups = entries.groups()
    # What is tied to an entry that cannot move takes its value, and keeps it.
    sources = entries.frozen | entries.fixed
    frozen = entries.frozen | (np.isin(groups, groups[sources]) & (groups != UNTIED))
    patterns = {
        path: Pattern(*(entries.own(each, path) for each in (frozen, groups, sources & (groups != UNTIED))))
        for path in fields
    }
    whole = frozenset(path for path, each in patterns.items() if np.all(each.frozen | entries.own(entries.fixed, path)))
    used = [
        (path, each)
        for path, each in patterns.items()
        if np.any(each.groups != UNTIED) or (each.frozen.any() and path not in whole)
    ]
    return Rules({}, whole, tuple(used))


def _require_one_value(model: Part, rules: Rules) -> None:
    """Refuse concrete entries that are both frozen and tied, but differ."""
    clashing = [(path, pattern) for path, pattern in rules.patterns if pattern.sources.any()]
    if not clashing or is_traced(model):
        return
    fields = dict(model.fields())
    groups = np.concatenate([pattern.groups[pattern.sources] for _, pattern in clashing])
    values = np.concatenate([np.asarray(fields[path].value)[pattern.sources] for path, pattern in clashing])
    if len(np.unique(np.stack([groups, values]), axis=1).T) > len(np.unique(groups)):
        paths = [path for path, _ in clashing]
        raise ValueError(f"Some entries of {paths} are both tied and frozen, but their values differ.")


def read_rules(model: Part, freeze: object = (), tie: object = (), prior: object = None, usual: str = "") -> Rules:
    """Check what a trainer is to respect against a model."""
    leaves, structure = jax.tree.flatten(model)
    rules = _read_patterns(
        structure, tuple([getattr(leaf, "shape", ()) for leaf in leaves]), read_paths(freeze, "freeze"), read_ties(tie)
    )
    _require_one_value(model, rules)
    return rules if prior is None else rules.replace_unchecked(priors=read_priors(model, prior, usual))
