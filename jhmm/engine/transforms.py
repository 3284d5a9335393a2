"""Keep a user's settings and meshes from changing what the engine's programs mean."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh

from jhmm.control import varying
from jhmm.engine.compiler import quick_tracing
from jhmm.numerics import float_dtype
from jhmm.struct import Tree

R = TypeVar("R")


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """Let masks and counts meet floats, as they do throughout jhmm, even under strict promotion of types."""
    with jax.numpy_dtype_promotion("standard"):
        yield


def ignoring_padding() -> contextlib.AbstractContextManager[object]:
    """NaN marks padding and gaps, and is no fault there, so `jax.debug_nans` must not see the engine's arrays."""
    return jax.debug_nans(False) if jax.debug_nans.value else contextlib.nullcontext()


def _in_working_precision(leaf: Array) -> Array:
    kind, wanted = jax.typeof(leaf), float_dtype()
    if jnp.issubdtype(kind.dtype, jnp.floating) and (kind.dtype != wanted or kind.weak_type):
        return jnp.asarray(leaf, wanted)
    return leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)


def _with_automatic_sharding(function: Callable[..., R], mesh: AbstractMesh, *args: Tree) -> R:
    """On a mesh with explicit axes, as `jax.make_mesh` gives, leave it to the compiler where arrays lie."""
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=jax.P())(*args)


def _varying_throughout(function: Callable[..., R], *args: Tree) -> R:
    """Inside `shard_map`, let results vary only along the axes that the arguments do, despite `control.varying`."""
    own = frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(args)))

    def from_first_device(leaf: Array) -> Array:
        axes = tuple(jax.typeof(leaf).manual_axis_type.varying - own)
        return lax.psum(jnp.where(lax.axis_index(axes) == 0, leaf, 0), axes).astype(leaf.dtype) if axes else leaf

    return jax.tree.map(from_first_device, function(*varying(args)))


def isolated(function: Callable[..., R], args: tuple[Tree, ...]) -> R:
    """Call a function of traced arguments in the working precision, whatever the promotion of types and the mesh."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))]
    if meshes[0].manual_axes:
        function = functools.partial(_varying_throughout, function)
    if explicit := [mesh for mesh in meshes if mesh.explicit_axes]:
        function = functools.partial(_with_automatic_sharding, function, explicit[0])
    with usual_promotion(), quick_tracing(args):
        return function(*jax.tree.map(_in_working_precision, args))
