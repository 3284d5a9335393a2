"""Reversible models of how one base becomes another."""

import abc
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm import control
from jhmm.engine import compiled
from jhmm.numerics import carrying_nan, limits, namespace, safe_log
from jhmm.parameters.checks import read_nonnegative, read_positive, read_probabilities, read_real, require, stored
from jhmm.parameters.constraints import Constraint, Positive, Simplex
from jhmm.parameters.fields import parameter
from jhmm.parameters.part import Part
from jhmm.parameters.rules import Rules

PAIRS = tuple(np.array(np.triu_indices(4, 1), np.int32))  # AC, AG, AT, CG, CT, GT
TRANSITIONS = np.array([False, True, False, False, True, False])


class Shares(Simplex):
    """A distribution. Centring keeps rounding out of the one direction that changes nothing."""

    def value(self, free: Array) -> Array:
        return super().value(free - free.mean() if self.movable is None else free)


class Ratios(Positive):
    """Positive numbers of which only the ratios matter, unless a frozen one sets their scale."""

    def value(self, free: Array) -> Array:
        return super().value(free - free.mean() if self.movable is None else free)

    def count(self, shares: Array) -> Array:
        return shares.sum() - (self.movable is None) * jnp.any(shares > 0)


class Substitution(Part):
    """A reversible model in which base i becomes j at a rate proportional to `exchangeabilities[ij] * frequencies[j]`.

    The rates are scaled so that a branch of length 1 has one expected substitution per site.
    """

    @abc.abstractmethod
    def as_gtr(self) -> "GTR":
        """Return the equivalent `GTR` model."""

    @property
    def matrix(self) -> Array:
        """The rate matrix Q, [4, 4]. Entry [i, j] is the rate from base i to base j."""
        general = self.as_gtr()
        upper = jnp.zeros((4, 4)).at[PAIRS].set(general.exchangeabilities)
        rates = (upper + upper.T) * general.frequencies[None]
        return (rates - jnp.diag(rates.sum(1))) / jnp.sum(general.frequencies * rates.sum(1))

    def transition_matrix(self, length: Any) -> Array:
        """Return exp(Q length), [..., 4, 4], for one length or an array of them."""
        lengths = stored(read_nonnegative(length, "length", None))
        return jnp.moveaxis(jnp.exp(log_transitions(self.matrix, lengths)), (0, 1), (-2, -1))


@compiled
def log_transitions(matrix: Array, lengths: Array) -> Array:
    """Return log exp(Q length), [4, 4, ...], by squaring one very short step.

    Nothing is subtracted, so small entries are accurate too. With no eigenvectors, all derivatives are finite.
    """
    num_squarings, same = limits().nmant + 3, np.eye(4, dtype=bool)[..., None]
    flat = jnp.where(lengths == 0, 0, lengths).ravel()  # a length of 0 has no derivative, like a probability of 0
    step = jnp.minimum(flat * 2.0**-num_squarings, 0.5 / lax.stop_gradient(abs(matrix).max()))

    def square(probs: Array, _: None) -> tuple[Array, None]:
        probs = (probs[:, :, None] * probs[None]).sum(1)
        return probs / probs.sum(1, keepdims=True), None  # or the sums' rounding would double each time

    probs = control.scan(square, matrix[..., None] * step[None, None] + same, length=num_squarings)[0]
    change = jnp.where(same, 0, probs).sum(1, keepdims=True)
    near_one = same & (change < 0.5)
    logs = jnp.where(near_one, jnp.log1p(-jnp.where(near_one, change, 0)), safe_log(probs))
    return logs.reshape(4, 4, *lengths.shape)


def _read_frequencies(frequencies: Any) -> Any:
    values = read_probabilities(frequencies, "frequencies", "4")
    if values.shape != (4,):
        raise ValueError(f"frequencies has {len(values)} entries, but must have four: for A, C, G and T.")
    return require(values, values < 1, "frequencies", "which leaves no other base to change to")


