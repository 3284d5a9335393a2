"""Moves in continuous time, seen at irregular steps."""

from collections.abc import Callable, Iterable
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jhmm.chain.expectations import Expected
from jhmm.chain.exponential import Generator, exponential, log_exponential, product
from jhmm.chain.operators import Varying
from jhmm.chain.semirings import LINEAR, LOG, Semiring
from jhmm.data.arrays import Place
from jhmm.data.containers import Steps
from jhmm.data.factors import Design, GivenFactors
from jhmm.data.frames import Native
from jhmm.data.times import between
from jhmm.numerics import einsum, is_traced, namespace, safe_divide, safe_log
from jhmm.parameters.checks import read_nonnegative, read_real, require, stored
from jhmm.parameters.constraints import Constraint, Pairing, Positive, Slopes
from jhmm.parameters.fields import parameter
from jhmm.parameters.linear import Sloped
from jhmm.parameters.maximizing import numerically
from jhmm.parameters.part import Part, Terms
from jhmm.parameters.priors import Gamma, Normal
from jhmm.parameters.rules import Rules, by_newton
from jhmm.struct import Tree, static
from jhmm.summaries import Rows
from jhmm.transitions.base import Transition, by_column, require_covariates
from jhmm.transitions.generators import generators_of, matrices_over, read_exact, read_rates
from jhmm.transitions.jumps import Jumps
from jhmm.transitions.long_run import stationary_of_each

P = TypeVar("P", bound=Part)

NEEDS_TIMES = "{} is Continuous, so it needs the time of each step, but there are none; pass them with times=."


class _Flow(Varying):
    """Matrices that are computed as probabilities, so that a pass in plain probabilities need not take logarithms."""

    direct: Callable[[Tree], Array]  # exp(change), as a `jax.tree_util.Partial`

    @property
    def width(self) -> int:
        return 2 * super().width  # a matrix and its square

    def probabilities(self, inputs: Tree) -> Array:
        return self.direct(inputs)


