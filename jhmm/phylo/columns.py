"""The emission whose observation is a column of an alignment."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jhmm.data import arrays
from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission, one_array
from jhmm.numerics import einsum, is_traced, safe_divide
from jhmm.parameters.checks import read_nonnegative, stored
from jhmm.parameters.constraints import Constraint, Positive
from jhmm.parameters.fields import parameter
from jhmm.parameters.maximizing import numerically
from jhmm.parameters.newton import ascend
from jhmm.parameters.part import Part, Problem, Terms
from jhmm.parameters.rules import Rules, whole_field
from jhmm.parameters.tables import log_probabilities
from jhmm.phylo.alignments import GAP, MASKS, Alignment, as_indices, code_violations, require_same_species
from jhmm.phylo.pruning import Process, draw_bases, prune
from jhmm.phylo.rates import GammaRates
from jhmm.phylo.substitution import Substitution, log_transitions
from jhmm.phylo.trees import Tree, require_tree
from jhmm.struct import Struct, static

LENGTHS = "tree.lengths"


class FreeRates(Positive):
    """Rates that keep their mean, as only their products with the branch lengths matter."""

    def value(self, free: Array) -> Array:
        moved = super().value(free)
        return moved * safe_divide(self.current.sum(), moved.sum())

    def count(self, shares: Array) -> Array:
        return shares.sum() - jnp.any(shares > 0)


class _Stretched(Part):
    """A tree whose only parameter is its size."""

    size: Array = parameter("positive", axes="")
    shape: Tree

    def members(self) -> dict[str, Part]:
        return {}

    @property
    def lengths(self) -> Array:
        return self.size * self.shape.lengths

    @property
    def parents(self) -> tuple[int, ...]:
        return self.shape.parents


def _by_branch(matrix: Array, lengths: Array, changes: Array) -> Array:
    """Return the log-probabilities of each branch, [B, 16 K], whose lengths [B, K] change by exp(changes [B, 1])."""
    return jnp.moveaxis(log_transitions(matrix, lengths * jnp.exp(changes)), 2, 0).reshape(len(lengths), -1)


class PatternScores(Struct):
    """The log-likelihood of each distinct column of an alignment."""

    words: Array  # [capacity + 1, W]
    scores: Array  # [capacity + 1, K]
    names: tuple[str, ...] = static()

    def serves(self, x: object) -> bool:
        """Return whether rows are of the kind of alignment that it was made for."""
        return isinstance(x, Alignment) and (x.names, x.capacity + 1) == (self.names, len(self.words))

    def of(self, x: Alignment) -> Array:
        """Return each row's scores, [n, K], or NaN for a row from an alignment that numbers its patterns otherwise."""
        numbers, size = as_indices(x.values, x.capacity), len(self.scores)
        # The derivative adds rows up one by one, so copies of the table limit its rounding.
        copies = 1 + len(x) // max(size, 256)
        scores = jnp.tile(self.scores, (copies, 1))[numbers + size * (jnp.arange(len(x), dtype=jnp.int32) % copies)]
        return scores + jnp.where((self.words[numbers] == x.words()).all(1, keepdims=True), 0, jnp.nan)


