"""Read a text file."""

import contextlib
import gzip
import os
import zlib
from collections.abc import Iterator


@contextlib.contextmanager
def text_of(path: str | os.PathLike[str]) -> Iterator[str]:
    """Yield the text of a UTF-8 file, gzipped if its name says so, and name the file in any error that comes of it."""
    name = os.fspath(path)
    try:
        with (gzip.open if name.lower().endswith(".gz") else open)(name, "rt", encoding="utf-8-sig") as file:
            text = file.read()
        yield text
    except UnicodeDecodeError as error:
        raise ValueError(f"Cannot read {name}: it is not UTF-8 text ({error}); save it as UTF-8.") from error
    except (ValueError, OSError, EOFError, zlib.error) as error:
        raise ValueError(f"Cannot read {name}: {error}") from error
