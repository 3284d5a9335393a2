"""Between a pytree and JSON with arrays on the side. Every value but a plain one or a tuple carries a tag."""

import dataclasses
import datetime
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jhmm.numerics import is_traced
from jhmm.phylo.alignments import Alignment
from jhmm.storage.registry import name_of, type_named
from jhmm.struct import Node

_PLAIN = (type(None), bool, int, str)
_AS_TEXT: dict[type, tuple[Callable[[Any], str], Callable[[str], Any]]] = {
    float: (float.hex, float.fromhex),
    complex: (repr, complex),
    bytes: (bytes.hex, bytes.fromhex),
    datetime.date: (datetime.date.isoformat, datetime.date.fromisoformat),
    datetime.datetime: (datetime.datetime.isoformat, datetime.datetime.fromisoformat),
}
_FROM_TEXT = {kind.__name__: parse for kind, (_, parse) in _AS_TEXT.items()}
_COLLECTIONS = {"list": list, "frozenset": frozenset}
_SCALAR_KINDS = "biufcSUMm"  # no objects, and no records that could hold some
ARRAY_KINDS = "biuf"


def _fields_of(node: Node) -> dict[str, object]:
    if isinstance(node, Alignment):  # how it is packed is a matter for compiled code, and no part of the format
        return node.to_patterns()
    return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}  # type: ignore[arg-type]


def encode(value: Any, arrays: list[np.ndarray]) -> Any:
    """Return a value as JSON. Its arrays are appended to `arrays`, and stand in it by their places."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is tuple:
        return [encode(item, arrays) for item in value]
    if kind in _AS_TEXT:
        return {kind.__name__: _AS_TEXT[kind][0](value)}
    if kind in _COLLECTIONS.values():
        return {kind.__name__: encode(tuple(value), arrays)}
    if kind is dict:
        return {"dict": encode(tuple(value.items()), arrays)}
    if isinstance(value, Node):
        return {"struct": [name_of(kind), {name: encode(each, arrays) for name, each in _fields_of(value).items()}]}
    if isinstance(value, np.generic) and value.dtype.kind in _SCALAR_KINDS:
        array = np.array([value])
        return {"numpy": [array.dtype.str, array.tobytes().hex()]}
    if is_traced(value):
        raise ValueError("it is traced; save it outside jit, vmap and grad.")
    if isinstance(value, jax.Array | np.ndarray) and getattr(value.dtype, "kind", "?") in ARRAY_KINDS:
        arrays.append(np.asarray(value))
        return {"array": len(arrays) - 1}
    raise ValueError(f"it holds {value!r:.80}, but a file has no form for a {kind.__name__}; use numbers or strings.")


def _decode_struct(name: str, stored: dict[str, Any], arrays: dict[int, Any]) -> Node:
    cls = type_named(name)
    if cls is Alignment:
        return jax.device_put(Alignment.from_patterns(**{key: decode(each, arrays) for key, each in stored.items()}))
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    needed = {field.name for field in fields if field.default is dataclasses.MISSING}
    if not needed <= stored.keys() <= {field.name for field in fields}:
        raise ValueError(f"its {cls.__name__} has the fields {list(stored)}, not {[field.name for field in fields]}.")
    values = {key: decode(each, arrays) for key, each in stored.items()}
    hash(tuple(values.get(field.name) for field in fields if field.metadata.get("static")))  # as JAX will
    return cls.unchecked(**values)


def decode(stored: Any, arrays: dict[int, Any]) -> Any:
    """Undo `encode`, without calling a constructor. Each array is taken out of `arrays`, so it serves only once."""
    if type(stored) in _PLAIN:
        return stored
    if isinstance(stored, list):
        return tuple(decode(item, arrays) for item in stored)
    ((tag, content),) = stored.items()
    if tag == "array":
        return arrays.pop(content)
    if tag == "struct":
        name, fields = content
        return _decode_struct(name, fields, arrays)
    if tag == "dict":
        return dict(decode(content, arrays))
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](decode(content, arrays))
    if tag == "numpy" and np.dtype(content[0]).kind in _SCALAR_KINDS:
        return np.frombuffer(bytes.fromhex(content[1]), content[0])[0]
    return _FROM_TEXT[tag](content)
