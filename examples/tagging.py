"""Tag parts of speech with an HMM and with a CRF.

The argument is a folder with train.tsv.gz and test.tsv.gz, whose lines hold a word, a tab and a tag.
"""

import argparse
from pathlib import Path

from jhmm import tagging


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sentences", type=int, help="use only this many of each file")
    options = parser.parse_args()
    sentences, tags = (part[: options.sentences] for part in tagging.read_tagged(options.folder / "train.tsv.gz"))
    held_out, truth = (part[: options.sentences] for part in tagging.read_tagged(options.folder / "test.tsv.gz"))

    new = ["The", "zorbs", "were", "glimbing", "quickly", "."]
    for name, fit in (("HMM", tagging.fit_hmm), ("CRF", tagging.fit_crf)):
        tagger = fit(sentences, tags)
        *predicted, guessed = tagging.tag(tagger, [*held_out, new])
        print(f"{name} accuracy {tagging.accuracy(truth, predicted):.4f}")
        print(" ", *(f"{word}/{tag}" for word, tag in zip(new, guessed, strict=True)))


if __name__ == "__main__":
    main()
