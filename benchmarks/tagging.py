"""Tagging the English Web Treebank: a CRF beside python-crfsuite, and the accuracy of each tagger."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax

from benchmarks.timing import peak_memory
from jhmm import tagging

L2 = 0.1


def read(data: Path, part: str) -> tuple[list[list[str]], list[list[str]]]:
    return tagging.read_tagged(data / "ud_english_ewt" / f"{part}.tsv.gz")


def reference_features(sentence: list[str]) -> list[list[str]]:
    lower = ["<s>", *(word.lower() for word in sentence), "</s>"]
    return [
        [
            "bias",
            f"word={own}",
            *(f"suffix{size}={own[-size:]}" for size in (1, 2, 3)),
            f"prefix2={own[:2]}",
            f"title={word.istitle()}",
            f"upper={word.isupper()}",
            f"digit={word.isdigit()}",
            f"before={before}",
            f"after={after}",
        ]
        for word, before, own, after in zip(sentence, lower, lower[1:], lower[2:], strict=False)
    ]


def with_jhmm(features: list[Any], tags: list[Any], held_out: list[Any]) -> tuple[list[float], list[Any]]:
    start = time.perf_counter()
    tagger = jax.block_until_ready(tagging.fit_crf(features, tags, l2=L2))
    seconds, weights = time.perf_counter() - start, tagger.model.features.weights.size + tagger.model.transition.size
    return [float(tagger.objective), int(tagger.num_steps), weights, seconds], tagging.tag(tagger, held_out)


def with_crfsuite(features: list[Any], tags: list[Any], held_out: list[Any]) -> tuple[list[float], list[Any]]:
    import pycrfsuite

    with tempfile.TemporaryDirectory() as folder:
        start, file = time.perf_counter(), str(Path(folder) / "model")
        options = {"c1": 0, "c2": L2, "feature.possible_states": True, "feature.possible_transitions": True}
        trainer = pycrfsuite.Trainer("lbfgs", options, verbose=False)
        for pair in zip(features, tags, strict=True):
            trainer.append(*pair)
        trainer.train(file)
        seconds, log = time.perf_counter() - start, trainer.logparser
        figures = [log.last_iteration["loss"], log.last_iteration["num"], log.featgen_num_features, seconds]
        tagger = pycrfsuite.Tagger()
        with tagger.open(file):
            return figures, [tagger.tag(sentence) for sentence in held_out]


CONTENDERS = {"jhmm": with_jhmm, "CRFsuite": with_crfsuite}


def contend(name: str, data: str) -> None:
    """Run in a process of its own, so that it compiles, and the peak resident memory is this job's."""
    (sentences, tags), (held_out, truth) = read(Path(data), "train"), read(Path(data), "test")
    features, held_out = list(map(reference_features, sentences)), list(map(reference_features, held_out))
    figures, predicted = CONTENDERS[name](features, tags, held_out)
    print(json.dumps([*figures, tagging.accuracy(truth, predicted), peak_memory()]))


def run(data: Path) -> None:
    """Print both libraries' results on the reference features. Times run from strings to a trained tagger."""
    print("| CRF | Objective | Steps | Weights | Seconds | Accuracy | Peak GB |\n" + "| --- " * 7 + "|")
    results = []
    for name in CONTENDERS:
        output = subprocess.check_output([sys.executable, "-m", __name__, name, str(data)], text=True)
        objective, steps, weights, seconds, accuracy, peak = json.loads(output)
        row = f"{objective:.2f} | {steps} | {weights:,} | {seconds:.1f} | {accuracy:.2%} | {peak / 1e9:.2f}"
        print(f"| {name} | {row} |", flush=True)
        results.append((objective, seconds))
    ours, theirs = results
    print(f"\njhmm's objective differs by {ours[0] / theirs[0] - 1:+.3%}, in {ours[1] / theirs[1]:.2f} of the time\n")


def accuracies(data: Path) -> None:
    """Print the test accuracy of each tagger, with its default settings."""
    (sentences, tags), (held_out, truth) = read(data, "train"), read(data, "test")
    dictionary: dict[str, set[str]] = {}
    for words, own in zip(sentences, tags, strict=True):
        for word, tag in zip(words, own, strict=True):
            dictionary.setdefault(word, set()).add(tag)
    key = jax.random.key(0)
    trainers = {
        "Supervised HMM": lambda: tagging.fit_hmm(sentences, tags),
        "CRF, default features": lambda: tagging.fit_crf(sentences, tags),
        "Unsupervised HMM, tag dictionary": lambda: tagging.fit_unsupervised(key, sentences, dictionary=dictionary),
    }
    for name, train in trainers.items():
        print(f"{name}: {tagging.accuracy(truth, tagging.tag(train(), held_out)):.2%}", flush=True)
    found = tagging.tag(tagging.fit_unsupervised(key, sentences, 50), held_out)
    many, one = tagging.many_to_one_accuracy(truth, found), tagging.one_to_one_accuracy(truth, found)
    print(f"Unsupervised HMM, 50 states: {many:.2%} many-to-one, {one:.2%} one-to-one")


if __name__ == "__main__":
    contend(*sys.argv[1:])
