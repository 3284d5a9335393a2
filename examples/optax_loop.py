"""Train an HMM in a loop of your own, with a penalty that EM could not take."""

import jax
import jax.numpy as jnp
import optax

import jhmm
from jhmm.emissions import Normal


def main() -> None:
    truth = jhmm.HMM([0.5, 0.5], [[0.95, 0.05], [0.1, 0.9]], Normal([0.0, 3.0], [1.0, 1.0]))
    draw = jax.vmap(lambda key: jhmm.sample(key, truth, 100).observations)
    data = jhmm.batch(draw(jax.random.split(jax.random.key(0), 50)))

    start = jhmm.HMM([0.5, 0.5], [[0.5, 0.5], [0.5, 0.5]], Normal([1.0, 2.0], [2.0, 2.0]))
    free, rebuild = jhmm.unconstrain(start, freeze=["initial"])
    optimizer = optax.adam(0.05)

    def loss(free: optax.Params, data: jhmm.Batch) -> jax.Array:
        model = rebuild(free)
        unequal_scales = jnp.var(jnp.log(model.emission.scales))
        return -jhmm.log_likelihood(model, data).sum() / data.lengths.sum() + unequal_scales

    @jax.jit
    def step(free: optax.Params, state: optax.OptState, data: jhmm.Batch) -> tuple[optax.Params, optax.OptState]:
        updates, state = optimizer.update(jax.grad(loss)(free, data), state)
        return optax.apply_updates(free, updates), state

    state = optimizer.init(free)
    for _ in range(300):
        free, state = step(free, state, data)
    print("Means: {:.2f} and {:.2f}".format(*rebuild(free).emission.means))


if __name__ == "__main__":
    main()
