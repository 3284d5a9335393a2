"""The three primate fits, from the bare topology, beside PAML's baseml."""

import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import jhmm
from benchmarks.timing import best_times, timed
from jhmm import phylo

FROZEN = ("weights", "emission.substitution.frequencies")  # baseml takes the observed frequencies
COMMON = "seqfile = rows.phy\ntreefile = tree.nwk\noutfile = result\nnoisy = 0\nclock = 0\nkappa = 2\nfix_kappa = 0\n"


def starts(tree: phylo.Tree, alignment: phylo.Alignment) -> dict[str, tuple[jhmm.Mixture, str]]:
    """Return each starting model, with baseml's options for it."""
    hky, gamma = phylo.HKY85(2, phylo.observed_frequencies(alignment)), phylo.GammaRates(1, 4)
    return {
        "JC69": (jhmm.Mixture([1], phylo.Columns(tree, phylo.JC69())), "model = 0\nfix_alpha = 1\nalpha = 0\n"),
        "HKY85": (jhmm.Mixture([1], phylo.Columns(tree, hky)), "model = 4\nfix_alpha = 1\nalpha = 0\n"),
        "HKY85, 4 gamma classes": (
            jhmm.Mixture(gamma.weights, phylo.Columns(tree, hky, gamma)),
            "model = 4\nfix_alpha = 0\nalpha = 1\nncatG = 4\n",
        ),
    }


def baseml(folder: Path) -> float:
    """Run baseml on the files in a folder, and return its log-likelihood."""
    subprocess.run(["baseml", "baseml.ctl"], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return float(re.findall(r"lnL\(.*\): *(\S+)", (folder / "result").read_text())[0])


def run(data: Path) -> None:
    if shutil.which("baseml") is None:
        print("The primate fits are left out: baseml is not on the PATH. Debian has it in the package paml.")
        return
    topology = data / "primate_mtdna" / "brown.nwk"
    tree = phylo.read_tree(topology)
    alignment = phylo.read_alignment(topology.with_suffix(".fasta"), tree)
    rows = "".join(f"{name}  {letters}\n" for name, letters in alignment.to_sequences().items())

    print(
        "| Primate fit | log L | baseml, whole process | `fit_em`, first call | warm | `fit_gradient`, first | warm |"
    )
    print("| --- " * 7 + "|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "rows.phy").write_text(f"{len(tree.names)} {len(alignment)}\n{rows}")
        (folder / "tree.nwk").write_text(f"{len(tree.names)} 1\n{topology.read_text()}")
        for title, (model, options) in starts(tree, alignment).items():
            (folder / "baseml.ctl").write_text(COMMON + options)
            expected, first = baseml(folder), {}
            calls = {
                fit: functools.partial(fit, model, alignment, freeze=FROZEN) for fit in (jhmm.fit_em, jhmm.fit_gradient)
            }
            for fit, call in calls.items():
                result, first[fit] = timed(call)
                if not abs(result.log_likelihood - expected) < 0.01:
                    raise AssertionError(f"{title}: {fit.__name__} gives {result.log_likelihood}, baseml {expected}.")
            warm = best_times(calls | {baseml: functools.partial(baseml, folder)})
            ours = " | ".join(f"{first[fit]:.1f} s | {warm[fit] * 1e3:.0f} ms" for fit in calls)
            print(f"| {title} | {expected:.4f} | {warm[baseml] * 1e3:.0f} ms | {ours} |", flush=True)
    print()
