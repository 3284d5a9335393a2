"""How a chain's S inner states show, where they are more than the states that a user asks about."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jhmm.chain.semirings import LINEAR, Semiring
from jhmm.numerics import Mask
from jhmm.struct import Struct, Tree, static


class View(Struct):
    """How the S inner states of a chain map to the states that results and labels show.

    An inner state is a tuple of digits, numbered as by `np.ravel_multi_index`. In an `HSMM` it is a state and how long
    that has lasted, so the view is `View((K, longest))`, which shows digit 0. In the methods, `inputs` are those of the
    same n steps.

    Attributes:
        shape: The number of values of each digit.
        shown: The digit that results show. With a tuple of digits, results are tuples of arrays.
        names: A name for each digit in that tuple, which makes results dicts.
    """

    shape: tuple[int, ...] = static()
    shown: int | tuple[int, ...] = static(default=0)
    names: tuple[str, ...] | None = static(default=None)

    @property
    def size(self) -> int:
        """The number of inner states, S."""
        return math.prod(self.shape)

    @property
    def is_plain(self) -> bool:
        """Whether the inner states are the ones shown."""
        return len(self.shape) == 1 and self.shown == 0

    def each(self, function: Callable[[int], Any]) -> Any:
        """Return `function(axis)` for each shown digit, in the form of the results."""
        if isinstance(self.shown, int):
            return function(self.shown)
        results = tuple(map(function, self.shown))
        return results if self.names is None else dict(zip(self.names, results, strict=True))

    def sizes(self) -> Any:
        """Return the number of states of each variable."""
        return self.each(self.shape.__getitem__)

    def digit(self, states: Any, axis: int) -> Any:
        """Return one digit of inner states."""
        return states // math.prod(self.shape[axis + 1 :]) % self.shape[axis]

    def states(self, path: Array, inputs: Tree, key: Array | None = None) -> Any:
        """Return the states, [n], that a path of inner states shows.

        A variable that the inner states leave open takes its most probable value, or with a `key` a random one.
        """
        return path if self.is_plain else self.each(lambda axis: jnp.where(path < 0, -1, self.digit(path, axis)))

    def marginals(self, values: Array, inputs: Tree, semiring: Semiring = LINEAR) -> Any:
        """Sum weights on the inner states, [n, S], to weights on each shown variable, [n, K]."""

        def total(axis: int) -> Array:
            split = values.T.reshape(math.prod(self.shape[:axis]), self.shape[axis], -1, len(values))
            return semiring.sum(semiring.sum(split).swapaxes(0, 1)).T

        return values if self.is_plain else self.each(total)

    def spread(self, scores: Tree) -> Array:
        """Give each inner state the sum of its variables' scores, [n, K] each -> [n, S]. A dict may leave some out."""
        if self.is_plain:
            return scores
        axes = self.each(lambda axis: axis)
        axes = {name: axes[name] for name in scores} if isinstance(scores, dict) else axes

        def widen(values: Array, axis: int) -> Array:
            wide = (math.prod(self.shape[:axis]), self.shape[axis], math.prod(self.shape[axis + 1 :]), len(values))
            return jnp.broadcast_to(values.T[None, :, None], wide).reshape(self.size, len(values)).T

        return jax.tree.reduce(jnp.add, jax.tree.map(widen, scores, axes))

    def label_sizes(self, labels: Tree) -> Any:
        """Return the number of states for each array of labels. Refuse labels that are not in the results' form."""
        sizes = self.sizes()
        if isinstance(sizes, dict) and isinstance(labels, dict):
            sizes = {name: size for name, size in sizes.items() if name in labels}
        if jax.tree.structure(sizes) != jax.tree.structure(labels):  # type: ignore[operator]
            many = f"a dict with keys among {list(self.sizes())}" if self.names else "a tuple with an array a chain"
            one = "one array; pass a table of sets of states as .to_numpy()"
            raise ValueError(f"For this model, labels and paths are {one if isinstance(sizes, int) else many}.")
        return sizes

    def restrict(self, scores: Array, labels: Tree, allowed: Tree = None) -> Array:
        """Forbid, in scores [n, S], the states that labels [n], or the sets `allowed` beside them, rule out."""
        if labels is None:
            return scores
        sizes = self.label_sizes(labels)
        return scores + self.spread(jax.tree.map(label_scores, labels, sizes, like_labels(allowed, labels)))


class Lookup(View):
    """Shows inner state s as the state `targets[s]`."""

    targets: tuple[int, ...] = static(default=())

    @property
    def is_plain(self) -> bool:
        return False

    def sizes(self) -> int:
        return max(self.targets) + 1

    def states(self, path: Array, inputs: Tree, key: Array | None = None) -> Array:
        return jnp.where(path < 0, -1, jnp.array(self.targets, jnp.int32)[path])

    def marginals(self, values: Array, inputs: Tree, semiring: Semiring = LINEAR) -> Array:
        return semiring.segment_sum(values.T, jnp.array(self.targets, jnp.int32), self.sizes()).T

    def spread(self, scores: Array) -> Array:
        return scores[:, jnp.array(self.targets, jnp.int32)]


def like_labels(allowed: Tree, labels: Tree) -> Tree:
    """Return sets of states in the form of some labels, with None for each variable that has no sets."""
    if isinstance(labels, dict):
        return {name: (allowed or {}).get(name) for name in labels}
    return jax.tree.map(lambda _: None, labels) if allowed is None else allowed


def require_width(allowed: Mask | None, num_states: int) -> None:
    """Refuse sets [n, K] of another number of states."""
    if allowed is not None and allowed.shape[1] != num_states:
        raise ValueError(f"labels has {allowed.shape[1]} columns, but needs one for each of the {num_states} states.")


def label_scores(labels: Array, num_states: int, allowed: Array | None = None) -> Array:
    """Return [n, K]: -inf where labels [n] or sets [n, K] rule a state out, NaN for a label that is no state, or 0."""
    require_width(allowed, num_states)
    labels = labels[:, None]
    possible = (labels == -1) | (labels == jnp.arange(num_states)[None])
    possible = possible if allowed is None else possible & allowed
    return jnp.where((labels < -1) | (labels >= num_states), jnp.nan, jnp.where(possible, 0.0, -jnp.inf))
