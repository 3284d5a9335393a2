import copy
import datetime
import errno
import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jhmm
from jhmm import emissions, phylo, transitions
from tests import zoo
from tests.models import FAMILIES, STICKY, STRUCTURES, gaussian_pair, random_model, unit


@jhmm.register_type
class Cauchy(emissions.Density):
    centres: jax.Array = emissions.parameter("location")

    def logpdf(self, x):
        return -jnp.log(jnp.pi * (1 + (x - self.centres) ** 2))


def stacked(*trees):
    return jax.tree.map(lambda *leaves: jnp.asarray(np.stack(leaves)), *trees)


def fit_of(model):
    return jhmm.Fit(model, *map(jnp.asarray, (-3.5, np.array([-4, -3.5, np.nan]), 1, 0)))


def version_1():
    model = jhmm.HMM(
        [0.75, 0.25],
        transitions.Sparse([[0, 1], [1, 1]], [[0.5, 0.5], [1, 0]]),
        emissions.Independent({"x": emissions.Normal([0, 3], [2, 2], tied=True), "n": emissions.Poisson([1, 5])}),
    )
    return model.replace(final=[0, 1])


LABELS = ("a", 1, 2.5, None, (1, ("b", 2)), np.int8(4), np.str_("é"), b"\0", frozenset({3}), datetime.date.max)
THINGS = {
    **{name: case.model for name, case in zoo.CASES.items()},
    **{name: random_model(np.random.default_rng(0), name, harsh=True) for name in FAMILIES},
    **{name: random_model(np.random.default_rng(0), structure=name, harsh=True) for name in STRUCTURES},
    "exact deaths": gaussian_pair().replace(transition=transitions.Continuous([[0, 2], [0, 0]], exact=[1])),
    "stationary": gaussian_pair(jhmm.Stationary()),
    "chain": jhmm.MarkovChain.from_counts(np.array([[-1, -1, 0], [-1, 0, 2], [0, 2, 1]]), np.ones(3), 3, 0.5),
    "chain of order 0": jhmm.MarkovChain.from_counts(np.array([[0], [2]]), np.ones(2), 3),
    "CRF": jhmm.CRF.zeros(jhmm.SparseFeatures(np.ones((3, 2))), forbidden=[(0, 1), (None, 1)]),
    "tagger": jax.device_put(jhmm.tagging.fit_hmm([["é", "b"]], [["X", "Y"]])),
    "tree": jhmm.Mixture(
        [0.5, 0.5], phylo.Columns(phylo.Tree(["a", "b"], [2, 2]), phylo.JC69(), phylo.GammaRates(1, 2))
    ),
    "own family": jhmm.Mixture([0.5, 0.5], Cauchy([0, 1])),
    "fit": fit_of(gaussian_pair()),
    "selection": jhmm.Selection(2, (1, 2), jnp.asarray(np.array([np.inf, 3.0])), fit_of(gaussian_pair())),
    "stack of stacks": stacked(*[stacked(gaussian_pair(), gaussian_pair([1, 0]))] * 3),
    "classifier": jhmm.Classifier(LABELS, jhmm.normalize(np.ones(10)), stacked(*[fit_of(gaussian_pair())] * 10)),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert repr(actual) == repr(expected)  # which shows the order of dicts, and the types of labels
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert isinstance(ours, jax.Array)
        assert (ours.dtype, ours.shape, ours.tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes())


def rewrite(path, edit=lambda text: text, write=np.savez, **members):
    with np.load(path) as file:
        members = {"header": np.frombuffer(edit(file["header"].tobytes().decode()).encode(), np.uint8)} | members
        members = dict(file) | members
    write(path, **members)


def refused(path, cause, **options):
    with pytest.raises(ValueError, match=cause) as error:
        jhmm.load(path, **options)
    assert str(path) in str(error.value)


@pytest.mark.parametrize("name", THINGS)
def test_round_trips_are_exact(name, path):
    thing = THINGS[name]
    jhmm.save(path, thing)
    for returned in (jhmm.load(path), pickle.loads(pickle.dumps(thing)), copy.deepcopy(thing)):
        assert_identical(returned, thing)


def test_dict_order_and_key_types_survive(path):
    parts = [
        emissions.ZeroInflated([0.1, 0], emissions.Gamma([1, 2], [3, 4])),
        emissions.Mixture([[0.5, 0.5], [0.25, 0.75]], emissions.StudentT([0, 1], [1, 1], [3, 4])),
        emissions.LinearRegression([[1], [2]], [0, 1], [1, 1], tied=True, columns=["größe"]),
    ]
    for keys in (["z", "a.b/$", "m"], [7, 2, 5]):
        model = jhmm.HMM([0.6, 0.4], STICKY, emissions.Independent(dict(zip(keys, parts, strict=True))))
        jhmm.save(path, model)
        assert list(jhmm.load(path).emission.parts) == keys
        assert_identical(jhmm.load(path), model)


def test_a_slice_of_an_alignment_is_saved_with_its_own_patterns(path):
    jhmm.save(path, phylo.Alignment.from_sequences({"a": "AC-GC", "b": "TR--R"})[1:])
    assert jhmm.load(path).to_sequences() == {"a": "C-GC", "b": "R--R"}
    rewrite(path, **{"0": np.float32([0, 2])})
    refused(path, "has no pattern")


def test_the_file_of_version_1_still_loads():
    assert_identical(jhmm.load(Path(__file__).parent / "version_1" / "sparse.npz"), version_1())


def test_the_path_is_used_as_given_through_a_link_and_keeps_its_mode(tmp_path):
    target, link = tmp_path / "model", tmp_path / "latest"
    jhmm.save(str(target), gaussian_pair())
    target.chmod(0o640)
    link.symlink_to(target)
    jhmm.save(link, version_1())
    assert sorted(os.listdir(tmp_path)) == ["latest", "model"]
    assert target.stat().st_mode & 0o777 == 0o640
    assert_identical(jhmm.load(target), version_1())


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    jhmm.save(path, gaussian_pair())
    before = path.read_bytes()

    def fill_the_disk(file, **arrays):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device", file.name)

    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="No space") as error:
        jhmm.save(path, version_1())
    assert (error.value.errno, error.value.filename) == (errno.ENOSPC, str(path))
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("folder", ["absent", "model.npz"])
def test_saving_into_what_is_no_folder_names_the_target(path, folder):
    jhmm.save(path, gaussian_pair())
    target = path.parent / folder / "best.npz"
    with pytest.raises(ValueError, match="create it first") as error:
        jhmm.save(target, gaussian_pair())
    assert str(error.value).startswith(f"Cannot save to {target}: there is no folder {target.parent}")
    assert isinstance(error.value, FileNotFoundError)


