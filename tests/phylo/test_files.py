import gzip
import re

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
    "nexus with sets": NEXUS.format(
        "", "Bos_taurus ACGT{AG}(C,T)\nAC-TGA\ncat ACGTTTAC{ACGT}TGG [it's 12]\nA AC-T{g t}{CA}\nAC-T\nG{C}"
    )
    + "begin trees; tree t = (A[&p=1]:1[&m=1],cat,Bos_taurus); end; begin mrbayes; lset nst=6; end;",
    "maf": """track name=x
##maf version=1 scoring=none
# a comment

a score=1.0
s cat.chr1        0 8 + 99 ACGTTTAC
s Bos_taurus.Un.1 5 8 - 99 acgtRYAC
i Bos_taurus.Un.1 N 0 C 0
s A               0 7 + 99 AC-TKMAC

a
s cat.chr1        8 1 + 99 N
e A               7 5 + 99 I

a score=2
s A              12 3 + 99 TGC
q A                        999
s cat.chr1        9 3 + 99 TGG
s Bos_taurus.chrX 0 3 + 99 TGA""",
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


def test_names_with_punctuation_and_a_species_that_no_maf_block_has(file):
    tree = phylo.Tree(["HIV-1", "GCF_01.2", "Baird's"], [3, 3, 3])
    rows = dict(zip(tree.names, ROWS.values(), strict=True))
    matrix = "\n".join(map(" ".join, rows.items()))
    assert phylo.read_alignment(file(NEXUS.format("", matrix)), tree).to_sequences() == rows
    blocks = "##maf\na\ns GCF_01.2.chr1 0 2 + 9 AC\n\na\ns HIV-1.x 0 1 + 9 G\n"
    assert phylo.read_alignment(file(blocks), tree).to_sequences() == {
        "HIV-1": "--G",
        "GCF_01.2": "AC-",
        "Baird's": "---",
    }


def test_an_alignment_acts_as_its_columns(tmp_path):
    (tmp_path / "ROWS.FA.GZ").write_bytes(gzip.compress(FORMS["fasta"].encode()))
    alignment = phylo.read_alignment(str(tmp_path / "ROWS.FA.GZ"), TREE)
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
        (NEXUS.format("", "cat AC{AZ}"), "set {AZ} must list bases"),
        (NEXUS.format("transpose", "1 ACG"), "transposed"),
        (FORMS["nexus"] + FORMS["nexus"][6:], "2 NEXUS matrix"),
        (FORMS["maf"].replace("s A  ", "s cat.chr2"), "block 0, counted from 0: 'cat' has more than one row"),
        (FORMS["maf"][:-1], "block 2, counted from 0: .*same length"),
        (FORMS["maf"].replace("999\n", "999\n\n"), "2 rows lie outside any MAF block"),
        (FORMS["maf"].replace("cat.", "dog."), r"alignment: \['dog'\]"),
        ("##maf version=1", "no MAF block"),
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


def in_nexus(newick, before=""):
    return f"#NEXUS\nbegin trees;{before}\n  tree * 'best = one' [&lnP=-1] = [&U] {newick}\nend;\n"


both_formats = pytest.mark.parametrize("wrap", [str, in_nexus], ids=["Newick", "NEXUS"])


@both_formats
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("((a,b)95,(c,d)80);", "((a:0.1,b:0.1):0.1,(c:0.1,d:0.1):0.1);"),
        ("((a:1,b),c:4);", "((a:1.0,b:0.1):0.1,c:4.0);"),
        ("((a:0,b:0)0.9/87:0,c:0);", "((a:0.0,b:0.0):0.0,c:0.0);"),
        ("('a, b':1,\"c;[d]\":2,'(':3);", "('a, b':1.0,'c;[d]':2.0,'(':3.0);"),
        ("(a:\n  0.25,b:0.1\n25,c\n:2\n);", "(a:0.25,b:0.125,c:2.0);"),
        ("(a[&p=1]:0.1[&m=0.1],b[&p=1]:0.2[&m=0.2],c:0.4);", "(a:0.1,b:0.2,c:0.4);"),
        ("(a[&r={1,2},s=\"x;y\"]:[it's [nested]]1,[']'b':2);", "(a:1.0,b:2.0);"),
        ("(O'Neil:1,b:2,Baird's tapir:3,d:4);", "('O''Neil':1.0,b:2.0,'Baird''s tapir':3.0,d:4.0);"),
        ("(a_b:1,A_b:2,'c\\':3,HIV-1|x=y:4);", "(a_b:1.0,A_b:2.0,c\\:3.0,'HIV-1|x=y':4.0);"),
    ],
)
def test_newick_and_nexus_give_the_same_tree(wrap, text, expected):
    assert phylo.parse_tree(wrap(text)).to_newick() == expected


