"""The main table: each task on each workload, as a ratio to the fastest peer."""

import dataclasses
import functools
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jhmm
from benchmarks import contenders, workloads
from benchmarks.contenders import TASKS
from benchmarks.timing import best_times, timed
from benchmarks.workloads import Workload


@dataclasses.dataclass
class Measurement:
    """One task on one model. Times are in seconds."""

    peer: str
    peer_time: float
    time: float
    time_float64: float
    first_call: float
    packing: float
    memory: int  # bytes of arguments, temporaries and results
    gradient: float | None  # its time over this one, for the EM step

    @property
    def ratio(self) -> float:
        return self.peer_time / self.time


def check_agreement(task: str, ours: Any, theirs: Any, work: Workload) -> None:
    """Raise unless jhmm's result is hmmlearn's, which is in float64."""
    if task == "Viterbi":
        states = ours.states if work.name == "many" else ours.states.to_rows()
        same = np.mean(np.ravel(states) == np.concatenate(theirs[0]))
        np.testing.assert_array_less(0.999, same, "paths differ by more than ties explain")
        return
    total = np.asarray(ours[1] if task == "EM step" else ours, float).sum()
    np.testing.assert_allclose(total, theirs[0], rtol=1e-5)
    if task == "EM step":
        # hmmlearn makes up values for a state that is hardly visited, so compare the states that are.
        model, data = contenders.jhmm_model(work), contenders.jhmm_data(work)
        counts = contenders.mapped(jhmm.e_step, work.name)(model, data).transition
        visited = np.asarray(counts).sum(-1).reshape(theirs[1].shape[:2]) > 1
        for mine, reference in zip(
            (ours[0].transition.matrix, jax.tree.leaves(ours[0].emission)[0]), theirs[1:], strict=True
        ):
            np.testing.assert_allclose(np.reshape(mine, reference.shape)[visited], reference[visited], atol=2e-4)


_whole = functools.cache(jax.jit)


def measure(work: Workload) -> dict[str, Measurement]:
    peers = {"hmmlearn": contenders.hmmlearn_calls(work), "Dynamax": contenders.dynamax_calls(work)}
    functions, model = contenders.jhmm_functions(work), contenders.jhmm_model(work)
    data, packing = timed(lambda: contenders.jhmm_data(work))
    with jax.enable_x64():
        model64, data64 = contenders.jhmm_model(work), contenders.jhmm_data(work)

    def in_float64(function: Any) -> Any:
        with jax.enable_x64():
            return function(model64, data64)

    results = {}
    for task in TASKS:
        calls = {"jhmm": functools.partial(functions[task], model, data)}
        calls["float64"] = functools.partial(in_float64, functions[task])
        ours, first_call = timed(calls["jhmm"])
        theirs = peers["hmmlearn"][task]()
        for result in (ours, calls["float64"]()):
            check_agreement(task, result, theirs, work)
        rivals = {name: peer[task] for name, peer in peers.items() if peer}
        if "Dynamax" in rivals and task != "Viterbi":
            total = np.asarray(rivals["Dynamax"]()[0], float).sum()
            if not np.isclose(total, theirs[0], rtol=1e-3):
                print(f"{work.name}, {task}: Dynamax gives {total:.1f} for {theirs[0]:.1f}, and is timed all the same.")
        if task == "EM step":
            calls["gradient"] = functools.partial(functions["Gradient"], model, data)
        times = best_times(calls | rivals)
        peer = min(rivals, key=times.__getitem__)
        use = _whole(functions[task]).lower(model, data).compile().memory_analysis()
        memory = use.argument_size_in_bytes + use.temp_size_in_bytes + use.output_size_in_bytes
        gradient = times["gradient"] / times["jhmm"] if task == "EM step" else None
        results[task] = Measurement(
            peer, times[peer], times["jhmm"], times["float64"], first_call, packing, memory, gradient
        )
    return results


def run(names: Iterable[str], data: Path | None) -> None:
    """Print, for each workload and task, the worse of the two kinds of model."""
    print("| Workload | Task | Ratio | Peer, ms | jhmm, ms | float64, ms | First call, s | Packing, ms | Memory, MB |")
    print("| --- " * 9 + "|")
    em_ratios, gradients = [], {}
    for name in names:
        kinds = [measure(workloads.make(name, kind, data)) for kind in workloads.KINDS]
        jax.clear_caches()
        for task in TASKS:
            each = [kind[task] for kind in kinds]
            worst = min(each, key=lambda measurement: measurement.ratio)
            print(
                f"| {name} | {task} | {worst.ratio:.1f}x | {worst.peer} {worst.peer_time * 1e3:.1f} "
                f"| {worst.time * 1e3:.1f} | {worst.time_float64 * 1e3:.1f} | {each[0].first_call:.1f} "
                f"| {worst.packing * 1e3:.0f} | {worst.memory / 1e6:.0f} |",
                flush=True,
            )
        em_ratios.append(min(kind["EM step"].ratio for kind in kinds))
        gradients[name] = max(kind["EM step"].gradient for kind in kinds)
    print(f"\nGeometric mean of the EM ratios: {statistics.geometric_mean(em_ratios):.1f}x")
    print("A gradient, in EM steps: " + ", ".join(f"{name} {cost:.2f}" for name, cost in gradients.items()))