def test_float64_is_never_silently_rounded(path):
    with jax.enable_x64():
        model = jhmm.Mixture([0.1, 0.9], emissions.Normal([1e9 + 1, 0], [1e-50, 1]))
        jhmm.save(path, model)
        assert_identical(jhmm.load(path), model)
        precise = gaussian_pair()
    refused(path, "float64")
    refused(path, "scales", allow_rounding=True)
    jhmm.save(path, precise)
    assert_identical(jhmm.load(path, allow_rounding=True), gaussian_pair())


def test_what_cannot_be_loaded_is_not_saved(path):
    class Unknown(Cauchy):
        pass

    doubled = jax.tree.map(lambda values: 2 * values, gaussian_pair())
    odd = THINGS["classifier"].replace(classes=(*LABELS[1:], object()))
    for thing, cause in [
        (jhmm.Mixture([1], Unknown([0])), "register_type"),
        (doubled, "sum of"),
        (stacked(gaussian_pair(), doubled), "model 1 of the stack"),
        (odd, "no form for a object"),
        ({"a": 1}, "must be a model"),
        (jhmm.batch([[1]]), "no model"),
    ]:
        with pytest.raises(ValueError, match=cause):
            jhmm.save(path, thing)
    with pytest.raises(ValueError, match="path comes first"):
        jhmm.save(gaussian_pair(), path)
    with pytest.raises(ValueError, match="outside jit"):
        jax.eval_shape(lambda model: jhmm.save(path, model), gaussian_pair())
    with pytest.raises(ValueError, match="no regular file"):
        jhmm.save(path.parent, gaussian_pair())
    with pytest.raises(ValueError, match="belongs to"):
        jhmm.register_type(Unknown, name="Cauchy")
    assert not os.listdir(path.parent)