@both_formats
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("((a:1,b:2):3(c:1,d:2):4,e:1);", r"after .*\(a:1,b:2\):3., a comma is missing"),
        ("(a(b,c),d,e);", r"after .*\(a., a comma is missing"),
        ("((a,b)(c,d));", "a comma is missing"),
        ("((a,b):1 c,d);", "a comma is missing"),
        ("(a:1 b:2,c);", "a comma is missing"),
        ("(a\nb,c);", "a comma is missing"),
        ("(a 'b c',d);", "a comma is missing"),
        ("('a'b,c);", "a comma is missing"),
        ("(a:1b:2,c);", "'1b', but must be a number"),
        ("(a:1\nb:2,c);", "'1b', but must be a number"),
        ("(a:,b);", "'', but must be a number"),
        ("(a:nan,b);", "'nan', but must be a number"),
        ("(a:1:2,b);", "second length"),
        ("(a,b,);", "needs a name"),
        ("(a,(),b);", "needs a name"),
        ("(a,:1);", "needs a name"),
        ("(a,b),c;", "outside all parentheses"),
        ("(a,b));", "outside all parentheses"),
        ("(a,b)(c,d);", "outside the tree"),
        ("((a,b),c;", r"1 \( still open"),
        ("(a[x,b);", "comment .* is never closed"),
        ("(a],b);", "closes no comment"),
    ],
)
def test_a_malformed_tree_is_refused_at_its_fault(wrap, text, message):
    with pytest.raises(ValueError, match=message) as error:
        phylo.parse_tree(wrap(text))
    assert re.search(r"line \d+, column \d+", str(error.value))


def test_no_lost_punctuation_changes_a_tree_unnoticed():
    text = "(('a':1,'b':2):3,('c':4,('d':5,'e':6):7):8,'f':9);"
    for place in (place for place, letter in enumerate(text) if letter in "(),"):
        with pytest.raises(ValueError, match="line 1, column"):
            phylo.parse_tree(text[:place] + text[place + 1 :])


def test_the_numbers_of_species():
    expected, table = "((a:0.1,'b, c':0.1):0.1,HIV-1:0.1);", "translate 1 a,\n 2 'b, c', 3 HIV-1;"
    taxa = "#NEXUS\nbegin taxa; dimensions ntax=3; taxlabels HIV-1 a 'b, c'; end;"
    for text in [
        in_nexus("((1,2)3,3);", table),
        in_nexus("((1,'b, c'),3);", table),
        taxa + in_nexus("((2,3)1,1);")[6:],
        taxa + in_nexus("((1,2),3);", table)[6:],
        "3 1\n((a,'b, c'),HIV-1);",
    ]:
        assert phylo.parse_tree(text).to_newick() == expected
    for text, message in [
        (in_nexus("((1,2),4);", table), r"species \['4'\], which no translate table"),
        (in_nexus("((1,2)3);", table), r"\['HIV-1'\] stand as labels"),
        (in_nexus("(1,2);", "translate 1 a 2 b;"), "translate table at line 2"),
        (in_nexus("(1,2);", "translate 1 a, 1 b;"), "distinct numbers"),
        (in_nexus("(a,b);", "tree first = (a,b);"), "2 trees"),
        ("#NEXUS begin trees; tree (a,b); end;", "lacks its ="),
    ]:
        with pytest.raises(ValueError, match=message):
            phylo.parse_tree(text)


@both_formats
def test_a_deep_tree_with_odd_names_is_read_as_written(wrap):
    names = ["Baird's tapir", "(x:y)", "[1]", "007", "ñu", '"q"', "a\\", *map(str, range(2993))]
    tree = phylo.Tree(names, [3000, *range(3000, 5999), *range(3001, 5999)], np.random.default_rng(0).random(5998))
    again = phylo.parse_tree(wrap(tree.to_newick()))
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
