"""Everything about tagging that needs no model."""

import gzip
import itertools

import jax
import numpy as np
import pytest

from jhmm import tagging
from jhmm.tagging.attributes import collect_features, look_up_features
from jhmm.tagging.spans import is_iob1


def by_name(names, matrix):
    return [{names.strings[i]: row[i] for i in np.flatnonzero(row)} for row in matrix.toarray()]


ITEMS = [
    {"word": "a:b", "title": True, "digit": False, "length": 2.5, "count": np.int64(3), b"raw": b"\xc3\xa9"},
    {"left": {"word": np.str_("x"), "far": {"score": -1}, "tags": ["p", "q"]}, "set": {"r", "s"}, "none": []},
    ["word:a:b", "other:2"],
    [],
]
EXPECTED = [
    {"word:a:b": 1, "title": 1, "length": 2.5, "count": 3, "raw:é": 1},
    {"left:word:x": 1, "left:far:score": -1, "left:tags:p": 1, "left:tags:q": 1, "set:r": 1, "set:s": 1},
    {"word:a:b": 1, "other:2": 1},
    {},
]


def test_features_by_name():
    names, matrix = collect_features([ITEMS[:1], [], ITEMS[1:]])
    assert by_name(names, matrix) == EXPECTED
    assert by_name(names, look_up_features([[["title", "unseen", "title"]]], names)) == [{"title": 2}]


@pytest.mark.parametrize("form", [list, tuple, np.array, np.float32, jax.device_put])
def test_a_vector_gives_a_feature_for_each_entry(form):
    vector, single = (form(np.array(values)) for values in ([0.5, 0, -2], [3.0]))
    names, matrix = collect_features([[{"v": vector, "left": {"v": single}}, vector, {"m": [vector, single]}]])
    assert by_name(names, matrix) == [
        {"v:0": 0.5, "v:2": -2, "left:v:0": 3},
        {"0": 0.5, "2": -2},
        {"m:0:0": 0.5, "m:0:2": -2, "m:1:0": 3},
    ]


def test_an_array_of_strings_is_a_list_of_features():
    assert by_name(*collect_features([[{"ends": np.array(["g", "og"])}]])) == [{"ends:g": 1, "ends:og": 1}]


def test_crfsuite_reads_the_same_features():
    items = pytest.importorskip("pycrfsuite").ItemSequence(ITEMS).items()
    assert [{name: value for name, value in item.items() if value} for item in items] == EXPECTED


def test_vocabulary():
    words = tagging.Vocabulary(np.array(["1", "nan", "", "1"]))
    assert words.decode(words.encode(["", "nan", "2"])) == ["", "nan", None]
    with pytest.raises(ValueError, match="place 1 is 3"):
        words.decode([0, 3])
    with pytest.raises(ValueError, match="one string"):
        words.encode("nan")


def test_accuracies():
    truth, found = [["a", "a", "a", "b"], [], ["b", "a", None]], [[0, 0, 1, 0], [], np.array([2, 1, 5])]
    assert tagging.many_to_one_accuracy(truth, found) == 5 / 6
    assert tagging.one_to_one_accuracy(truth, found) == 3 / 6
    assert tagging.accuracy(truth, [["a", "b", "a", "b"], [], ["a", "a", "a"]]) == 4 / 6
    # The greedy assignment, of class 0 to "a", gets only 3.
    assert tagging.one_to_one_accuracy([list("aaabbaa")], [list("0000011")]) == 4 / 7


@pytest.mark.parametrize(
    "tags", ["B-A I-A B-A O B-B", "I-A I-A B-A O I-B", "B-A E-A S-A O S-B", "B-A L-A U-A O U-B", "I-A E-A I-A O E-B"]
)
def test_every_scheme_marks_the_same_spans(tags):
    assert tagging.to_spans(tags.split()) == [(0, 2, "A"), (2, 3, "A"), (4, 5, "B")]


def test_span_scores():
    truth, found = [["B-A", "I-A", "B-B"], ["B-A"]], [["B-A", "I-A", "I-A"], ["B-A"]]
    assert tagging.span_scores(truth, found) == (1 / 2, 1 / 3, 2 / 5)
    assert tagging.span_f1([["O"]], [["O"]]) == 0
    with pytest.raises(ValueError, match="sentence 0 of predicted: The tag 'INTJ'"):
        tagging.span_f1([["O"]], [["INTJ"]])


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("I-A I-A B-A O I-B", True),
        ("O I-A I-B", True),
        ("I-A ? B-A", True),
        ("B-A I-A B-A", False),
        ("O ? I-A", False),
        ("I-A B-B", False),
        ("I-A E-A", False),
    ],
)
def test_the_tags_show_whether_they_are_iob1(tags, expected):
    assert is_iob1([[], [None if tag == "?" else tag for tag in tags.split()]]) == expected


