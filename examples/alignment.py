"""Train a recogniser on unaligned transcripts with a CTC loss (Graves et al. 2006), and then align them to its frames.

Both are queries on one banded chain, whose states are a transcript's labels with a blank before, between and after.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jhmm import chain

BLANK, NUM_SYMBOLS = 0, 6


def transcript_chain(logits: Array, labels: Array, num_labels: Array | int) -> dict[str, object]:
    """Return the arguments of a query, for the logits of T frames, [T, V], and padded labels, [U]."""
    symbols = jnp.full(2 * len(labels) + 1, BLANK).at[1::2].set(labels)
    states = jnp.arange(len(symbols))
    may_skip = jnp.roll(symbols, -2) != symbols  # only a blank between two different labels may be left out
    moves = jnp.zeros((len(symbols), 3)).at[:, 2].set(jnp.where(may_skip, 0, -jnp.inf))
    return {
        "log_initial": jnp.where(states < 2, 0, -jnp.inf),
        "log_transition": chain.Band(moves, offset=0),
        "scores": jnp.matmul(
            jax.nn.log_softmax(logits), jax.nn.one_hot(symbols, logits.shape[1]).T, precision="highest"
        ),
        "log_final": jnp.where((states == 2 * num_labels) | (states == 2 * num_labels - 1), 0, -jnp.inf),
    }


def ctc_loss(logits: Array, num_frames: Array | int, labels: Array, num_labels: Array | int) -> Array:
    """Return -log p(labels | logits), summed over all alignments."""
    return -chain.log_partition(**transcript_chain(logits, labels, num_labels), length=num_frames)


def forced_alignment(logits: Array, labels: Array) -> Array:
    """Return the first frame of each label, [U], in the best alignment."""
    states = chain.viterbi(**transcript_chain(logits, labels, len(labels))).states
    return jnp.searchsorted(states, 2 * jnp.arange(len(labels)) + 1)


def make_data(rng: np.random.Generator, count: int = 64, num_labels: int = 5) -> tuple[np.ndarray, ...]:
    """Return noisy frames, [N, 40, V], with the labels, [N, U], that sound in one frame each, and those frames."""
    labels = rng.integers(1, NUM_SYMBOLS, (count, num_labels))
    times = 8 * np.arange(num_labels) + rng.integers(1, 7, labels.shape)
    symbols = np.full((count, 8 * num_labels), BLANK)
    np.put_along_axis(symbols, times, labels, 1)
    return np.eye(NUM_SYMBOLS)[symbols] + rng.normal(scale=0.2, size=(*symbols.shape, NUM_SYMBOLS)), labels, times


def main() -> None:
    frames, labels, times = make_data(np.random.default_rng(0))
    weights, optimizer = jnp.zeros((NUM_SYMBOLS, NUM_SYMBOLS)), optax.adam(0.2)

    def loss(weights: Array) -> Array:
        return jax.vmap(ctc_loss, (0, None, 0, None))(frames @ weights, frames.shape[1], labels, labels.shape[1]).mean()

    @jax.jit
    def step(weights: Array, state: optax.OptState) -> tuple[Array, optax.OptState, Array]:
        value, gradient = jax.value_and_grad(loss)(weights)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(weights, updates), state, value

    state = optimizer.init(weights)
    for _ in range(100):
        weights, state, value = step(weights, state)
    found = jax.jit(jax.vmap(forced_alignment))(frames @ weights, labels)
    print(f"CTC loss: {value:.3f}")
    print(f"Share of labels aligned to their frame: {np.mean(found == times):.3f}")


if __name__ == "__main__":
    main()
