"""Run a recursion in a depth of about 2 log2 B in place of B steps (Hassan, Särkkä and García-Fernández 2021).

What a step does to each of K unit carries says what it does to any carry. Such *transfers* compose, so a tree of them
gives the carry before every step (Blelloch 1990), and then the step itself runs once, on all steps side by side.
Transfers have the axes [B, L, I, ...], where I counts the unit carries, or is 1 for a transfer from an actual carry.
"""

import abc
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm.chain.semirings import Semiring
from jhmm.struct import Tree


class Algebra(abc.ABC):
    """The kind of carry that a recursion has, and how its transfers compose."""

    def __init__(self, num_states: int) -> None:
        self.num_states = num_states

    @abc.abstractmethod
    def units(self) -> Array:
        """Return the K unit carries, along a leading axis."""

    def transfer(self, carries: Array, outputs: Tree) -> Tree:
        """Return the transfer that leads to these carries, given the step's outputs, or None for no step."""
        return carries

    @abc.abstractmethod
    def compose(self, first: Tree, second: Tree) -> Tree: ...

    def carry(self, transfer: Tree) -> Array:
        """Undo `transfer`."""
        return transfer


class States(Algebra):
    """The carry is a state, [L]."""

    def units(self) -> Array:
        return jnp.arange(self.num_states, dtype=jnp.int32)

    def compose(self, first: Array, second: Array) -> Array:
        return jnp.take_along_axis(second, first, 2, mode="clip")


class Probabilities(Algebra):
    """The carry is a distribution, [K, L], and the step is linear in it."""

    def units(self) -> Array:
        return jnp.eye(self.num_states)

    def compose(self, first: Array, second: Array) -> Array:
        return jnp.sum(first[..., None] * second[:, :, None], 3)  # too small for a library's product


class LogWeights(Algebra):
    """The carry is normalised log weights, [K, L], and the step's first output is their log normaliser.

    The weights from one state may lie thousands of nats below those from another, and still be the ones that matter.
    So each row of a transfer has a whole number split off. Those add without rounding.
    """

    def __init__(self, num_states: int, semiring: Semiring) -> None:
        self.num_states, self.semiring = num_states, semiring

    def units(self) -> Array:
        return jnp.log(jnp.eye(self.num_states))

    def transfer(self, carries: Array, outputs: Tree) -> tuple[Array, Array]:
        normalizers = jnp.zeros(carries.shape[:-1]) if outputs is None else outputs[0]
        whole = _whole(normalizers)
        return carries + (normalizers - whole)[..., None], jnp.where(normalizers == -jnp.inf, -jnp.inf, whole)

    def compose(self, first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        best = second[1].max(-1, keepdims=True)
        later = (second[1] - _whole(best))[:, :, None]
        total = self.semiring.sum(jnp.moveaxis(first[0] + later, -1, 0))
        whole = _whole(total)
        through = first[0] + (later - whole[..., None])
        rows = self.semiring.sum(jnp.moveaxis(through[..., None] + second[0][:, :, None], 3, 0))
        return rows, jnp.where(total == -jnp.inf, -jnp.inf, first[1] + whole)

    def carry(self, transfer: tuple[Array, Array]) -> Array:
        return jnp.moveaxis(self.semiring.normalize(jnp.moveaxis(transfer[0], -1, 0))[0], 0, -1)


def _whole(values: Array) -> Array:
    return lax.stop_gradient(jnp.where(values == -jnp.inf, 0, jnp.round(values)))


def _entering(algebra: Algebra, first: Tree, transfers: Tree, restarts: Array) -> Tree:
    """Return the transfer to the carry before each step. One that `restarts`, [B, L], ignores even a NaN before it."""
    count = len(restarts)
    if count == 1:
        return first

    def take(tree: Tree, *index: int) -> Tree:
        return jax.tree.map(lambda each: lax.slice_in_dim(each, *index), tree)

    def then(earlier: Tree, later: Tree, restarts: Array) -> Tree:
        def choose(own: Array, both: Array) -> Array:
            return jnp.where(jnp.expand_dims(restarts, range(2, own.ndim)), own[:, :, : both.shape[2]], both)

        return jax.tree.map(choose, later, jax.checkpoint(algebra.compose)(earlier, later))

    def interleave(even: Array, odd: Array) -> Array:
        return lax.collapse(jnp.stack([even, odd], 1), 0, 2)[:count]

    # No carry lies after the last step, so a copy of it may fill the last pair.
    steps = (transfers, restarts)
    if count % 2:
        steps = jax.tree.map(lambda each: jnp.concatenate([each, each[-1:]]), steps)
    (even, at_even), (odd, at_odd) = (take(steps, parity, count + count % 2, 2) for parity in (0, 1))
    before_even = _entering(algebra, first, then(even, odd, at_odd), at_even | at_odd)
    return jax.tree.map(interleave, before_even, then(before_even, even, at_even))


def scan(
    algebra: Algebra, step: Callable[..., Tree], carry: Tree, values: Tree, reverse: bool = False
) -> tuple[Tree, Tree]:
    """As `Strategy.scan`. The carry has one leaf. The values begin with where the recursion restarts, and end with
    any inputs that the moves read.
    """
    (first,), form = jax.tree.flatten(carry)
    shape = values[0].shape

    def wide_step(carries: Array) -> tuple[Array, Tree]:
        after, outputs = step(
            jax.tree.unflatten(form, [carries]), jax.tree.map(lambda v: lax.collapse(v, v.ndim - 2), values)
        )
        return jax.tree.map(
            lambda v: jnp.broadcast_to(v, (*v.shape[:-1], values[0].size)).reshape(*v.shape[:-1], *shape),
            (*jax.tree.leaves(after), outputs),
        )

    def in_order(each: Array) -> Array:
        return each[::-1] if reverse else each

    def from_unit(unit: Array) -> tuple[Array, Tree]:
        """Constant moves are applied to one column, which then serves all steps."""
        return wide_step(jnp.repeat(unit[..., None], 1 if values[-1] is None else values[0].size, -1))

    moved = jax.tree.map(lambda v: in_order(jnp.moveaxis(v, (-2, -1), (0, 1))), jax.vmap(from_unit)(algebra.units()))
    start = algebra.transfer(jnp.moveaxis(first, -1, 0)[None, :, None], None)
    before = algebra.carry(_entering(algebra, start, algebra.transfer(*moved), in_order(values[0])))
    after, outputs = wide_step(jnp.moveaxis(lax.collapse(in_order(before[:, :, 0]), 0, 2), 0, -1))
    return jax.tree.unflatten(form, [after[..., 0 if reverse else -1, :]]), outputs
