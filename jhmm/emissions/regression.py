"""Covariates on any field of any family."""

import dataclasses
import functools
import operator
from collections.abc import Iterable, Mapping
from typing import Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jhmm.data.arrays import Place
from jhmm.data.containers import Steps
from jhmm.data.covariates import read_names
from jhmm.data.factors import Factors, GivenFactors, expand, read_factors
from jhmm.data.levels import Levels
from jhmm.emissions.base import Emission, any_by_row, blurred
from jhmm.emissions.forms import Form, Generalized, Regressed, form_of
from jhmm.emissions.glm import regression_coordinates
from jhmm.emissions.independent import as_spec, require_emission
from jhmm.emissions.predictive import components_of
from jhmm.emissions.tails import exact, tails_by_row
from jhmm.emissions.walking import innermost
from jhmm.emissions.wrapper import Wrapper
from jhmm.engine import compiled
from jhmm.parameters.checks import read_real, require
from jhmm.parameters.constraints import Constraint, Scaling
from jhmm.parameters.field_weights import FieldWeights
from jhmm.parameters.maximizing import numerically
from jhmm.parameters.part import Field, Part, Problem, Spec, Terms, did_you_mean, under_path
from jhmm.parameters.reading import read_rules
from jhmm.parameters.rules import Rules, by_newton
from jhmm.parameters.space import conformed
from jhmm.struct import Tree, describe, static
from jhmm.summaries import Rows

Names = str | Iterable[str] | None
"""The covariates of one field: one name, several, or None for all by position."""

ByField = tuple[tuple[str, tuple[str, ...] | None], ...]


@dataclasses.dataclass(frozen=True)
class _Regressing(Spec):
    """The family inside a `Regression.spec`, with the covariates of its fields."""

    columns: Mapping[str, tuple[str, ...] | None]


def _field_at(base: Emission, path: str, argument: str) -> Field:
    if path not in (fields := dict(base.fields())):
        raise ValueError(
            f"{argument} names {path!r}, which is no field of {type(base).__name__}; choose from {list(fields)}."
            + did_you_mean(str(path), fields)
        )
    return fields[path]


def _is_tied(field: Field) -> bool:
    return field.declared.tied and vars(field.owner)["tied"]


def _require_steps_apart(base: Emission) -> None:
    """Refuse a family whose parameters at one step cannot be set apart from those at the others."""
    for path, part in base.walk():
        if hasattr(part, "run_length") or hasattr(part, "for_data"):
            raise ValueError(
                f"base has a {type(part).__name__}, whose parameters serve several steps at once, so they cannot "
                "follow one step's covariates. For earlier values with inputs, use Regression on an Autoregression."
            )
        if path and hasattr(part, "as_lags"):
            raise ValueError(f"base has a {type(part).__name__} at {path!r}; put the Regression around that alone.")


def _columns_by_field(columns: Mapping[str, Names] | ByField | Names, paths: Iterable[str]) -> dict[str, Names]:
    is_pairs = isinstance(columns, tuple) and all(isinstance(each, tuple) for each in columns)
    if not (is_pairs or isinstance(columns, Mapping)):
        return dict.fromkeys(paths, read_names(columns, None, "columns"))
    found = dict(cast(ByField, columns))
    if found.keys() != set(paths):
        raise ValueError(f"columns has the fields {list(found)}, but weights has {list(paths)}; give both the same.")
    return dict(found)


def _own_factors(factors: Factors | None, columns: tuple[str, ...] | None) -> Factors | None:
    """Return the factors that are among some columns, by their own names or those of their indicators."""
    own = (each for each in factors or () if columns is None or {each[0], *expand(each[:1], (each,))} & set(columns))
    return tuple(own) or None


@functools.partial(compiled, runs=1)
def _values(regression: "Regression", inputs: dict[str, Array]) -> dict[str, Array]:
    return {path: jnp.moveaxis(values, -1, 0) for path, values in regression.form.values(inputs).items()}


