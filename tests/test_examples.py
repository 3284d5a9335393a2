"""The examples, and the code in the README and the manual, run as they stand."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

import jhmm
from examples import distributed

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run(monkeypatch, capsys):
    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        importlib.import_module(f"examples.{name}").main()
        return capsys.readouterr().out

    return run_example


def number_after(label, text):
    return float(re.search(rf"{label} (-?[\d.]+\d|\d)", text)[1])


def test_earthquakes(run):
    output = run("earthquakes")
    assert number_after("Log-likelihood:", output) == pytest.approx(-328.527, abs=1.1e-3)
    assert "Active years: 1905-1910, 1942-1950, 1968-1970" in output


def test_speakers(run, data_dir):
    assert number_after("Right on", run("speakers", data_dir / "japanese_vowels")) >= 0.97 * 370


def test_returns(run, data_dir):
    output = run("returns", data_dir / "sp500_daily" / "sp500_daily.csv")
    assert number_after("return", output) == -7.11  # 27 October 1997


def test_lambda_phage(run, data_dir):
    output = run("genome", data_dir / "genomes" / "lambda_phage.fasta")
    assert "48502 bases" in output
    start, stop = max((int(a), int(b)) for a, b in re.findall(r"(\d+) to +(\d+): 5", output) if int(a) < 1000)
    assert 21_000 < stop - start < 23_000  # the left arm is rich in G and C


@pytest.mark.exhaustive
def test_e_coli(run, data_dir):
    output = run("genome", data_dir / "genomes" / "ecoli_536.fasta.gz")
    counts = np.array([1_222_723, 1_251_581, 1_243_439, 1_221_177])
    assert "CONVERGED" in output
    assert number_after("4938920 bases, log-likelihood", output) > counts @ np.log(counts / counts.sum()) + 10_000


def test_alignment(run):
    assert number_after("frame:", run("alignment")) > 0.95


def test_optax_loop(run):
    output = run("optax_loop")
    assert [number_after("Means:", output), number_after("and", output)] == pytest.approx([0, 3], abs=0.1)


@pytest.mark.exhaustive
def test_many_series(run):
    output = run("many_series")
    assert output.startswith("1000 of 1000")
    assert number_after("states:", output) < 0.15


def test_animal_track(run):
    output = run("animal_track")
    assert [number_after("step:", output), number_after("rest and", output)] == pytest.approx([0.1, 1.2], rel=0.1)
    assert [number_after(f"{degrees} degrees:", output) for degrees in (12, 28)] == pytest.approx([0.31, 0.04], rel=0.3)


def test_choices(run):
    output = run("choices")
    assert abs(number_after("engaged:", output) - 4) < 2 * number_after("error", output) < 1
    assert number_after("mice:", output) == pytest.approx(1, rel=0.3)
    assert number_after("each mouse", output) < number_after("pooled", output) - 10


def test_daily_cycle(run):
    assert number_after("day:", run("daily_cycle")) < 0.12  # the mean itself varies by a factor of 2.7


def test_federal_funds(run, data_dir):
    output = run("federal_funds", data_dir / "markov_switching" / "fedfunds.csv")
    assert number_after("Log-likelihood:", output) == pytest.approx(-264.711, abs=2e-3)


def test_disease_progression(run, data_dir):
    """The figures are those of the manual of the R package msm."""
    output = run("disease_progression", data_dir / "multi_state" / "cav.csv")
    assert "CONVERGED" in output
    assert [number_after(f"{name} lasts", output) for name in ("healthy", "mild", "severe")] == [5.87, 1.64, 2.29]
    onset = re.search(r"rates\[0, 1\] +(\S+) +\S+ +(\S+) +(\S+)", output).groups()
    assert list(map(float, onset)) == pytest.approx([0.12787, 0.11135, 0.14684], rel=1e-3)


def test_latent_classes(run, data_dir):
    assert "Classes: 3, log-likelihood -293.705, BIC 697.14" in run(
        "latent_classes", data_dir / "latent_class" / "carcinoma.csv"
    )


@pytest.mark.exhaustive
def test_chorales(run, data_dir):
    factorial, plain = map(
        float, re.findall(r"loss ([\d.]+)", run("chorales", data_dir / "jsb_chorales", "--chains", 2))
    )
    assert max(factorial, plain) < 11  # independent notes give 11.06


@pytest.mark.exhaustive
def test_life_courses(run, data_dir):
    output = run("life_courses", data_dir / "biofam" / "biofam.csv.gz")
    assert (
        number_after("Coupled chains: log-likelihood", output)
        > number_after("Independent chains: log-likelihood", output) + 500
    )
    assert number_after("married", output) > 5 * number_after("single", output)


def test_behaviour(run):
    assert number_after("Frames matched:", run("behaviour")) > 0.9


@pytest.mark.filterwarnings("ignore::FutureWarning:arviz")
def test_gibbs_chains(run, data_dir):
    """The rates of the maximum likelihood are 15.4 and 26.0."""
    output = run("gibbs_chains", data_dir / "earthquakes" / "earthquakes.csv")
    assert [number_after("Rates:", output), number_after("and", output)] == pytest.approx([15.4, 26], abs=0.6)
    assert number_after("R-hat", output) < 1.02


def test_sprinkler(run):
    output = run("sprinkler")
    assert [number_after("clear", output), number_after("cloudy", output)] == pytest.approx([0.5, 0.1], abs=0.04)


def test_two_processes_give_the_result_of_one():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    command = [sys.executable, distributed.__file__]
    output = subprocess.run(command, env=environment, capture_output=True, text=True, check=True, timeout=600).stdout
    start = jhmm.HMM(*distributed.START, jhmm.emissions.Normal([1, 2], [1, 1]))
    alone = jhmm.fit_em(start, distributed.local_sequences(0) + distributed.local_sequences(1))
    assert number_after("on 4 devices:", output) == pytest.approx(float(alone.log_likelihood), abs=5e-3)


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if python_blocks(page)],
    ids=lambda page: page.name,
)
def test_code_in_the_docs(page, tmp_path, monkeypatch):
    """A page's blocks run in order, a `print(...)  # text` must print that text, and the page shows what it saves."""
    monkeypatch.chdir(tmp_path)
    source, printed = "\n".join(python_blocks(page)), []
    exec(compile(source, str(page), "exec"), {"print": lambda *values: printed.append(" ".join(map(str, values)))})
    assert printed == re.findall(r"^print\(.*\)  # (.*)$", source, re.MULTILINE)
    plt.close("all")
    for picture in tmp_path.iterdir():
        assert f"images/{picture.name})" in page.read_text(encoding="utf-8")
        assert (ROOT / "docs" / "images" / picture.name).is_file()
