import collections
import datetime
import errno
import json
import os
import pickle
import resource
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxonehot as joh

FIXTURE = Path(__file__).parent / "vocabulary_format_1.json"
STORED = joh.Vocabulary(
    [
        "cat",
        "1",
        1,
        False,
        2.5,
        "café",
        "東京",
        "two\r\nlines",
        b"\xff",
        2**64 + 1,
        ("JFK", 9, None),
    ],
    unknown="<unk>",
)


def test_order_is_kept_and_unknown_comes_last_unless_listed():
    assert joh.Vocabulary(["z", "a"], unknown="?").labels == ("z", "a", "?")
    listed = joh.Vocabulary(["?", "z"], unknown="?")
    assert (list(listed), len(listed), listed.unknown) == (["?", "z"], 2, "?")
    assert listed.encode(["z", "new"]).tolist() == [1, 0]
    assert [x in listed for x in ("z", b"z", "new", None)] == [True, True, False, False]


@pytest.mark.parametrize(
    ("labels", "error", "message"),
    [
        (["a", "b", "a"], ValueError, r"'a' at position \[2\] repeats the one at \[0\].*fit"),
        (["a", b"a"], ValueError, "repeats"),
        ([1, True], ValueError, "repeats"),
        (["a", None], ValueError, r"position \[1\] is missing"),
        (np.array([np.nan]), ValueError, "is missing"),
        ([["a", "b"]], ValueError, "one axis"),
        ("vocabulary.json", TypeError, "Vocabulary.load"),
        ({"a", "b"}, TypeError, "sorted"),
        ({"a": 1, "b": 0}, TypeError, "order of their ids"),
        (3, TypeError, "got 3"),
    ],
)
def test_bad_labels(labels, error, message):
    with pytest.raises(error, match=message):
        joh.Vocabulary(labels)


def test_an_unknown_label_is_named_with_its_position():
    with pytest.raises(ValueError, match=r"'eel' at position \[1, 0\]: 2 of 4.*default="):
        joh.Vocabulary(["cat"]).encode([["cat", "cat"], ["eel", "ant"]])


@pytest.mark.parametrize(("held", "given"), [(1, "1"), ("1", 1.0), ("a", "A "), ("é", "e\u0301")])
def test_the_error_shows_a_label_that_looks_alike(held, given):
    with pytest.raises(ValueError, match="Unknown label") as error:
        joh.Vocabulary([held]).encode([given])
    assert f"It holds {held!a}, which is not {given!a}" in str(error.value)


def test_default_overrides_the_unknown_label():
    vocabulary = joh.Vocabulary(["a"], unknown="?")
    assert vocabulary.encode(["x", None], default="a").tolist() == [0, -1]
    assert vocabulary.encode(["x", "a"], default=None).tolist() == [-1, 0]
    with pytest.raises(ValueError, match=r"default must be one of the labels.*'b'"):
        vocabulary.encode(["a"], default="b")


@pytest.mark.parametrize("seed", range(10))
def test_fit_matches_counting_by_hand(seed):
    rng = np.random.default_rng(seed)
    words = [f"w{i}" for i in rng.zipf(1.5, 200)]
    min_count, max_size = rng.integers(1, 5), rng.integers(1, 20)
    ranked = sorted((-words.count(w), w) for w in set(words) if words.count(w) >= min_count)
    expected = (*(w for _, w in ranked[: max_size - 1]), "?")
    rows = [words[:7], [], np.array(words[7:])]
    for data in (words, words[::-1], rows, pd.Series(rows), collections.Counter(words)):
        fitted = joh.Vocabulary.fit(data, min_count=min_count, max_size=max_size, unknown="?")
        assert fitted.labels == expected
    assert fitted.decode(fitted.encode(words)).tolist() == [
        w if w in expected else "?" for w in words
    ]


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA])
def test_fit_skips_missing_rows(missing):
    rows = [missing, ["a", "b"], missing, [], np.array(["b"]), [None]]
    assert joh.Vocabulary.fit(rows).labels == ("b", "a")
    assert joh.Vocabulary.fit([rows, missing]).labels == ("b", "a")


