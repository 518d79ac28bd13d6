"""`Vocabulary.extend`."""

import collections
import datetime
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import jaxonehot as joh
from tests.labels.containers import CONTAINERS, KINDS


@pytest.mark.parametrize("seed", range(6))
def test_old_ids_stay_and_new_labels_follow_by_count(seed):
    rng = np.random.default_rng(seed)
    first, second = ((rng.zipf(1.5, 200) + shift).tolist() for shift in (0, 5))
    min_count, room = int(rng.integers(1, 3)), int(rng.integers(12))
    old = joh.Vocabulary.fit(first, unknown="?" if seed % 2 else None)
    labels = old.labels

    new = old.extend(second, min_count=min_count, max_size=len(old) + room)
    counts = collections.Counter(value for value in second if value not in first)
    ranked = sorted((-count, value) for value, count in counts.items() if count >= min_count)
    assert new.labels == (*labels, *(value for _, value in ranked[:room]))
    assert (old.labels, new.unknown) == (labels, old.unknown)
    assert new.encode(first).tolist() == old.encode(first).tolist()


def test_unknown_values_keep_their_id_in_every_stored_form(tmp_path):
    vocabulary = joh.Vocabulary(["a"], unknown="?").extend(["b", "?", "?", None])
    vocabulary.save(tmp_path / "labels.json")
    loaded = joh.Vocabulary.load(tmp_path / "labels.json")
    for each in vocabulary, loaded, pickle.loads(pickle.dumps(vocabulary)):
        assert each.labels == ("a", "?", "b")
        assert each.encode(["never seen", "b"]).tolist() == [1, 2]


def test_a_stored_vocabulary_of_the_first_format_extends():
    old = joh.Vocabulary.load(Path(__file__).with_name("vocabulary_format_1.json"))
    assert old.extend(["a new label", *old.labels]).labels == (*old.labels, "a new label")


def test_an_unknown_label_can_be_added():
    assert joh.Vocabulary(["a"]).extend(["b", "c"], max_size=3, unknown="?").labels == tuple("ab?")
    assert joh.Vocabulary(["a"]).extend(["b"], unknown="a").encode(["z", "b"]).tolist() == [0, 1]


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_known_label_is_known_in_every_container(container):
    for name, kind in KINDS.items():
        old = joh.Vocabulary(kind.labels[:-1], unknown="?")
        new = old.extend(CONTAINERS[container]([None, *kind.labels], kind))
        assert new.encode(kind.labels).tolist() == [*range(len(old) - 1), len(old)], name
        assert len(new) == len(old) + 1, name


def test_a_column_of_lists():
    assert joh.Vocabulary(["b"]).extend([["a", "c"], None, ["c", "b"]]).labels == tuple("bca")


def test_a_day_and_its_midnight_stay_one_label():
    old = joh.Vocabulary([datetime.date(2013, 1, 1)])
    assert old.extend([datetime.datetime(2013, 1, 1)]) == old


@pytest.mark.parametrize(
    "values, options, message",
    [
        (["c"], {"max_size": 2}, "must be 3 or more, got 2"),
        (["c"], {"unknown": "other"}, r"'\?'.*'other'"),
        ("cd", {}, "list"),
    ],
)
def test_refusals(values, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        joh.Vocabulary(["a", "b"], unknown="?").extend(values, **options)


@pytest.mark.parametrize("labels", [list(range(200_000)), list(map("w{}".format, range(200_000)))])
def test_extending_and_encoding_allocate_nothing_for_the_old_labels(labels):
    old = joh.Vocabulary(labels, unknown="?")
    new = -1 if labels[0] == 0 else "new"
    tracemalloc.start()
    ids = [old.extend([new, labels[5]]).encode([new, labels[7], "x"]).tolist() for _ in range(2)]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert ids == [[200_001, 7, 200_000]] * 2
    assert peak < 50_000


def test_many_extensions_that_branch_equal_one_list(rng):
    versions = [(joh.Vocabulary([], unknown="?"), ["?"])]
    for _ in range(300):
        vocabulary, labels = versions[-rng.integers(1, min(len(versions), 3) + 1)]
        values = sorted(set(rng.integers(0, 2000, rng.integers(9)).tolist()))
        new = [value for value in values if value not in labels]
        versions.append((vocabulary.extend(values), labels + new))
    for vocabulary, labels in versions[::10]:
        plain = joh.Vocabulary(labels, unknown="?")
        assert list(vocabulary) == labels and (vocabulary, hash(vocabulary)) == (plain, hash(plain))
        expected = [labels.index(value) if value in labels else 0 for value in range(0, 2000, 7)]
        assert vocabulary.encode(list(range(0, 2000, 7))).tolist() == expected
