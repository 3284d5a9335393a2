"""Progress, and Ctrl-C."""

import subprocess
import sys

import chex

import jhmm
from tests.models import BASE, gaussian_pair

ENDLESS = """
import os, signal, threading, numpy as np, jhmm
model = jhmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], jhmm.emissions.Poisson([1, 2]))
data, options = jhmm.batch([np.arange(50_000) % 3]), {"max_steps": 1_000_000, "tol": -np.inf}
jhmm.fit_em(model, data, max_steps=1_000_000, tol=1.0)
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    jhmm.fit_em(model, data, **options)
except KeyboardInterrupt:
    print("stopped")
"""


def test_ctrl_c_stops_a_fit_that_would_take_an_hour():
    assert (
        subprocess.run([sys.executable, "-c", ENDLESS], capture_output=True, text=True, timeout=120).stdout
        == "stopped\n"
    )


def test_progress_shows_on_request_and_changes_nothing(capsys):
    quiet = jhmm.fit_em(gaussian_pair(), BASE, max_steps=30, tol=-float("inf"))
    assert capsys.readouterr().err == ""
    chex.assert_trees_all_equal(
        jhmm.fit_em(gaussian_pair(), BASE, max_steps=30, tol=-float("inf"), progress=True), quiet
    )
    assert "30/30" in capsys.readouterr().err