def test_fit_takes_split_text_with_gaps():
    assert joh.Vocabulary.fit(pd.Series(["a b", None, "b"]).str.split()).labels == ("b", "a")


def test_fit_merges_equal_labels_and_orders_mixed_ties():
    data = [("a", 1), "b", 10, ("a", None), 9, b"z", "z", "?", "?", "?"]
    expected = ("z", 9, 10, "b", ("a", 1), ("a", None), "?")
    assert joh.Vocabulary.fit(data, unknown="?").labels == expected


def test_bad_fits():
    with pytest.raises(ValueError, match="max_size counts the unknown"):
        joh.Vocabulary.fit(["a"], max_size=0, unknown="?")
    with pytest.raises(TypeError, match="min_count"):
        joh.Vocabulary.fit(["a"], min_count=0.1)
    with pytest.raises(TypeError, match="split"):
        joh.Vocabulary.fit("some text")
    with pytest.raises(ValueError, match=r"position \[1\] is 'bc'.*row of one"):
        joh.Vocabulary.fit([["a"], "bc"])


def test_decode_keeps_types_and_follows_the_id_policy():
    assert joh.Vocabulary([5, 7]).decode([1, 0]).dtype == int
    assert joh.Vocabulary([5, 7]).decode([1, joh.PAD]).tolist() == [7, None]
    assert joh.Vocabulary([1, "1", (1, 2)]).decode([[0, 1, 2]]).tolist() == [[1, "1", (1, 2)]]
    assert joh.Vocabulary([2**70]).decode([0]).tolist() == [2**70]
    assert joh.Vocabulary([(1, 2), (3, 4)]).decode(1) == (3, 4)
    with pytest.raises(ValueError, match=r"id -2 at position \[0\]"):
        joh.Vocabulary([5, 7]).decode([-2])


def test_equality_pickling_and_repr():
    copy = pickle.loads(pickle.dumps(STORED))
    assert (copy, hash(copy)) == (STORED, hash(STORED))
    assert joh.Vocabulary(STORED.labels) != STORED
    assert joh.Vocabulary(["a", "b"]) != joh.Vocabulary(["b", "a"])
    assert repr(joh.Vocabulary(["a"], unknown="?")) == "Vocabulary(['a', '?'], unknown='?')"
    assert repr(joh.Vocabulary(range(99))) == "Vocabulary([0, 1, 2, 3, 4, 5, ...], size=99)"


def test_format_1_loads_and_is_what_save_writes(tmp_path):
    loaded = joh.Vocabulary.load(FIXTURE)
    assert loaded == STORED
    assert list(map(type, loaded)) == list(map(type, STORED))
    STORED.save(tmp_path / "v.json")
    assert (tmp_path / "v.json").read_text("utf-8") == FIXTURE.read_text("utf-8")


