import re

import chex
import jax
import numpy as np
import pytest

import jhmm
from jhmm import emissions
from tests.models import random_model, simulate


@pytest.fixture(scope="module")
def mesh():
    return jax.make_mesh((2, 2), ("rows", "columns"), devices=jax.devices("cpu"))


def test_shards_give_the_one_device_result_and_send_only_statistics(mesh):
    rng = np.random.default_rng(0)
    model = random_model(rng, "DiagonalGaussian")
    data = jhmm.batch([simulate(rng, model, n, gaps=0.1)[0] for n in rng.integers(0, 60, 21)], weights=rng.random(21))
    shards = jhmm.shard(data, mesh)
    one, several = (jhmm.fit_em(model, each, tol=1e-4) for each in (data, shards))
    assert one.num_steps == several.num_steps
    chex.assert_trees_all_close(*jax.device_get((one.model, several.model)), rtol=1e-4, atol=1e-6)
    by_gradient = jhmm.fit_gradient(model, shards)
    assert float(by_gradient.log_likelihood) == pytest.approx(float(one.log_likelihood), abs=0.1)

    compiled = jax.jit(jhmm.e_step).lower(model, shards).compile()
    sent = re.findall(
        r"= (.*) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\(", compiled.as_text()
    )
    sizes = [
        np.prod([int(n) for n in shape.split(",") if n]) for line, _ in sent for shape in re.findall(r"\[(.*?)\]", line)
    ]
    assert {kind for _, kind in sent} == {"all-reduce"}
    assert sum(sizes) == sum(leaf.size for leaf in jax.tree.leaves(compiled.out_info))


def test_errors_name_the_callers_sequence(mesh):
    model = jhmm.HMM([1], [[1]], emissions.Categorical([[1, 0]]))
    for symbol, message in ((2, "sequence 2, step 1 is 2"), (1, "impossible.*sequence 2, step 1")):
        with pytest.raises(ValueError, match=message):
            jhmm.em_step(model, jhmm.shard(jhmm.batch([[0], [0, 0, 0], [0, symbol]]), mesh))
    with pytest.raises(ValueError, match="sharded data serve"):
        jhmm.viterbi(model, jhmm.shard(jhmm.batch([[0], [0, 0, 0], [0, 0]]), mesh))
