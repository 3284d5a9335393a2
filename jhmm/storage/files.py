"""Save and load."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from jhmm.numerics import to_device
from jhmm.parameters.checks import read_count, rounded_inward
from jhmm.storage.archives import Archive, write_archive
from jhmm.storage.encoding import decode, encode
from jhmm.storage.validation import validate
from jhmm.struct import Node

FORMAT_VERSION = 1
MAX_BYTES = 1 << 31


class NoSuchFileError(ValueError, FileNotFoundError):
    """The file to load, or the folder to save in, is not there."""


@contextlib.contextmanager
def _explained(opening: str, others: str) -> Iterator[None]:
    """Raise any fault of the content as a ValueError that names the file. A damaged one can raise anything."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{opening}: {error}") from None
    except Exception as error:
        raise ValueError(f"{opening}: {others} ({type(error).__name__}: {error}).") from error


def _read_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"path is a {type(path).__name__}, but must name a file; the path comes first.")
    return Path(path)


def _precision_for(arrays: Any) -> Any:
    """Return the setting under which these arrays keep their type."""
    return jax.enable_x64(any(values.dtype == np.float64 for values in arrays))


def save(path: str | os.PathLike[str], model: Any) -> None:
    """Write a model, a stack of models, a fit, a classifier or a tagger to one .npz file, with every bit kept.

    No extension is added to `path`. An existing file is replaced only once the new one is complete.

    >>> import jhmm, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jhmm.save(pathlib.Path(folder, "model.npz"), jhmm.Mixture([0.5, 0.5], jhmm.emissions.Poisson([1, 9])))
    ...     jhmm.load(pathlib.Path(folder, "model.npz")).emission.rates.tolist()
    [1.0, 9.0]
    """
    path, arrays = _read_path(path), list[np.ndarray]()
    with _explained(f"Cannot save to {path}", "the model is malformed"):
        if not isinstance(model, Node):
            raise ValueError(f"model is a {type(model).__name__}, but must be a model, fit, classifier or tagger.")
        header = {"format": "jhmm", "version": FORMAT_VERSION, "content": encode(model, arrays)}
        with _precision_for(arrays):
            validate(model)  # now, while the user still has it, not when it is loaded
    if not (folder := path.resolve().parent).is_dir():
        raise NoSuchFileError(f"Cannot save to {path}: there is no folder {folder}; create it first.")
    text = np.frombuffer(json.dumps(header, separators=(",", ":")).encode("ascii"), np.uint8)
    try:
        write_archive(path, {"header": text} | {str(place): values for place, values in enumerate(arrays)})
    except ValueError as error:
        raise ValueError(f"Cannot save to {path}: {error}") from None
    except OSError as error:  # which names the temporary file
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


def _read_content(archive: Archive) -> Any:
    header = None
    if "header" in archive.names:
        text = archive.read("header").tobytes()
        with contextlib.suppress(ValueError):
            header = json.loads(text)
    if not isinstance(header, dict) or header.get("format") != "jhmm":
        raise ValueError("it was not written by jhmm.save.")
    if read_count(header.get("version"), "its format version") > FORMAT_VERSION:
        raise ValueError(
            f"it has format version {header['version']}, which is newer than the {FORMAT_VERSION} that this jhmm "
            "reads; upgrade jhmm."
        )
    return header["content"]


def _on_device(values: np.ndarray, allow_rounding: bool) -> Array:
    """Return an array in its own type, or in a narrower one if that loses nothing or the user allows it."""
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    if dtype != values.dtype and dtype.kind == "f" and not allow_rounding:
        raise ValueError(
            "it holds float64 values, which would be rounded to float32. Enable float64 with "
            "jax.config.update('jax_enable_x64', True), or pass allow_rounding=True."
        )
    narrowed = (
        rounded_inward(values) if dtype != values.dtype and dtype.kind == "f" else values.astype(dtype, copy=False)
    )
    if dtype.kind != "f" and not np.array_equal(narrowed, values):
        raise ValueError(f"it holds integers that {dtype} cannot; enable jax_enable_x64.")
    return to_device(narrowed)


def load(path: str | os.PathLike[str], *, allow_rounding: bool = False, max_bytes: int = MAX_BYTES) -> Any:
    """Read a file that `save` wrote. It runs no code from the file, builds only known types, and checks their values.

    Args:
        path: The file to read.
        allow_rounding: Round float64 values to float32 if JAX's float64 is off, which is otherwise an error. No
            probability becomes 0 or 1 by that, so one below 1e-45 is raised to 1e-45.
        max_bytes: The size beyond which a file is refused without being read. The default is 2 GiB.
    """
    path, max_bytes = _read_path(path), read_count(max_bytes, "max_bytes")
    if not path.exists():
        raise NoSuchFileError(f"Cannot load {path}: there is no such file.")
    with _explained(f"Cannot load {path}", "it is damaged or cannot be read"):
        if not path.is_file():
            raise ValueError("it is no regular file.")
        with path.open("rb") as file:
            archive = Archive(file, max_bytes)
            content, places = _read_content(archive), range(len(archive.names) - 1)
            arrays = {place: _on_device(archive.read(str(place)), allow_rounding) for place in places}
        with _precision_for(arrays.values()):
            model = decode(content, arrays)
            if not isinstance(model, Node):
                raise ValueError("it holds no model.")
            validate(model)
    return model
