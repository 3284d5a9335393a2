import gzip

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jhmm import phylo

TREE = phylo.Tree(["Bos_taurus", "cat", "A"], [3, 3, 3])
ROWS = {"Bos_taurus": "ACGTRYAC-TGA", "cat": "ACGTTTAC-TGG", "A": "AC-TKMAC-TGC"}
NEXUS = "#NEXUS\n[a note]\nbegin data;\ndimensions ntax=3 nchar=12;\nformat datatype=dna {};\nmatrix\n{}\n;\nend;\n"
FORMS = {
    "fasta": ">A\nAC-TKM\nAC-TGC\n\n>Bos_taurus a cow\nACGTRYAC-TGA\n>cat\nACGT TTAC -TGG",
    "fasta as typed": "\ufeff\r\n> Bos taurus \r\nacguryac?uga\r\n>cat\r\nACGTTTAC*TGG\r\n>A\r\nACNTKMACxTGC\r\n",
    "relaxed": " 3 12\nBos_taurus  ACGTRYAC-TGA\ncat ACGTTTAC-TGG\nA\tAC-TKMAC-TGC\n",
    "strict": "3 12\nBos taurusACGTRYAC-TGA\ncat       ACGTTTAC-T GG\nA         AC-TKMAC-TGC\n",
    "interleaved": "3 12 I\nBos_taurus ACGTRY\ncat ACGTTT\nA AC-TKM\n\nAC-TGA\nAC-TGG\n  AC-T GC\n",
    "strict sequential": "3 12\nBos_taurusACGTRY\nAC-TGA\ncat       ACGTTT\nAC-TGG\nA         AC-TKM\nAC-TGC\n",
    "paml": "3 12\n\nBos_taurus\nACGTRYAC-TG\nA\ncat\n....TT.....G\nA\nAC-TKMAC-TGC\n",
    "nexus": NEXUS.format("missing=? gap=-", "'Bos taurus' acguryac?uga\ncat ACGTTTAC-TGG\nA AC-TKMAC-TGC"),
    "nexus interleaved": NEXUS.format(
        "gap=~ matchchar=. interleave",
        "Bos_taurus ACGTRY\ncat ....TT\nA ..~.KM\n\nBos_taurus AC~TGA\ncat .....G\nA .....C",
    ),
}


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "sample").write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / "sample"

    return write


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_one_alignment(file, form):
    assert list(phylo.read_alignment(file(FORMS[form]), TREE).to_sequences().items()) == list(ROWS.items())


def test_an_alignment_acts_as_its_columns(tmp_path):
    (tmp_path / "rows.fa.gz").write_bytes(gzip.compress(FORMS["fasta"].encode()))
    alignment = phylo.read_alignment(str(tmp_path / "rows.fa.gz"), TREE)
    assert (len(alignment), alignment.shape, alignment.num_patterns) == (12, (12, 3), 8)
    assert_array_equal(alignment[2:5], [[2, 2, np.nan], [3, 3, 3], [4, 3, 8]])
    assert_array_equal(alignment[np.array([8, 0])], [[np.nan] * 3, [0] * 3])
    assert_allclose(phylo.observed_frequencies([alignment[:1], alignment[2:4]]), np.array([3, 0, 2, 3]) / 8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (">Bos_taurus\nAC\n>dog\nAC\n>Cat\nAC", r"alignment: \['Cat', 'dog'\]. Only in the tree: \['A', 'cat'\]"),
        (">Bos_taurus\nAC\n>cat\nACG\n>A\nAC", r"differ in length: \{'cat': 3\}"),
        (">Bos_taurus\nAC\n>cat\nAC\n>A\nAC\n>cat\nGG", r"\['cat'\] occur more than once"),
        (">Bos_taurus\nAC\n>cat\nAÉ\n>A\nAC", "'cat' has 'É' at column 1"),
        ("3 2\nBos_taurus AC\ncat A\nA AC", r"differ in length: \{'cat': 1\}"),
        ("4 2\nBos_taurus AC\ncat AC\nA AC", "promises 4 rows"),
        (NEXUS.format("", "Bos_taurus ACGTRYAC-TGA\nA AC-TKMAC-TGC\ncat ACGT"), r"length: \{'cat': 4\}"),
        (NEXUS.format("", "'Bos taurus' AC\nA AC-TKMAC-TGCC\ncat ACGTTTAC-TGG"), "'Bos taurus': 2, 'A': 13"),
        (NEXUS.format("", "cat ACGTRYAC-TGA\nA AC-TKMAC-TGC\ncat ACGTRYAC-TGA"), "more than once"),
        ("#NEXUS\nbegin taxa; end;", "no NEXUS matrix"),
        ("", "FASTA begins with >"),
        (">cat\nAC".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_alignment_is_named(file, text, message):
    with pytest.raises(ValueError, match=f"Cannot read .*sample: .*{message}"):
        phylo.read_alignment(file(text), TREE)


@pytest.mark.parametrize(
    "text",
    [
        "((a:0.001,'b c':0.1):0.25,d:2,e:0);",
        "\ufeff[&U] (\r\n (a :  1.e-3, b c)95:.25,\r\n d:[&rate=1,x=2]2., e:0\r\n)root:0.5\r\n",
        "(((a:1E-3,'b c'):0.25,d:+2,e:0.0):7);",
        "#NEXUS\nbegin trees;\ntranslate 1 a, 2 'b c', 3 d, 4 e;\ntree t = [&U] ((1:0.001,2:0.1):0.25,3:2,4:0);\nend;",
    ],
)
def test_every_form_gives_one_tree(file, text):
    tree = phylo.read_tree(file(text))
    assert tree.to_newick() == "((a:0.001,'b c':0.1):0.25,d:2.0,e:0.0);"
    assert (tree.node("d"), tree.node("a", "b c"), tree.node("a", "b c", "e")) == (2, 4, 5)


def test_a_deep_tree_with_odd_names_is_read_as_written():
    names = ["Baird's tapir", "(x:y)", "[1]", "007", "ñu", *map(str, range(2995))]
    tree = phylo.Tree(names, [3000, *range(3000, 5999), *range(3001, 5999)], np.random.default_rng(0).random(5998))
    again = phylo.parse_tree(tree.to_newick())
    assert (again.names, again.parents) == (tree.names, tree.parents)
    assert_array_equal(again.lengths, tree.lengths)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("((a,b),c;", "not valid Newick"),
        ("(a,b);\n(a,b);", "2 trees"),
        ("", "0 trees"),
        ("(a,b,a);", r"\['a'\] occur more than once"),
        ("(a,,b);", "needs a name"),
        ("(a:0.1,b:-0.2);", "above 'b' has the length -0.2"),
        ("(a:0.1x,b:1);", "'0.1x', but must be a number"),
        ("('a,b);", "never closed"),
        ("a;", "at least two"),
    ],
)
def test_a_bad_tree_is_named(file, text, message):
    with pytest.raises(ValueError, match=f"Cannot read .*sample: .*{message}"):
        phylo.read_tree(file(text))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"Cannot read .*absent\.nwk"):
        phylo.read_tree(tmp_path / "absent.nwk")