class Columns(Emission):
    """An emission whose observation is an alignment column that evolved on `tree` under `substitution`.

    In state k, every branch length is multiplied by `rates[k]`. The data are an `Alignment`, or codes [T, N] with the
    species in the order of `tree.names`.

    `rates` is an array [K] or a `GammaRates`. The likelihood depends only on the products of rates and branch lengths,
    so when both an array of rates and the lengths are trained, the mean rate is held fixed.

    >>> import jhmm
    >>> from jhmm import phylo
    >>> columns = phylo.Columns(phylo.Tree(["cat", "dog"], [2, 2]), phylo.JC69(), [0.1, 1.0])
    >>> scores = columns.log_prob(phylo.Alignment.from_sequences({"cat": "AA", "dog": "AG"}))
    >>> scores.argmax(1).tolist()
    [0, 1]
    """

    tree: Tree
    substitution: Substitution
    rates: Array | GammaRates = parameter("nonnegative", axes="K")
    is_discrete = True
    closed_form = {"tree": whole_field, "substitution": whole_field, "rates": whole_field}

    def __init__(self, tree: Tree, substitution: Substitution, rates: Any = (1.0,)) -> None:
        require_tree(tree)
        if not isinstance(substitution, Substitution):
            raise ValueError(f"substitution is {substitution!r}, but must be an instance such as phylo.JC69().")
        rates = rates if isinstance(rates, GammaRates) else stored(read_nonnegative(rates, "rates", "K"))
        self._assign(tree=tree, substitution=substitution, rates=rates)

    @property
    def num_states(self) -> int:
        return self.rates.num_classes if isinstance(self.rates, GammaRates) else self.rates.shape[-1]

    @property
    def event_shape(self) -> tuple[int, ...]:
        return (len(self.tree.names),)

    @property
    def state_rates(self) -> Array:
        """The rate of each state as an array, [K], whether `rates` is an array or a `GammaRates`."""
        return self.rates.values if isinstance(self.rates, GammaRates) else self.rates

    def process(self) -> Process:
        """Return the log-probabilities of the root's base and of each branch's substitutions, for pruning."""
        log_moves = log_transitions(self.substitution.matrix, self.tree.lengths[:, None] * self.state_rates[None])
        return Process(log_probabilities(self.substitution.as_gtr().frequencies), log_moves, self.tree.parents)

    def read(self, steps: Steps) -> Any:
        x = steps.observations
        if isinstance(x, arrays.Columns):
            require_same_species(x.names, self.tree.names)
        if isinstance(x, Alignment):
            return x
        x, size = one_array(steps, type(self), self.tree.names), len(self.tree.names)
        if len(x) and x.shape[1:] != (size,):
            raise ValueError(
                f"data has shape {x.shape}, but must be an alignment, or codes [T, {size}] with a row for each of its "
                "columns and the species in the order of tree.names. For many alignments, pass a list."
            )
        return x.reshape(len(x), size)

    def check(self, steps: Steps, place: arrays.Place) -> None:
        x = self.read(steps)
        if not is_traced(x) and not isinstance(x, Alignment):
            for cause, bad in self.violations(x).items():
                arrays.refuse(bad, x, "observations", cause, place)

    def violations(self, x: Any) -> dict[str, Any]:
        return code_violations(x)

    def invalid(self, x: Any) -> Array:
        return (x.values < 0) | (x.values >= x.capacity) if isinstance(x, Alignment) else super().invalid(x)

    def observed(self, x: Any) -> Array:
        return super().observed(x.values if isinstance(x, Alignment) else x)

    def masks(self, x: Any) -> Array:
        """Return the set of bases that each code allows, as a bit mask, [n, N]."""
        codes = x.unpack(x.words(), self.tree.names) if isinstance(x, Alignment) else as_indices(x, GAP)
        return jnp.asarray(MASKS)[codes]

    def _pattern_words(self, x: Alignment) -> Array:
        return x.pattern_words()

    def _score_patterns(self, process: Process, x: Alignment) -> PatternScores:
        words = self._pattern_words(x)
        return PatternScores(words, prune(process, jnp.asarray(MASKS)[x.unpack(words, self.tree.names)]), x.names)

    def _score(self, process: Process, x: Any) -> Array:
        return self._score_patterns(process, x).of(x) if _repeats(x) else prune(process, self.masks(x))

    def log_density(self, x: Any) -> Array:
        return self._score(self.process(), x)

    def for_data(self, steps: Steps) -> Any:
        x, process = steps.observations, self.process()
        table = self._score_patterns(process, x) if _repeats(x) else None
        return Prepared.unchecked(
            tree=self.tree, substitution=self.substitution, rates=self.rates, ready=process, table=table
        )

    def statistics(self, x: Any, weights: Array) -> tuple[Array, Array]:
        """Return the expected counts of bases at the root, [4], and of pairs at each branch's ends, [4, 4, B, K]."""
        (counts,) = jax.vjp(lambda process: self._score(process, x), self.process())[1](weights)
        return counts.log_root, counts.log_moves

    def own_constraints(self, rules: Rules) -> dict[str, Constraint]:
        found = super().own_constraints(rules)
        scale_is_free = all(rules.movable(path) is True and path not in rules.priors for path in (LENGTHS, "rates"))
        return {"rates": FreeRates(found["rates"].current)} if found and scale_is_free else found

    def problems(self, statistics: tuple[Array, Array]) -> dict[str, Problem]:
        return {"": Problem(self, statistics)}

    def objective(self, statistics: tuple[Array, Array]) -> Terms:
        process = self.process()
        return Terms.together(map(Terms, statistics, (process.log_root, process.log_moves)))

    def update(self, statistics: tuple[Array, Array], rules: Rules) -> Self:
        """Fit the parameters that all branches share, then each length separately, at a cost linear in the branches."""
        if LENGTHS in rules.frozen:
            return numerically(self, statistics, rules)
        shared = {path for path, field in self.fields() if path != LENGTHS and field.value.size > (path == "rates")}
        best = self
        if shared - rules.frozen:  # the tree's size moves with the rest
            held = rules.holding([] if "rates" in shared else ["rates"])
            stretched = self.replace_unchecked(tree=_Stretched.unchecked(size=jnp.ones(()), shape=self.tree))
            found = numerically(stretched, statistics, held)
            best = found.replace_unchecked(tree=self.tree.replace_unchecked(lengths=found.tree.lengths))
        return best.with_fields({LENGTHS: best._best_lengths(statistics[1])})

    def _best_lengths(self, moves: Array) -> Array:
        lengths = self.tree.lengths
        values = Partial(_by_branch, self.substitution.matrix, lengths[:, None] * self.state_rates[None])
        weights = jnp.moveaxis(moves, 2, 0).reshape(len(lengths), -1)
        return lengths * jnp.exp(ascend(values, None, weights, 1, rough=False)[:, 0])

    def sample(self, key: Array, states: Array, covariates: Any = None) -> Array:
        return draw_bases(key, self.process(), states)[:, : len(self.tree.names)].astype(jnp.int32)

    def mean(self) -> Array:
        code = einsum("v,v->", self.substitution.as_gtr().frequencies, jnp.arange(4.0))
        return jnp.full((self.num_states, *self.event_shape), code)

    def levels(self, x: Any) -> Array:
        return self.state_rates[:, None]

    def start(self, key: Array, x: Any, weights: Array) -> Self:
        return self

    def coordinates(self, key: Array, x: Any) -> Array:
        masks = self.masks(x)
        variety = sum(jnp.any(masks == 1 << base, 1).astype(float) for base in range(4))
        return jnp.where(self.observed(x), variety, jnp.nan)[:, None]

    def permute(self, order: Array) -> Self:
        return self.replace_unchecked(rates=self.state_rates[order])


class Prepared(Columns):
    """`Columns` with the work done that all rows share: the transition matrices, and an alignment's patterns."""

    ready: Process = dataclasses.field(kw_only=True)
    table: PatternScores | None = dataclasses.field(default=None, kw_only=True)

    def process(self) -> Process:
        return self.ready

    def _pattern_words(self, x: Alignment) -> Array:
        return self.table.words if self.table is not None and self.table.serves(x) else x.pattern_words()

    def log_density(self, x: Any) -> Array:
        return self.table.of(x) if self.table is not None and self.table.serves(x) else super().log_density(x)


def _repeats(x: Any) -> bool:
    """Return whether scoring the patterns is less work than scoring the rows."""
    return isinstance(x, Alignment) and x.capacity < x.values.size
