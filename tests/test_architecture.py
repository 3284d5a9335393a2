import ast
import subprocess
import sys
from pathlib import Path

import jhmm

PACKAGE = Path(jhmm.__file__).parent
LAYERS = """struct extras numerics memory summaries clustering data chain parameters priors transitions emissions
    durations models inference learning analysis tagging phylo plot interop storage testing"""


def test_imports_point_only_upwards():
    layers = LAYERS.split()
    for file in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = layers.index(file.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jhmm"):
                assert layers.index(node.module.split(".")[1]) <= own, f"{file} imports {node.module}"


def test_public_functions_have_docstrings_and_no_module_of_the_same_name():
    modules = {file.stem for file in PACKAGE.rglob("*.py")}
    for package in (jhmm, jhmm.chain, jhmm.emissions, jhmm.transitions, jhmm.priors):
        for name in package.__all__:
            assert getattr(package, name).__doc__, name
            assert not (callable(getattr(package, name)) and name in modules), name


def test_importing_loads_no_extra_and_starts_no_device():
    """`jax.distributed.initialize` must still be possible afterwards."""
    code = "import sys, jax, jhmm; jax.config.update('jax_num_cpu_devices', 3); print('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "False\n"
