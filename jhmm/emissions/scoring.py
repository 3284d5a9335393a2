"""Make data and a family ready for each other: the lags that it reads, and the work that all rows share."""

import functools
from typing import Protocol, cast

import jax
import jax.numpy as jnp
from jax import Array

from jhmm.data.builders import sequence
from jhmm.data.containers import Steps
from jhmm.data.frames import keep_columns
from jhmm.data.lags import require_lags, with_lags
from jhmm.data.reading import read
from jhmm.emissions.base import Emission, encode_steps
from jhmm.emissions.walking import each_family, innermost, map_families
from jhmm.engine import Packed, compiled
from jhmm.parameters.linear import covariate_readers
from jhmm.struct import Tree


class LooksBack(Protocol):
    """A family whose observations depend on the p before them."""

    def as_lags(self, steps: Steps | None) -> Tree:
        """Return each observation p times, [n, p, D], or without steps the lags of a first one."""


class SharesWork(Protocol):
    """A family that has work to do which is the same for all rows."""

    def for_data(self, steps: Steps) -> Emission:
        """Return a family that scores data of this kind as it does, with that work done."""


def for_data(emission: Emission, steps: Steps) -> Emission:
    """Return the emission with any work done that all rows share."""
    if not any(hasattr(part, "for_data") for _, part in emission.walk()):
        return emission
    return map_families(
        lambda family, own: cast(SharesWork, family).for_data(own) if hasattr(family, "for_data") else family,
        emission,
        steps,
    )


def as_lags(emission: Emission, steps: Steps | None) -> Tree:
    """Return `LooksBack.as_lags` for each family, and None for one that does not look back."""

    def of(family: Emission, own: Steps | None) -> Tree:
        inner = innermost(family)
        return cast(LooksBack, inner).as_lags(own) if hasattr(inner, "as_lags") else None

    return each_family(of, emission, steps)


def looks_back(emission: Emission) -> bool:
    """Return whether an observation depends on earlier ones."""
    return bool(jax.tree.leaves(as_lags(emission, None)))


@compiled
def _remember(emission: Emission, packed: Packed, earlier: Tree) -> Packed:
    if earlier is None:
        earlier = jax.tree.map(lambda lags: jnp.asarray(lags[0], float), as_lags(emission, None))
    packed = with_lags(packed, as_lags(emission, packed.rows()), earlier)
    x = emission.read(packed.rows())
    scored = jnp.where(emission.invalid(x), jnp.nan, emission.observed(x).astype(float))
    return packed.replace(inputs=packed.inputs.replace(scored=packed.as_inputs(scored)))


def remember(emission: Emission, packed: Packed, earlier: Tree = None) -> Packed:
    """Return data with the lags that the emission reads, if any. For `earlier`, see `with_lags`."""
    return _remember(emission, packed, earlier) if looks_back(emission) else packed


@compiled
def _scores(emission: Emission, packed: Packed) -> Array:
    steps = packed.rows()
    return for_data(emission, steps).scores(steps)


def score_sequence(emission: Emission, x: Tree, covariates: Tree) -> Array:
    """Do the work of `Emission.log_prob`."""
    x = keep_columns(x, emission.feature_names)
    table = read(x if covariates is None else sequence(x, covariates=covariates))
    if not table.single:
        raise ValueError("log_prob takes one sequence, but x holds many.")
    table = table.encoded(functools.partial(encode_steps, emission, covariate_readers(emission)))
    table.check_with(emission.check)
    batch = table.pack()
    batch = require_lags(batch.replace(packed=remember(emission, batch.packed)), emission.is_discrete)
    return batch.per_step(_scores(emission, batch.packed))
