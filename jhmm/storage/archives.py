"""Write an .npz file whole or not at all, and read one without trusting the sizes that it claims."""

import math
import os
import secrets
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from jhmm.storage.encoding import ARRAY_KINDS

MOST_EXPANSION = 1 << 24  # bytes that a file may grow by in unpacking; `save` does not compress


def write_archive(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write beside the target, and then rename, so that a failure leaves any old file as it was."""
    path = path.resolve()  # or a link would be replaced, not the file it leads to
    if path.exists() and not path.is_file():
        raise ValueError("it is no regular file.")
    draft = path.with_name(f".jhmm-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _read_array(stream: IO[bytes], member: zipfile.ZipInfo) -> np.ndarray:
    if np.lib.format.read_magic(stream) != (1, 0):
        raise ValueError(f"{member.filename} is not in the format that jhmm.save writes.")
    shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
    if dtype.kind not in ARRAY_KINDS:
        raise ValueError(f"{member.filename} holds values of type {dtype}, but only numbers are ever loaded.")
    size = member.file_size - stream.tell()
    if math.prod(shape) * dtype.itemsize != size:
        raise ValueError(f"{member.filename} claims the shape {shape}, but holds {size:,} bytes; the file is damaged.")
    values = np.frombuffer(stream.read(size), dtype).reshape(shape, order="F" if fortran_order else "C")
    return values.astype(dtype.newbyteorder("="), copy=False)


class Archive:
    """The arrays of an .npz file, whose sizes have been checked, to be read one at a time."""

    def __init__(self, file: IO[bytes], max_bytes: int) -> None:
        size, advice = os.fstat(file.fileno()).st_size, "if you trust it, raise max_bytes="
        if size > max_bytes:
            raise ValueError(f"it is too large, with {size:,} bytes against a limit of {max_bytes:,}; {advice}.")
        if not zipfile.is_zipfile(file):
            raise ValueError("it is no .npz file, or is truncated.")
        self._zip = zipfile.ZipFile(file)
        members = self._zip.infolist()
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
            raise ValueError("it is compressed in a way that NumPy does not use.")
        if (total := sum(member.file_size for member in members)) > min(size + MOST_EXPANSION, max_bytes):
            raise ValueError(f"it is too large: its {size:,} bytes would unpack to {total:,}.")
        self.names = [member.filename.removesuffix(".npy") for member in members]

    def read(self, name: str) -> np.ndarray:
        """Return one array. Its checksum is verified."""
        member = self._zip.getinfo(f"{name}.npy")
        with self._zip.open(member) as stream:
            return _read_array(stream, member)
