import datetime
import hashlib
import struct

import jax
import numpy as np
import pandas as pd
import pytest

import jaxonehot as joh

VALUES = [
    "JFK",
    "",
    "東京",
    b"\xff",
    "1",
    1,
    0,
    -1,
    2**63,
    2**64,
    -(2**70),
    0.5,
    np.inf,
    ("a", None),
]
BUCKETS = 2**31 - 1


def specified(feature, num_classes, seed):
    """The definition in the docstring of `hash_features`, in Python's integers."""

    def code(x):
        match x:
            case int() if -(2**63) <= x < 2**64:
                return x % 2**64
            case int():
                message = b"i" + str(x).encode()
            case str():
                message = b"s" + x.encode()
            case bytes():
                message = b"s" + x
            case float():
                message = b"f" + struct.pack("<d", x)
            case tuple():
                message = b"t" + b"".join(code(item).to_bytes(8, "little") for item in x)
            case None:
                message = b"n"
        return int.from_bytes(hashlib.blake2b(message, digest_size=8).digest(), "little")

    def mix(x):
        x %= 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    return mix(sum(mix(code((seed, k)) + code(v)) for k, v in feature.items())) % num_classes


def test_ids_never_change():
    """Trained tables depend on these numbers. If this fails, mend the code."""
    assert joh.hash_features(VALUES, BUCKETS).indices.tolist() == [
        *(1361379815, 343664200, 1891748481, 1929062020, 414478365, 742994331, 1448976078),
        *(64200849, 1760346421, 306918024, 1026626810, 26982265, 869288454, 976624066),
    ]
    data, features = {"origin": "JFK", "hour": 9, 3: 0.5}, ["origin", 3, ("origin", "hour", 3)]
    assert joh.hash_features(data, 2**20, features).indices.tolist() == [776595, 769297, 632719]
    assert joh.hash_features(data, 2**20, features, seed=7).indices.tolist() == [
        261837,
        185896,
        959216,
    ]


@pytest.mark.parametrize("seed", [0, 1, 2**70])
def test_ids_follow_the_specification(seed, rng):
    data = {"a": VALUES, "é": rng.integers(-(2**63), 2**63, len(VALUES))}
    features = [("a",), ("é",), ("a", "é")]
    rows = [{"a": a, "é": int(b)} for a, b in zip(*data.values(), strict=True)]
    expected = [[specified({k: r[k] for k in f}, 1009, seed) for f in features] for r in rows]
    assert joh.hash_features(data, 1009, features, seed=seed).indices.tolist() == expected


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float16, np.float64, object])
def test_equal_numbers_hash_alike(dtype):
    ids = joh.hash_features(np.array([1, -0.0]).astype(dtype), BUCKETS).indices
    assert ids.tolist() == [specified({"": x}, BUCKETS, 0) for x in (1, 0)]


def test_an_id_depends_on_its_own_feature_alone():
    frame = pd.DataFrame({"a": ["x", "y"], "b": ["y", "x"], "c": [1, None]})
    a, b, c = joh.hash_features(frame, BUCKETS).indices.T.tolist()
    x = joh.hash_features(frame[::-1], BUCKETS, ["b", ("a", "b"), ["b", "a"], ("a", "c")])
    b_again, ab, ba, ac = x.indices[::-1].T.tolist()
    assert (x.shape, b_again, ab) == ((2, BUCKETS), b, ba)
    assert c[1] == ac[1] == joh.PAD
    assert len({*a, *b, *ab, c[0], ac[0]}) == 8


@pytest.mark.parametrize("num_classes", [2**16, 65_537])
def test_a_grid_of_small_integers_collides_as_chance_would(num_classes):
    a, b = np.indices((256, 256))
    ids = joh.hash_features({"a": a, "b": b}, num_classes, [("a", "b")]).indices
    expected = num_classes * -np.expm1(-a.size / num_classes)
    assert abs(len(np.unique(ids)) - expected) < 4 * 80  # The standard deviation is 80.


def test_more_buckets_than_int32_holds():
    with jax.enable_x64():
        assert joh.hash_features("a", 2**62).indices == specified({"": "a"}, 2**62, 0)
    with pytest.raises(ValueError, match="64-bit ids"):
        joh.hash_features("a", 2**62)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (({"a": [1]}, 0), ValueError, "1 or more"),
        (({"a": [1]}, 9, ["b"]), ValueError, r"named 'b'.*\['a'\]"),
        ((pd.DataFrame([[1, 2]], columns=["a", "a"]), 9), ValueError, "the data has 2"),
        (({"a": [1]}, 9, "a"), TypeError, "must be a list"),
        (({"a": [1]}, 9, [()]), ValueError, "one column or more"),
        (({}, 9), ValueError, "one column or more"),
        (({"a": [1], "b": [1, 2]}, 9), ValueError, r"'a': \(1,\), 'b': \(2,\)"),
        (([1], 9, ["a"]), TypeError, "dict of columns"),
        (({"day": [datetime.date(2013, 1, 1)]}, 9), TypeError, "column 'day'.*astype"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        joh.hash_features(*arguments)


def test_traced_values_are_refused():
    with pytest.raises(TypeError, match=r"before jax\.jit"):
        jax.jit(lambda x: joh.hash_features(x, 9))(1)
