"""Optional dependencies, which are imported only when they are used."""

import importlib
from typing import Any


def import_extra(module: str, extra: str) -> Any:
    """Import a module that comes with an extra, or raise an error with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'This needs {module.partition(".")[0]}. In a clone of jhmm, run: pip install ".[{extra}]"', name=error.name
        ) from error
