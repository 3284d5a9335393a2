import ast
import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import jhmm

PACKAGE = Path(jhmm.__file__).parent
LAYERS = """struct extras control numerics memory summaries clustering chain engine data parameters priors transitions
    initials emissions durations models inference learning analysis tagging phylo plot interop storage testing"""
FACADES = {PACKAGE / "__init__.py", PACKAGE / "chain" / "__init__.py"}  # which only gather public names
SOURCES = {file: file.read_text(encoding="utf-8") for file in sorted(set(PACKAGE.rglob("*.py")) - FACADES)}


def layer_of(file):
    return file.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imports_of(file):
    """Yield the dotted name of everything that a file imports from jhmm."""
    for node in ast.walk(ast.parse(SOURCES[file])):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jhmm"):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name.startswith("jhmm."))


def test_imports_point_only_upwards():
    layers = LAYERS.split()
    for file in SOURCES:
        for name in imports_of(file):
            assert layers.index(name.split(".")[1]) <= layers.index(layer_of(file)), f"{file} imports {name}"


def test_the_engine_is_private():
    offered = {"jhmm.engine", *(f"jhmm.engine.{name}" for name in jhmm.engine.__all__)}
    for file, text in SOURCES.items():
        if layer_of(file) != "engine":
            assert not re.search(r"(?<![a-z])(lane|slot)|Lane|Slot|compiler_options|xla_", text), file
            assert {name for name in imports_of(file) if name.startswith("jhmm.engine")} <= offered, file


def test_the_recursions_never_ask_for_their_semiring():
    for file, text in SOURCES.items():
        if layer_of(file) == "chain":
            assert not re.search(r"semiring (is|==|in) |isinstance\(semiring", text), file


def test_loops_go_through_control():
    """Those of `jax.lax` would be unrolled by flat tracing, and fail inside `shard_map`."""
    for file, text in SOURCES.items():
        if layer_of(file) != "control":
            assert not re.search(r"lax\.(scan|map|while_loop|fori_loop|cond)\(", text), file


def test_the_version_is_the_installed_one():
    assert jhmm.__version__ == importlib.metadata.version("jhmm")


def test_public_functions_have_docstrings_and_no_module_of_the_same_name():
    """But for the three recursions, whose files are named for them. Importing those must not hide the functions."""
    recursions = ("forward", "backward", "viterbi")
    modules = {file.stem for file in PACKAGE.rglob("*.py")} - set(recursions)
    for package in (jhmm, jhmm.chain, jhmm.emissions, jhmm.transitions, jhmm.priors):
        for name in package.__all__:
            assert getattr(package, name).__doc__, name
            assert not (callable(getattr(package, name)) and name in modules), name
    for name in recursions:
        importlib.import_module(f"jhmm.chain.{name}")
        assert callable(getattr(jhmm.chain, name)), name


def test_importing_loads_no_extra_and_starts_no_device():
    """`jax.distributed.initialize` must still be possible afterwards."""
    code = "import sys, jax, jhmm; jax.config.update('jax_num_cpu_devices', 3); print('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "False\n"