class Continuous(Sloped, Transition):
    """Transitions in continuous time: the state may change at any moment, and is seen at the `times=` of the data.

    Over an interval of length t, the transition matrix is exp(Q t). Off its diagonal, the generator Q is

        Q[i, j] = rates[i, j] exp(weights[i, j] . x)        for the covariates x at the start of the interval

    To learn one in `fit`, pass `transition=Continuous`, or `Continuous.spec(allowed=, exact=, columns=)`. There
    `allowed`, [K, K], marks the moves that can happen, and only the covariates named in `columns` act on the rates.

    Args:
        rates: The intensity of each move per unit of time, [K, K]. A 0 forbids its move. The diagonal must be 0, or
            minus the sum of the rest of its row.
        weights: The effects of P covariates on the logarithms of the rates, [K, K, P].
        columns: The names of those covariates in a dict or a table.
        exact: Absorbing states whose time of entry is known exactly, as that of death is. Entering such a state d
            from i has the density `sum_k exp(Q t)[i, k] Q[k, d]`.
        factors: The levels of each text or categorical covariate, by name. The first level is the reference.

    >>> import jhmm
    >>> illness = jhmm.transitions.Continuous([[0, 0.5], [0, 0]])
    >>> model = jhmm.HMM([1, 0], illness, jhmm.emissions.Categorical([[1, 0], [0, 1]]))
    >>> print(f"{jhmm.log_likelihood(model, jhmm.sequence([0, 0, 0], times=[0, 1.5, 7])):.3f}")
    -3.500
    """

    rates: Array = parameter("nonnegative", axes="K K", prior=Gamma)
    weights: Array = parameter("real", 0, axes="K K P", default=None)
    columns: tuple[str, ...] | None = static(default=None)
    exact: tuple[int, ...] = static(default=())
    factors: GivenFactors = static(default=None)
    options = ("allowed", "columns", "exact")
    closed_form = {"rates": by_newton, "weights": by_newton}
    is_simple = False

    def __init__(
        self,
        rates: Native,
        weights: Native = None,
        columns: str | Iterable[str] | None = None,
        exact: int | Iterable[int] = (),
        factors: GivenFactors = None,
    ) -> None:
        rates = read_rates(rates)
        exact = read_exact(exact, len(rates))
        cause = "but a state in exact is never left, so its row must be 0"
        rates = require(rates, (rates == 0) | ~np.isin(np.arange(len(rates)), exact)[:, None], "rates", cause)
        self._assign(rates=stored(rates), weights=weights, columns=columns, exact=exact, factors=factors)
        if weights is not None:
            self.__post_init__()
        elif columns is not None or factors is not None:
            raise ValueError("columns names covariates, but there are no weights; pass weights=np.zeros((K, K, P)).")

    @classmethod
    def template(  # type: ignore[override]
        cls,
        steps: Steps,
        num_states: int,
        columns: str | Iterable[str] | None = None,
        allowed: Native = None,
        exact: int | Iterable[int] = (),
    ) -> Self:
        """Return placeholder rates at which a state lasts for about two of the data's intervals."""
        if steps.times is None:
            raise ValueError(NEEDS_TIMES.format("transition"))
        exact, xp = read_exact(exact, num_states), namespace(steps.times)
        moves = ~np.eye(num_states, dtype=bool)
        if allowed is None:
            moves &= ~np.isin(np.arange(num_states), exact)[:, None]
        elif (allowed := read_real(allowed, "allowed", "K, K")).shape == moves.shape:
            moves &= allowed != 0
        else:
            raise ValueError(f"allowed has shape {allowed.shape}, but there are {num_states} states.")
        gaps = between(steps.times[:-1], steps.times[1:])  # which is NaN where most sequences begin
        usual = xp.exp(xp.nansum(xp.log(gaps)) / xp.maximum((gaps > 0).sum(), 1))
        rates = moves / np.maximum(moves.sum(1, keepdims=True), 1) / (2 * usual)
        if columns is None:
            return cls(rates, exact=exact)
        design, size = cls.choose_columns(steps, columns)
        return cls(rates, np.zeros((*moves.shape, size)), design.columns, exact, design.factors)

    @property
    def reads_covariates(self) -> bool:
        return self.weights is not None

    @property
    def design(self) -> Design | None:  # type: ignore[override]
        return super().design if self.reads_covariates else None

    @property
    def exchangeable(self) -> bool:  # type: ignore[override]
        """Whether it is known to allow every move."""
        size = self.num_states
        return not (self.exact or is_traced(self.rates)) and np.count_nonzero(np.asarray(self.rates)) == size**2 - size

    @property
    def pairing(self) -> Pairing:
        return Pairing(intercepts="rates")

    @property
    def generator(self) -> Array:
        """Q where any covariates are 0, [K, K]. Its rows sum to 0."""
        return generators_of(self.rates)

    def generator_at(self, covariates: Native) -> Array:
        """Return Q at covariates [T, P], as [T, K, K], or at one row [P], as [K, K].

        >>> import jhmm, numpy as np
        >>> moves = jhmm.transitions.Continuous([[0, 1], [2, 0]], np.full((2, 2, 1), np.log(2)), columns=["dose"])
        >>> moves.generator_at({"dose": 1}).round(3).tolist()
        [[-2.0, 2.0], [4.0, -4.0]]
        """
        if not self.reads_covariates:
            return self.generator
        rows, single = self.read_rows(require_covariates(covariates))
        generators = generators_of(jnp.moveaxis(self._rates_at(rows), -1, 0))
        return generators[0] if single else generators

    def matrix_over(self, elapsed: ArrayLike, covariates: Native = None) -> Array:
        """Return exp(Q t), [..., K, K]: the probability of each state a time `elapsed`, [...], after each other.

        Covariates are held at one row [P], or at rows [T, P] that pair with the times, or else at 0.

        >>> import jhmm
        >>> print(f"{jhmm.transitions.Continuous([[0, 0.5], [0, 0]]).matrix_over(2)[0, 0]:.4f}")
        0.3679
        """
        elapsed = stored(read_nonnegative(elapsed, "elapsed", None))
        generators = self.generator if covariates is None else self.generator_at(covariates)
        if generators.ndim > 2 and elapsed.shape not in ((), generators.shape[:1]):
            raise ValueError(f"elapsed has shape {elapsed.shape}, but covariates has {len(generators)} rows.")
        return matrices_over(generators, elapsed)

    def as_matrix(self, covariates: Tree = None) -> Array:
        """Return the probabilities of moving over one unit of time."""
        return self.matrix_over(1, require_covariates(covariates) if self.reads_covariates else None)

    def dwell_times(self, covariates: Tree) -> Array:
        return 1 / abs(jnp.diagonal(self.generator_at(covariates), axis1=-2, axis2=-1))

    def stationary(self, covariates: Tree = None) -> Array:
        return stationary_of_each(self.generator_at(covariates) if self.reads_covariates else self.rates)

    def flows(self) -> tuple[Array, Array, Array]:
        """Return the probabilities, [K] each, that a state's next jump goes back, never comes, and goes on."""
        leaving = self.rates.sum(1)
        back, on = (safe_divide(each.sum(1), leaving) for each in (jnp.tril(self.rates), jnp.triu(self.rates)))
        return back, 1.0 * (leaving == 0), on

    def check(self, steps: Steps, place: Place) -> None:
        if self.reads_covariates:
            self.check_covariates(steps, place)

    def named_after(self, steps: Steps) -> Self:
        return super().named_after(steps) if self.reads_covariates else self

    def permute(self, order: Array) -> Self:
        if self.exact and is_traced(order):
            raise ValueError("The states in exact are part of the model's structure, so order cannot be traced.")
        exact = np.flatnonzero(np.isin(np.asarray(order), self.exact)).tolist() if self.exact else ()
        return Part.permute(self, order).replace_unchecked(exact=tuple(exact))

    def _rates_at(self, covariates: Array | None) -> Array:
        """Return the rates, [K, K, n], at its own covariates [n, P], or without any as [K, K, 1]."""
        rates = jnp.where(np.eye(self.num_states, dtype=bool), 0, self.rates)[..., None]
        if covariates is None:
            return rates
        # In logarithms, as the rate at 0 may be far from those at the data.
        return jnp.exp(safe_log(rates) + einsum("ijp,np->ijn", self.weights, covariates))

    def _intervals(self, inputs: Steps | None) -> tuple[Array, Array | None]:
        """Return the lengths, [n], and its own covariates, [n, P], of the intervals into some steps [..., n]."""
        if inputs is None or inputs.intervals is None:
            raise ValueError(NEEDS_TIMES.format("transition"))
        elapsed = jnp.asarray(inputs.intervals.elapsed)
        if not self.reads_covariates:
            return elapsed, None
        return elapsed, self.select(jax.tree.map(jnp.transpose, inputs.intervals.covariates))

    def _with_entries(self, semiring: Semiring, matrices: Array, rates: Array) -> Array:
        """Put the densities of entering the exact states in their columns."""
        states = np.arange(self.num_states)
        for state in self.exact:
            entries = product(semiring, matrices, semiring.from_probabilities(rates[:, state, None]))
            is_entry = (states[:, None] != state) & (states[None] == state)
            matrices = jnp.where(is_entry[..., None], entries, matrices)
        return matrices

    def _matrices(self, inputs: Steps) -> Array:
        elapsed, covariates = self._intervals(inputs)
        rates = self._rates_at(covariates)
        return self._with_entries(LINEAR, exponential(Generator(rates), elapsed), rates)

    def _log_matrices(self, inputs: Steps) -> Array:
        elapsed, covariates = self._intervals(inputs)
        rates = self._rates_at(covariates)
        return self._with_entries(LOG, log_exponential(Generator(rates), elapsed), rates)

    def operator(self) -> Varying:
        change, direct = Partial(Continuous._log_matrices, self), Partial(Continuous._matrices, self)
        return _Flow(jnp.zeros_like(self.rates), change, direct)

    def statistics(self, expected: Expected) -> Array | Rows:
        """Return the expected jumps, with the expected time in each state on the diagonal: [K, K], or that by row.

        They are the derivatives of the expected log-likelihood by the log rates and by the rates of leaving.
        """
        assert expected.by_step is not None
        elapsed, covariates = self._intervals(by_column(expected.inputs.given()))
        rates, counts = self._rates_at(covariates), jnp.moveaxis(expected.by_step(), 0, -1)

        def log_matrices(generator: Generator) -> Array:
            return self._with_entries(LOG, log_exponential(generator, elapsed), generator.rates)

        (slopes,) = jax.vjp(log_matrices, Generator(rates, rates.sum(1)))[1](counts)
        stays = np.eye(self.num_states, dtype=bool)[..., None]
        found = jnp.where(stays, -slopes.leaving[:, None], rates * slopes.rates)
        return found[..., 0] if covariates is None else Rows(covariates, jnp.moveaxis(found, -1, 0))

    def objective(self, statistics: Array | Rows) -> Terms:
        jumps = Jumps.of(statistics)
        return jumps.objective(self._rates_at(jumps.covariates))

    def update(self, statistics: Array | Rows, rules: Rules) -> Self:
        if isinstance(statistics, Rows) or isinstance(rules.priors.get("rates"), Normal):
            return numerically(self, statistics, rules)
        return self.replace_unchecked(rates=Jumps.of(statistics).best_rates(self.rates, rules))

    def unbounded(self, statistics: Rows, free: Array) -> Array:
        return Jumps.of(statistics).unbounded(self.rates, self.weights, self._rates_at(statistics.x), free)

    def fixed_entries(self) -> dict[str, np.ndarray]:
        states = np.arange(self.num_states)
        held = (states[:, None] == states) | np.isin(states, self.exact)[:, None]
        if not self.reads_covariates:
            return {"rates": held}
        return {"rates": held, "weights": np.broadcast_to(held[..., None], self.weights.shape)}

    def own_constraints(self, rules: Rules) -> dict[str, Constraint]:
        """A move that is forbidden has no parameters."""
        forbidden = self.rates == 0
        found: dict[str, Constraint] = {"rates": Positive(self.rates, idle=forbidden)}
        if self.reads_covariates:
            idle, select = forbidden[..., None], Partial(type(self).select, self)
            found["weights"] = Slopes(self.weights, jnp.where(idle, 0.0, 1.0), select, pairing=self.pairing, idle=idle)
        return found

    @property
    def noise_size(self) -> int:
        return self.rates.size

    def start(self, stay: Array, noise: Array) -> Self:
        rates = 2 * self.rates * (1 - stay) * jnp.exp(2 * noise.reshape(self.rates.shape) - 1)
        return self.replace_unchecked(rates=rates, weights=jax.tree.map(jnp.zeros_like, self.weights))


def _is_continuous(node: object) -> bool:
    return isinstance(node, Continuous)


def continuous_parts(model: Part) -> list[Continuous]:
    """Return the transitions of a model that are in continuous time."""
    return list(filter(_is_continuous, jax.tree.leaves(model, _is_continuous)))


def without_exact(model: P) -> P:
    """Return the model whose moves are the probabilities of being in each state at a step, whenever it was entered."""
    if not any(part.exact for part in continuous_parts(model)):
        return model
    return jax.tree.map(
        lambda node: node.replace_unchecked(exact=()) if _is_continuous(node) else node, model, is_leaf=_is_continuous
    )