class Regression(Wrapper):
    """Any family, with parameters that depend on covariates.

        link(field at step t) = link(field of `base`) + weights @ covariates_t

    The link is the logarithm for a positive field, the logit for a probability, and the identity for a real field. For
    a row of probabilities, it is the logits against the first outcome, whose own weights are not trained. In `fit`,
    pass `Regression.spec(Gamma, means=["temp"], shapes=["temp", "site"])`.

    Args:
        base: The family when all covariates are 0.
        weights: A dict by field. Each array has that field's shape, and a last axis for its P covariates.
        columns: The names of the covariates to take from a dict or a table: one list for all fields, or a dict by
            field. Without it, every field reads all covariates by position. Trainers fill it in.
        factors: The levels of each text or categorical covariate, by its name. Trainers fill it in.

    >>> import jhmm
    >>> counts = jhmm.emissions.Regression(jhmm.emissions.Poisson([1, 5]), {"rates": [[0.6931], [0]]}, "temp")
    >>> [round(rate) for rate in counts.at({"temp": 3}).rates.tolist()]
    [8, 5]
    """

    base: Emission
    weights: dict[str, Array]
    columns: ByField | None = static(default=None)
    factors: Factors | None = static(default=None)

    wrapped = "base"
    options = ("family",)
    closed_form = {"base": by_newton, "weights": by_newton}

    def __init__(
        self,
        base: Emission,
        weights: Mapping[str, ArrayLike],
        columns: Mapping[str, Names] | ByField | Names = None,
        factors: GivenFactors = None,
    ) -> None:
        _require_steps_apart(require_emission(base, "base"))
        if not isinstance(weights, Mapping) or not weights:
            example = f"{{{next(base.fields())[0]!r}: an array}}"
            raise ValueError(f"weights is {weights!r:.60}, but must be a dict by field, such as {example}.")
        names, known, parts = _columns_by_field(columns, weights), read_factors(factors), {}
        for path in sorted(weights):
            field, name = _field_at(base, path, "weights"), f"weights[{path!r}]"
            values = read_real(weights[path], name, None)
            if values.shape[:-1] != field.value.shape or not values.size or not values.ndim:
                raise ValueError(
                    f"{name} has shape {values.shape}, but must be that of base.{path}, {field.value.shape}, with a "
                    "last axis of covariates."
                )
            if _is_tied(field):
                values = require(values, values == values[:1], name, "but with tied=True every state has the same")
            own = read_names(names[path], None, f"columns[{path!r}]")
            parts[path] = FieldWeights(values, path, field.declared, _is_tied(field), own, _own_factors(known, own))
        self._assign(base=base, **self._from_parts(parts))
        if unused := [name for name, _ in known or () if name not in dict(self.factors or ())]:
            raise ValueError(f"factors has {unused[0]!r}, but columns lacks it.")

    @staticmethod
    def _from_parts(parts: Mapping[str, FieldWeights]) -> dict[str, object]:
        columns = tuple((path, each.columns) for path, each in parts.items())
        factors = dict(factor for each in parts.values() for factor in each.design.factors or ())
        return {
            "weights": {path: each.weights for path, each in parts.items()},
            "columns": columns if any(names for _, names in columns) else None,
            "factors": tuple(factors.items()) or None,
        }

    @classmethod
    def spec(cls, family: object = None, **fields: Names) -> Spec:
        """Describe a regression for `fit`, as in `Regression.spec(Gamma, means=["temp"])`.

        Each keyword is a field of the family, with the names of its covariates, or None for all of them by position.
        The family's own options, such as `order=`, are keywords too.
        """
        if family is None:
            raise ValueError("Regression needs a family and its fields, as in Regression.spec(Gamma, means=['temp']).")
        inner = as_spec(family)
        own = {name: fields.pop(name) for name in inner.known_options() & fields.keys()}
        columns = {path: read_names(names, None, path) for path, names in fields.items()}
        if not columns or () in columns.values():
            raise ValueError(
                f"Regression.spec has the fields {columns}, but needs some, each with covariates, as in "
                "Regression.spec(Gamma, means=['temp'])."
            )
        return Spec(cls, {"family": _Regressing(inner.family, {**inner.options, **own}, columns)})

    @classmethod
    def template(cls, steps: Steps, num_states: int, family: _Regressing | None = None, **options: object) -> Self:
        assert family is not None
        base = family.template(steps, num_states, **options)
        weights, columns, factors = {}, {}, dict[str, Levels]()
        for path, names in family.columns.items():
            design, size = FieldWeights.choose_columns(steps, names)
            weights[path] = np.zeros((*_field_at(base, path, "Regression.spec").value.shape, size))
            columns[path], factors = design.columns, factors | dict(design.factors or ())
        return cls(base, weights, columns, factors)

    @property
    def num_states(self) -> int:
        return self.base.num_states

    def __repr__(self) -> str:
        names = {name: value for name in ("columns", "factors") if (value := getattr(self, name))}
        weights = {f"weights[{path!r}]": values for path, values in self.weights.items()}
        return describe("Regression", {"base": self.base} | weights | names)

    def _parts(self) -> dict[str, FieldWeights]:
        fields, columns = dict(self.base.fields()), dict(self.columns or ())
        return {
            path: FieldWeights.unchecked(
                weights=self.weights[path],
                path=path,
                target=fields[path].declared,
                tied=_is_tied(fields[path]),
                columns=columns.get(path),
                factors=_own_factors(self.factors, columns.get(path)),
            )
            for path in sorted(self.weights)
        }

    @property
    def form(self) -> Form:
        """The quickest way to compute this regression: as a GLM, by least squares or row by row."""
        return form_of(self.base, self._parts())

    def members(self) -> dict[str, Part]:
        return {"base": self.base, **under_path("weights", self._parts())}

    def with_members(self, members: Mapping[str, Part]) -> Self:
        parts = {path: cast(FieldWeights, members.get(f"weights.{path}", own)) for path, own in self._parts().items()}
        return self.replace_unchecked(base=members.get("base", self.base), **self._from_parts(parts))

    def constraints(self, rules: Rules) -> dict[str, Constraint]:
        of_base = self.base.constraints(rules.of("base"))
        slopes = {path: each.slopes(of_base[path]) for path, each in self._parts().items()}
        return under_path("base", of_base) | under_path("weights", slopes)

    def permute(self, order: Array) -> Self:
        def permuted(path: str, weights: Array) -> Array:  # only the family knows where a field has its states
            return dict(self.base.with_fields({path: weights}).permute(order).fields())[path].value

        weights = {
            path: jax.vmap(functools.partial(permuted, path), -1, -1)(each) for path, each in self.weights.items()
        }
        return self.replace_unchecked(base=self.base.permute(order), weights=weights)

    def at(self, covariates: Tree) -> Emission:
        """Return the base family at one row of covariates. For T rows, each field has a leading axis [T]."""
        parts = self._parts()
        rows = {path: each.read_rows(covariates) for path, each in parts.items()}
        values = _values(self, {path: inputs for path, (inputs, _) in rows.items()})
        stacked = jax.vmap(self.base.with_fields)(values)
        return jax.tree.map(operator.itemgetter(0), stacked) if all(single for _, single in rows.values()) else stacked

    def _inputs(self, covariates: Tree) -> dict[str, Array]:
        return {path: each.select(covariates) for path, each in self._parts().items()}

    def read(self, steps: Steps) -> Regressed:
        return Regressed(self.base.read(steps), self._inputs(steps.covariates))

    def inner_rows(self, x: Regressed) -> Tree:
        return x.y

    def check(self, steps: Steps, place: Place) -> None:
        self.base.check(steps, place)
        for part in self._parts().values():
            part.check_covariates(steps, place)

    def invalid(self, x: Regressed) -> Array:
        return self.base.invalid(x.y) | any_by_row(*(~jnp.isfinite(each) for each in x.inputs.values()))

    def observed(self, x: Regressed) -> Array:
        return self.base.observed(x.y)

    def log_density(self, x: Regressed) -> Array:
        return self.form.log_density(x)

    def problems(self, statistics: Rows) -> dict[str, Problem]:
        return {"": Problem(self, statistics)}

    def objective(self, statistics: Rows) -> Terms:
        mass = statistics.weights.sum(1) * self.observed(statistics.x)
        scalings = {path: Scaling.of(inputs, mass) for path, inputs in statistics.x.inputs.items()}
        return self.form.objective(statistics)._replace(scalings=under_path("weights", scalings))

    def update(self, statistics: Rows, rules: Rules) -> Self:
        """Take Newton steps in the fields that have no closed form, and then solve for the others."""
        moved = numerically(self, statistics, rules.holding(self.form.solves(rules)))
        return moved.with_fields(moved.form.solved(statistics, rules))

    def collapsed(self, statistics: Rows, rules: Rules, x: Tree) -> Array:
        return self.form.collapsed(statistics, rules)

    def as_glm(self, statistics: Rows, rules: Rules) -> tuple[Part, Rows, Rules] | None:
        """Return the part that can tell whether the weights run to infinity, if any, with its statistics and rules."""
        if not isinstance(form := self.form, Generalized):
            return None
        return *form.glm(statistics), rules.renamed({f"weights.{path}": "weights" for path in self.weights})

    def coordinates(self, key: Array, x: Regressed) -> Array:
        return regression_coordinates(
            self.base.coordinates(key, x.y), max(x.inputs.values(), key=lambda each: each.shape[1])
        )

    def start(self, key: Array, x: Regressed, weights: Array) -> Self:
        zeros = jax.tree.map(jnp.zeros_like, self.weights)
        flat, rules = self.replace_unchecked(base=self.base.start(key, x.y, weights), weights=zeros), read_rules(self)
        return conformed(flat, rules).update(Rows(x, blurred(weights, 0.1 if self.is_discrete else 0.01)), rules)

    def levels(self, x: Regressed) -> Array:
        return self.form.typical(x).levels(x.y)

    def sample(self, key: Array, states: Array, covariates: Tree = None) -> Tree:
        inputs, states = self._inputs(covariates), jnp.asarray(states)
        if not hasattr(innermost(self.base), "as_lags"):
            rows = jax.random.split(key, len(states)), states, covariates
            return self.form.by_row(lambda family, keys, *own: family.sample(keys[0], *own), inputs, *rows)
        # A draw depends on the ones before, so each step becomes a state of one family.
        steps = jnp.arange(len(states))
        values = {path: each[states, ..., steps] for path, each in self.form.values(inputs).items()}
        return self.base.permute(states).with_fields(values).sample(key, steps, covariates)

    def at_step(self, covariates: Tree) -> Tree:
        values = self.form.values(self._inputs(covariates))
        return components_of(self.base.with_fields({path: each[..., 0] for path, each in values.items()}), covariates)

    def tails(self, x: Regressed) -> Tree:
        with jax.enable_x64():
            values = exact(_values(self, x.inputs))
        return tails_by_row(self.base, values, x.y)
