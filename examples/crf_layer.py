"""Train a small network with a CRF layer on top, to find spans in noisy signals of different lengths."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jhmm
from jhmm import tagging

TAGS = tagging.Vocabulary(["O", "B-PULSE", "I-PULSE"])


def make_data(key: jax.Array, count: int = 128, longest: int = 32) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return padded signals, lengths and labels. A pulse shows in one feature, and its start in the other."""
    moves = [[0.85, 0.15, 0], [0, 0, 1], [0.15, 0.05, 0.8]]
    source = jhmm.HMM([1, 0, 0], moves, jhmm.emissions.DiagonalGaussian([[0, 0], [2, 3], [2, 0]], np.ones((3, 2))))
    drawn = jax.vmap(lambda key: jhmm.sample(key, source, longest))(jax.random.split(key, count))
    return np.asarray(drawn.observations), longest - np.arange(count) % 16, np.asarray(drawn.states)


def network(params: dict[str, Any], x: Any) -> jax.Array:
    """Return scores [N, T, K]."""
    return jnp.tanh(x @ params["hidden"] + params["bias"]) @ params["output"]


def main() -> None:
    rng = np.random.default_rng(0)
    params = {
        "hidden": rng.normal(size=(2, 16)),
        "bias": rng.normal(size=(1, 1, 16)),
        "output": np.zeros((16, len(TAGS))),
        "crf": jhmm.CRF.zeros(jhmm.GivenScores(len(TAGS)), tagging.forbidden_moves(TAGS)),
    }
    optimizer = optax.adamw(0.03)

    def loss(params: dict[str, Any], x: jax.Array, lengths: jax.Array, labels: jax.Array) -> jax.Array:
        data = jhmm.batch(network(params, x), lengths, labels=labels)
        return -jhmm.log_likelihood(params["crf"], data).sum() / lengths.sum()

    @jax.jit
    def step(params: dict[str, Any], state: optax.OptState, *data: jax.Array) -> tuple[Any, optax.OptState]:
        updates, state = optimizer.update(jax.grad(loss)(params, *data), state, params)
        return optax.apply_updates(params, updates), state

    state, training = optimizer.init(params), make_data(jax.random.key(0))
    for _ in range(200):
        params, state = step(params, state, *training)

    x, lengths, labels = make_data(jax.random.key(1))
    scores = np.asarray(network(params, x))

    def named(paths: Any) -> list[list[str]]:
        return [TAGS.decode(path[:length]) for path, length in zip(np.asarray(paths), lengths, strict=True)]

    best = jhmm.viterbi(params["crf"], jhmm.batch(scores, lengths)).states.padded()
    print(f"Span F1 of the best path: {tagging.span_f1(named(labels), named(best)):.3f}")
    print(f"Span F1 of each step's best score: {tagging.span_f1(named(labels), named(scores.argmax(2))):.3f}")


if __name__ == "__main__":
    main()