def test_truncated_or_damaged_files_never_give_another_model(path):
    jhmm.save(path, gaussian_pair())
    whole = path.read_bytes()
    for size in range(0, len(whole), 97):
        path.write_bytes(whole[:size])
        refused(path, "truncated")
    for place in range(0, len(whole), 7):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            loaded = jhmm.load(path)
        except ValueError as error:
            assert str(path) in str(error)
        else:  # such as a time stamp
            assert_identical(loaded, gaussian_pair())


def test_foreign_files(path):
    refused(path, "no such file")
    refused(path.parent, "no regular file")
    path.write_bytes(pickle.dumps(gaussian_pair()))
    refused(path, "no .npz")
    np.savez(path, x=np.ones(3))
    refused(path, "not written by jhmm.save")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version":1', '"version":2', "newer.*upgrade"),
        ("emissions.Normal", "collections.Counter", "does not have"),
        ("emissions.Normal", "data.Batch", "does not have"),
        ("emissions.Normal", "user.Mine", "register_type"),
        ("emissions.Normal", "emissions.Poisson", "has the fields"),
        ('"tied":false', '"tied":{"list":[]}', "damaged"),
        ('{"array":3}', '{"array":2}', "damaged"),
        ('{"array":3}', '[{"float":"0x1p0"},{"float":"0x1p0"}]', "wrong kind"),
        ('"final":null', '"final":' + "[" * 100_000 + "]" * 100_000, "damaged"),
    ],
    ids=lambda text: text[:20],
)
def test_edited_headers(path, old, new, cause):
    jhmm.save(path, gaussian_pair())
    rewrite(path, lambda text: text.replace(old, new))
    refused(path, cause)


def test_edited_arrays(path):
    for thing, members, cause in [
        (gaussian_pair(), {"3": np.float32([1, -1])}, "scales at index 1 is -1"),
        (gaussian_pair(), {"0": np.float32([1, 0, 0])}, "number of states"),
        (gaussian_pair(), {"0": np.array([None, None])}, "only numbers"),
        (THINGS["chain"], {"1": np.ones(6, np.float32)}, "sum to 1"),
        (THINGS["fit"], {"7": np.int32(9)}, "unknown status"),
        (THINGS["classifier"], {"0": np.float32([1])}, "for each class"),
    ]:
        jhmm.save(path, thing)
        rewrite(path, **members)
        refused(path, cause)


def test_oversized_files_are_refused_unread(path):
    jhmm.save(path, gaussian_pair())
    refused(path, "too large.*max_bytes", max_bytes=1000)
    rewrite(path, write=np.savez_compressed)
    assert_identical(jhmm.load(path), gaussian_pair())
    rewrite(path, write=np.savez_compressed, **{"0": np.zeros(5_000_000, np.float32)})
    refused(path, "would unpack to 20,00")

    claim = io.BytesIO()
    np.lib.format.write_array_header_1_0(claim, {"descr": "|u1", "fortran_order": False, "shape": (10**13,)})
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("header.npy", claim.getvalue())
    refused(path, "claims the shape")


def test_numpy_alone_reads_a_file(path):
    jhmm.save(path, jhmm.Mixture([1], unit(4)))
    with np.load(path) as file:
        name, fields = json.loads(file["header"].tobytes())["content"]["struct"]
        assert name == "models.Mixture"
        assert file[str(fields["emission"]["struct"][1]["means"]["array"])].tolist() == [4]
