"""Read `prior=`, and put each prior on the fields that take it."""

from collections.abc import Iterator, Mapping
from typing import Protocol, TypeAlias, runtime_checkable

import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from jhmm.parameters.checks import read_nonnegative
from jhmm.parameters.constraints import Probability, Real
from jhmm.parameters.part import Field, Part, by_name
from jhmm.parameters.paths import Fields, fields_named
from jhmm.parameters.priors import Dirichlet, Normal, Prior, PseudoCounts
from jhmm.parameters.rules import joined

PriorLike: TypeAlias = Prior | ArrayLike | Mapping | tuple | None
"""What `prior=` takes: a prior, pseudo-counts, or a dict of those by path, which may nest as the parts do."""


@runtime_checkable
class CanStay(Protocol):
    """A table of transitions, some of whose entries stay in their state."""

    def table(self) -> Array:
        """Return its probabilities."""

    def moves(self) -> Array:
        """Return by how many states each entry moves."""


def _split_priors(prior: object, path: str, name: str) -> Iterator[tuple[str, str, object]]:
    """Yield each prior in nested dicts and tuples, with its path and its name in errors."""
    if not isinstance(prior, Mapping | tuple):
        yield from [] if prior is None else [(path, name, prior)]
        return
    for key, value in by_name(prior).items():
        yield from _split_priors(value, joined(path, key), f"{name}[{key!r}]")


def _as_prior(prior: object, name: str) -> Prior:
    if isinstance(prior, type):
        raise ValueError(f"{name} is the class {prior.__name__}, but must be an instance, with its numbers.")
    return prior if isinstance(prior, Prior) else PseudoCounts(read_nonnegative(prior, name, None))


def _kind_of(prior: Prior) -> type[Prior]:
    """Return the class that a field declares if it takes this prior."""
    return PseudoCounts if isinstance(prior, Dirichlet) else type(prior)


def takes_pseudo_counts(model: Part) -> bool:
    """Return whether a bare number is a prior for any of its fields."""
    return any(field.declared.kind.prior is PseudoCounts for _, field in model.fields())


def conjugate_fields(field: Field) -> list[str]:
    """Return the names of the fields that share a conjugate prior with one, in their order."""
    kind = field.declared.kind.prior
    if kind is PseudoCounts or len(field.owner.declared) == 1:
        return [field.name]
    return [name for name, each in field.owner.declared.items() if each.kind.prior is kind]


def _attach(prior: Prior, name: str, fields: Fields, is_field: bool) -> Iterator[tuple[str, Prior]]:
    """Yield those of some fields that take a prior, each with the prior in its shape."""
    for path, field in fields.items():
        shape, constraint = field.value.shape, field.declared.kind.constraint
        if isinstance(prior, Normal):
            if is_field or issubclass(constraint, Real):
                yield path, prior.fitted_to(name, shape)
        elif _kind_of(prior) is field.declared.kind.prior:
            names = conjugate_fields(field)
            kinds = [field.owner.declared[each].name for each in names]
            if constraint is Probability:
                yield path, prior.fitted_to(name, (*shape, 2))
            elif field.name == names[-1] and ("scale" in kinds) == ("location" in kinds) and kinds.count("scale") < 2:
                yield path, prior.fitted_to(name, *(getattr(field.owner, each).shape for each in names))


def _with_stickiness(attached: dict[str, Prior], name: str, fields: Fields) -> dict[str, Prior]:
    """Add any stickiness to the entries that stay in a state."""
    sticky = {path: own for path, own in attached.items() if isinstance(own, Dirichlet) and own.stickiness is not None}
    found, owners = dict(attached), {path: fields[path].owner for path in sticky}
    if sticky and not any(isinstance(owner, CanStay) for owner in owners.values()):
        raise ValueError(
            f"{name} has a stickiness, but {list(sticky)} is no table from jhmm.transitions. Give it concentrations "
            "alone, in an array with larger values where you want them."
        )
    for path, prior in sticky.items():
        owner, field = owners[path], fields[path]
        found[path] = prior.replace_unchecked(stickiness=None)
        if isinstance(owner, CanStay):
            shape = (2,) if field.declared.kind.constraint is Probability else field.value.shape
            found[path] = prior.staying_at(jnp.broadcast_to(owner.moves() == 0, owner.table().shape).reshape(shape))
    return found


def place_priors(model: Part, prior: object, usual: str = "") -> dict[str, Prior]:
    """Return each prior by the path of its field. One that is given for a whole model goes on the part `usual`."""
    fields, found = dict(model.fields()), dict[str, Prior]()
    for path, name, given in sorted(_split_priors(prior, "", "prior"), key=lambda each: len(each[0])):
        own = _as_prior(given, name)
        path = path or ("" if _kind_of(own) is PseudoCounts else usual)
        if path not in fields and path.endswith("]"):
            raise ValueError(f"{name} has an index. Give the prior arrays instead, with a scale of inf for no prior.")
        covered = {each: fields[each] for each in (fields_named(model, fields, path, "prior") if path else fields)}
        attached = dict(_attach(own, name, covered, path in fields or len(covered) == 1))
        if not attached:
            kinds = {field.declared.kind.prior for field in covered.values()}
            names = ["a number" if kind is PseudoCounts else f"a jhmm.priors.{kind.__name__}" for kind in kinds if kind]
            takes = " or ".join([*sorted(names), f"a jhmm.priors.Normal by its path, among {list(covered)}"])
            whose = type(next(iter(covered.values())).owner if covered and path else model).__name__
            what = "a number" if isinstance(own, PseudoCounts) else f"a {type(own).__name__}"
            raise ValueError(f"{name} is {what}, but {whose} takes {takes if covered else 'no prior'}.")
        if clash := [each for each in attached if each in found and _kind_of(found[each]) is not _kind_of(own)]:
            raise ValueError(f"{name} is a second prior on {clash[0]!r}; give each field one.")
        found |= _with_stickiness(attached, name, fields)
    return found


def read_priors(model: Part, prior: object, usual: str = "") -> dict[str, Prior]:
    """As `place_priors`, for a trainer that finds the posterior's maximum."""
    return {path: each.for_maximum() for path, each in place_priors(model, prior, usual).items()}