class GTR(Substitution):
    """The general time-reversible model.

    Args:
        exchangeabilities: For AC, AG, AT, CG, CT and GT, [6]. Only their ratios matter.
        frequencies: The distribution of A, C, G and T, [4], at the root and in the long run.
    """

    exchangeabilities: Array = parameter("nonnegative", axes="6", constraint=Ratios)
    frequencies: Array = parameter("distribution", axes="4", constraint=Shares)

    def __init__(self, exchangeabilities: Any, frequencies: Any) -> None:
        values = read_nonnegative(exchangeabilities, "exchangeabilities", "6")
        frequencies = _read_frequencies(frequencies)
        if values.shape != (6,):
            raise ValueError(f"exchangeabilities has {len(values)} entries, but must have six: AC, AG, AT, CG, CT, GT.")
        flow = (frequencies[PAIRS[0]] * frequencies[PAIRS[1]] * values).sum()
        require(flow, flow > 0, "The rate of substitution", "but must be positive; raise the exchangeabilities")
        self._assign(exchangeabilities=stored(values), frequencies=stored(frequencies))

    @classmethod
    def from_matrix(cls, matrix: Any, frequencies: Any) -> Self:
        """Build the model from a reversible rate matrix, [4, 4], with [i, j] the rate from i to j, at any scale."""
        matrix = read_real(matrix, "matrix", "4, 4")
        if matrix.shape != (4, 4):
            raise ValueError(f"matrix has shape {matrix.shape}, but must be [4, 4].")
        ratios = matrix / read_positive(_read_frequencies(frequencies), "frequencies", "4")[None]
        balanced = namespace(ratios).isclose(ratios, ratios.T, rtol=0.01, atol=0)  # printed matrices are rounded
        cause = "but frequencies[i] * matrix[i, j] must equal frequencies[j] * matrix[j, i], with rows the base left"
        ratios = carrying_nan(ratios, require(matrix, balanced, "matrix", cause))
        return cls((ratios + ratios.T)[PAIRS] / 2, frequencies)

    def as_gtr(self) -> Self:
        return self

    def own_constraints(self, rules: Rules) -> dict[str, Constraint]:
        """Only the ratios of the exchangeabilities are free, unless a prior on them determines their scale."""
        scaled = {"exchangeabilities": Positive(self.exchangeabilities)} if "exchangeabilities" in rules.priors else {}
        return super().own_constraints(rules) | scaled


class HKY85(Substitution):
    """The HKY85 model: transitions (between A and G, or C and T) are `kappa` times as fast as transversions.

    `frequencies`, [4], is the distribution of A, C, G and T.
    """

    kappa: Array = parameter("positive", axes="")
    frequencies: Array = parameter("distribution", axes="4", constraint=Shares)

    def __init__(self, kappa: Any, frequencies: Any) -> None:
        self._assign(
            kappa=stored(read_positive(kappa, "kappa", "")), frequencies=stored(_read_frequencies(frequencies))
        )

    def as_gtr(self) -> GTR:
        return GTR.unchecked(exchangeabilities=jnp.where(TRANSITIONS, self.kappa, 1), frequencies=self.frequencies)


class JC69(Substitution):
    """The Jukes-Cantor model: all bases are equally frequent, and all substitutions equally fast.

    >>> from jhmm import phylo
    >>> print(f"{phylo.JC69().transition_matrix(0.3)[0, 0]:.4f}")
    0.7527
    """

    @property
    def frequencies(self) -> Array:
        """The frequencies of A, C, G and T, [4], which are all 1/4."""
        return jnp.full(4, 0.25, float)

    def as_gtr(self) -> GTR:
        return GTR.unchecked(exchangeabilities=jnp.ones(6), frequencies=self.frequencies)

    def fixed_entries(self) -> dict[str, np.ndarray]:
        return {"frequencies": np.ones(4, bool)}  # so that `freeze` may name them all the same