@pytest.mark.parametrize("labels", [[], np.array([3, 1]), np.array([b"a"]), [("a", ("b", 0.1))]])
def test_round_trip(labels, tmp_path):
    joh.Vocabulary(labels).save(str(tmp_path / "v.json"))
    assert joh.Vocabulary.load(tmp_path / "v.json") == joh.Vocabulary(labels)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_byte_order_marks_and_windows_line_ends(encoding, newline, tmp_path):
    (tmp_path / "v.json").write_text(FIXTURE.read_text("utf-8"), encoding, newline=newline)
    assert joh.Vocabulary.load(tmp_path / "v.json") == STORED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"cat\ndog\n", "not JSON.*line 1"),
        ('{"format": 1, "labels": ["é"]}'.encode("cp1252"), "Save it as UTF-8"),
        (["cat"], 'no "format"'),
        ({"format": 2, "labels": []}, "format 2.*upgrade"),
        ({"format": 1, "labels": "cat"}, 'a list of "labels"'),
        ({"format": 1, "labels": [], "unkown": "?"}, "unkown"),
        ({"format": 1, "labels": ["a", "a"]}, "repeats"),
        ({"format": 1, "labels": [{"a": 1}]}, "cannot be a label"),
        ({"format": "1", "labels": []}, "bare number, got '1'"),
        ({"format": True, "labels": []}, "bare number, got True"),
        ({"format": 1, "unknown": "?", "labels": ["a", "other"]}, r"'\?', which is not among"),
        ({"format": 1, "unknown": "1", "labels": [1]}, "'1', which is not among"),
        ({"format": 1, "unknown": np.nan, "labels": ["a"]}, "nan, which is not among"),
        ({"format": 1, "labels": ["a", None]}, r"position \[1\] is missing"),
        (b'{"format": 1, "labels": ["a"], "labels": ["b"]}', '"labels" 2 times'),
        (b'{"format": 1, "unknown": "a", "labels": ["a"], "unknown": null}', '"unknown" 2 times'),
        (b'{"format": 1, "labels": ["a", "b"', "not JSON"),
        (b"", "not JSON"),
    ],
)
def test_a_bad_file_is_named(content, message, tmp_path):
    path = tmp_path / "bad.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    with pytest.raises(ValueError, match=rf"bad\.json.*{message}"):
        joh.Vocabulary.load(path)


@pytest.mark.parametrize("label", [datetime.date(2013, 1, 1), ("a", np.inf)])
def test_a_failed_save_keeps_the_old_file(label, tmp_path):
    STORED.save(tmp_path / "v.json")
    with pytest.raises(TypeError, match=r"position \[1\] cannot be saved"):
        joh.Vocabulary(["a", label]).save(tmp_path / "v.json")
    assert joh.Vocabulary.load(tmp_path / "v.json") == STORED


def refuse(monkeypatch, name, code):
    """Permissions would not do, since they do not bind a superuser."""

    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(name, fail)


@pytest.mark.parametrize(
    ("name", "code"),
    [("tempfile.mkdtemp", errno.EACCES), ("pathlib.Path.replace", errno.EBUSY)],
    ids=["read-only folder", "mounted file"],
)
def test_a_file_that_cannot_be_replaced_is_written_in_place(name, code, tmp_path, monkeypatch):
    path = tmp_path / "v.json"
    STORED.save(path)
    refuse(monkeypatch, name, code)
    for vocabulary in (joh.Vocabulary(range(1000)), STORED):
        vocabulary.save(path)
        assert joh.Vocabulary.load(path) == vocabulary
    assert path.read_bytes() == FIXTURE.read_bytes()
    with pytest.raises(OSError, match=r"new\.json"):
        STORED.save(tmp_path / "new.json")


@pytest.mark.parametrize("case", ["new file", "old file", "read-only folder"])
def test_a_full_disk_changes_nothing(case, tmp_path, monkeypatch):
    path = tmp_path / "v.json"
    if case != "new file":
        STORED.save(path)
    if case == "read-only folder":
        refuse(monkeypatch, "tempfile.mkdtemp", errno.EACCES)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    large = joh.Vocabulary(range(10_000))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"too large.*v\.json"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            large.save(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_saving_keeps_links_and_permissions(tmp_path):
    path = tmp_path / "v.json"
    plain = tmp_path / "plain"
    plain.touch()
    joh.Vocabulary(["old"]).save(path)
    assert path.stat().st_mode == plain.stat().st_mode

    path.chmod(0o640)
    link = tmp_path / "latest.json"
    link.symlink_to(path)
    STORED.save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    assert joh.Vocabulary.load(path) == STORED


def test_saving_to_a_pipe_writes_into_it(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        STORED.save(tmp_path / "pipe")
        assert pipe.read() == FIXTURE.read_bytes()


def test_a_missing_folder_is_reported_with_the_given_path(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent.v\.json"):
        STORED.save(tmp_path / "absent" / "v.json")


def test_a_pickle_that_names_the_labels_package_opens():
    assert pickle.loads(FIXTURE.with_name("vocabulary_format_2.pickle").read_bytes()) == STORED
