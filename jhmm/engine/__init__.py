"""Runs the steps of `jhmm.chain` over data. It is private, and the rest of jhmm uses only the names below.

Callers see *rows*: all steps along one axis, in which each sequence is one slice and the rest is padding. How rows
are laid out, which arithmetic runs, and what the compiler is told are all decided in here, from shapes alone.
"""

from jhmm.engine.arithmetic import sums_over_rows
from jhmm.engine.beta import log_beta
from jhmm.engine.calls import compiled, rehearse
from jhmm.engine.draws import drawn_statistics
from jhmm.engine.exact import filter_rows, for_derivatives, in_log_space, log_normalizers
from jhmm.engine.layout import shared_size
from jhmm.engine.loops import repeat
from jhmm.engine.packing import Marks, Packed, pack
from jhmm.engine.partition import log_partitions
from jhmm.engine.paths import best_path, draw_paths, simulate_path
from jhmm.engine.program import is_outermost, mapped
from jhmm.engine.ranking import ranked_paths
from jhmm.engine.sharding import Shards, distribute, summed
from jhmm.engine.smoothing import expectations, marginals, pair_marginals

__all__ = [
    "Marks",
    "Packed",
    "Shards",
    "best_path",
    "compiled",
    "distribute",
    "draw_paths",
    "drawn_statistics",
    "expectations",
    "filter_rows",
    "for_derivatives",
    "in_log_space",
    "is_outermost",
    "log_beta",
    "log_normalizers",
    "log_partitions",
    "mapped",
    "marginals",
    "pack",
    "pair_marginals",
    "ranked_paths",
    "rehearse",
    "repeat",
    "shared_size",
    "simulate_path",
    "summed",
    "sums_over_rows",
]