@pytest.mark.parametrize(("roles", "iob1"), [("BI", False), ("BI", True), ("BIES", False)])
def test_allowed_paths_are_the_sets_of_spans(roles, iob1):
    names = ["O", *(f"{role}-{kind}" for role in roles for kind in "AB")]
    forbidden = set(tagging.forbidden_moves(names, iob1=iob1))
    paths = itertools.product(range(len(names)), repeat=3)
    allowed = [path for path in paths if not forbidden & set(itertools.pairwise((None, *path, None)))]
    spans = {tuple(tagging.to_spans([names[state] for state in path])) for path in allowed}
    assert len(spans) == len(allowed) == 3**3 + 2 * 2 * 3 + 2  # single words, a span of two, or one of three


CONLLU = """# text = #1 can't
1\t#1\t_\tNUM\tCD\t_\t0\troot\t_\t_
2-3\tcan't\t_\t_\t_\t_\t_\t_\t_\t_
2\tca\tcan\tAUX\tMD\t_\t1\taux\t_\t_
3\tn't\tnot\tPART\t_\t_\t1\tadvmod\t_\t_
3.1\tgo\tgo\tVERB\tVB\t_\t_\t_\t1:conj\t_

1\t_\t_\tSYM\tNFP\t_\t0\troot\t_\t_
2\t10  000 €\t_\tNUM\tCD\t_\t1\tdep\t_\t_
"""


def test_reading_conllu(tmp_path):
    pytest.importorskip("conllu")
    file = tmp_path / "TEXT.CONLLU.GZ"
    file.write_bytes(gzip.compress(CONLLU.replace("\n", "\r\n").encode("utf-8-sig")))
    words = [["#1", "ca", "n't"], ["_", "10  000 €"]]
    assert tagging.read_conllu(file) == (words, [["NUM", "AUX", "PART"], ["SYM", "NUM"]])
    assert tagging.read_conllu(file, "xpos")[1] == [["CD", "MD", None], ["NFP", "CD"]]


def test_reading_words_and_tags(tmp_path):
    file = tmp_path / "text.tsv"
    file.write_text('Word\tNOUN\n"\t"\n \n\n#\tSYM')
    assert tagging.read_tagged(file) == ([["Word", '"'], ["#"]], [["NOUN", '"'], ["SYM"]])
    for text, message in [("Word\tTag\na\tDET", "line 1 is the header"), ('"a"\t"DET"', 'tag "DET" in quotes')]:
        file.write_text(text)
        with pytest.raises(ValueError, match=f"text.tsv.*{message}"):
            tagging.read_tagged(file)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CONLLU.replace("\n\n", "\n").encode(), "line 7, has the id 1, but 4 is due"),
        (CONLLU.replace("\tAUX", "").encode(), "line 4.*10 fields"),
        (CONLLU.replace("3.1", "x").encode(), "line 6"),
        (CONLLU.encode("utf-16"), "as UTF-8"),
        (b"# nothing\n", "no words"),
    ],
    ids=["no blank line", "short line", "bad id", "encoding", "empty"],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    pytest.importorskip("conllu")
    (file := tmp_path / "text.conllu").write_bytes(content)
    with pytest.raises(ValueError, match=f"text.conllu.*{message}"):
        tagging.read_conllu(file)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tagging.fit_hmm([["a"], ["b", "c"]], [["X"], ["X"]]), r"sentence 1 .*2 words, \['b', 'c'\], but 1"),
        (lambda: tagging.fit_crf([[["a"]], [["b"]]], [["X"], []]), "sentence 1"),
        (lambda: tagging.accuracy([["X"]], [["X"], []]), "1 sentences of true tags, but 2"),
        (lambda: tagging.fit_hmm(["a b"], [["X", "Y"]]), "Split text into words"),
        (lambda: tagging.fit_hmm([["a", np.nan]], [["X", "Y"]]), "sentence 0, word 1 is nan"),
        (lambda: tagging.fit_hmm([[]], [[]]), "no data"),
        (lambda: tagging.fit_crf([["a"]], [[None]]), "every tag is None"),
        (lambda: tagging.fit_crf([[{"f": None}]], [["X"]]), "sentence 0, word 0: the feature 'f' is None"),
        (lambda: tagging.fit_crf([[{"f": np.nan}]], [["X"]]), "must be finite"),
        (lambda: tagging.fit_crf([[["a"], "b"]], [["X", "Y"]]), "word 1: the features are 'b'"),
        (lambda: tagging.fit_crf([list("abc")], [["B-A", "O", "I-A"]], spans=True), "word 2, 'I-A' follows 'O'"),
        (lambda: tagging.fit_crf([[{"v": np.array([1, np.nan])}]], [["X"]]), "word 0: the feature 'v:1' is nan"),
        (lambda: tagging.fit_crf([[{"v": [1.0, "a"]}]], [["X"]]), "mixes strings and numbers"),
        (lambda: tagging.fit_crf([["a"]], [["X"]], forbidden=[("X", "Y")]), "forbidden holds"),
        (lambda: tagging.fit_unsupervised(None, [["a"]]), "exactly one"),
        (lambda: tagging.fit_unsupervised(None, [["a"]], dictionary={"a": []}), "maps 'a'"),
    ],
)
def test_errors_name_the_place(call, message):
    with pytest.raises(ValueError, match=message):
        call()
