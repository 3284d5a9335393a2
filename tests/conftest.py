import gc
import os
from pathlib import Path

import jax
import pytest

from jhmm.engine import calls

MAPS = Path("/proc/self/maps")

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(50_000, 20, 100)  # tracing makes many objects, and cached programs make each collection long

# Suites in which nearly every case compiles a model of its own. CI runs them after the README's quick command.
LONG_SUITES = (
    "analysis/test_residuals.py",
    "analysis/test_uses.py",
    "bayes/",
    "chain/test_associative.py",
    "chain/test_long.py",
    "chain/test_tiles.py",
    "continuous/test_published.py",
    "continuous/test_training.py",
    "emissions/test_conformance.py",
    "extending/",
    "interop/",
    "kinds/",
    "learning/test_optimum.py",
    "learning/test_published_models.py",
    "phylo/test_columns.py",
    "phylo/test_published.py",
    "test_every_model.py",
    "test_examples.py",
    "test_transforms.py",
    "transitions/",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(LONG_SUITES):
            item.add_marker(pytest.mark.exhaustive)


@pytest.fixture(scope="session")
def data_dir():
    if not os.environ.get("JHMM_DATA"):
        pytest.skip("JHMM_DATA is not set to the folder of test data")
    return Path(os.environ["JHMM_DATA"]).resolve()


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture
def fresh_programs():
    calls.kept.cache_clear()
    yield calls.kept.cache_clear
    calls.kept.cache_clear()


@pytest.fixture(autouse=True)
def _free_compiled_code():
    """Each compiled program holds memory maps, of which Linux gives a process about 65,000."""
    yield
    if MAPS.exists() and MAPS.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
