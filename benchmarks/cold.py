"""50 EM steps on `batch` in a new process, with imports and compilation."""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import workloads
from benchmarks.timing import best_times

LOAD = "import pickle, sys, numpy as np; initial, matrix, means, x = pickle.load(open(sys.argv[1], 'rb'))\n"
PROGRAMS = {
    "jhmm": """import jhmm
model = jhmm.HMM(initial, matrix, jhmm.emissions.DiagonalGaussian(means, np.ones(means.shape)))
assert jhmm.fit_em(model, jhmm.batch(x), max_steps=50, tol=-np.inf).num_steps.item() == 50""",
    "hmmlearn": """from hmmlearn.hmm import GaussianHMM
model = GaussianHMM(len(initial), n_iter=50, tol=-np.inf, init_params="", implementation="scaling")
model.startprob_, model.transmat_, model.means_, model.covars_ = initial, matrix, means, np.ones(means.shape)
assert model.fit(np.concatenate(x), [x.shape[1]] * len(x)).monitor_.iter == 50""",
}


def run() -> None:
    work = workloads.make("batch", "dense")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "batch.pickle"
        file.write_bytes(pickle.dumps((work.initial, work.matrix, work.emission, np.stack(work.sequences))))
        commands = {name: [sys.executable, "-c", LOAD + program, file] for name, program in PROGRAMS.items()}
        calls = {
            name: lambda c=command: subprocess.run(c, check=True, capture_output=True)
            for name, command in commands.items()
        }
        times = best_times(calls, rounds=0)
    print(
        f"{__doc__} jhmm {times['jhmm']:.1f} s, hmmlearn {times['hmmlearn']:.1f} s: "
        f"{times['jhmm'] / times['hmmlearn']:.2f} of its time"
    )
