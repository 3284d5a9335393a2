"""Run a compiled loop in short spells, between which Python can hear Ctrl-C and show progress."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jhmm.extras import import_extra

SPELL = 0.25  # seconds


def pace(resume: Callable[[Any, int], Any], state: Any, max_steps: int, progress: bool) -> Any:
    """Repeat `resume(state, the most steps to take)` while any of `state.going` is true."""
    bar = import_extra("tqdm.auto", "progress").tqdm(total=max_steps, unit="step") if progress else None
    stride = 1
    with contextlib.nullcontext() if bar is None else bar:
        while True:
            began = time.perf_counter()
            state = resume(state, stride)
            going = np.any(jax.device_get(state.going))
            if bar is not None:
                steps, objectives = jax.device_get((state.run.num_steps, state.run.evaluation.objective))
                bar.set_postfix(objective=f"{np.fmax.reduce(objectives, None):.6g}", refresh=False)
                bar.update(int(np.max(steps)) - bar.n)
            if not going:
                return state
            if jax.process_count() == 1:  # several processes must all take the same spells
                stride = max(1, min(8 * stride, max_steps + 1, int(stride * SPELL / (time.perf_counter() - began))))
