import gzip
import itertools

import pytest

from examples import word_vectors


def test_words_of_one_topic_end_up_close(rng):
    topics = [[f"{topic}{i}" for i in range(20)] for topic in "abcd"]
    words = [w for topic in rng.integers(4, size=100) for w in rng.choice(topics[topic], 500)]
    chosen = [word for topic in topics for word in topic[:4]]
    pairs = [(a, b, float(a[0] == b[0])) for a, b in itertools.combinations(chosen, 2)]
    # With a fifth of the pairs related, a perfect ranking scores 0.69.
    assert word_vectors.main(words, [*pairs, ("a0", "unseen", 1.0)], steps=100) > 0.65


def test_reading_text(tmp_path):
    text = "Café \\Caf\\, n. [1913 Webster]".encode()
    (tmp_path / "plain.txt").write_bytes(text)
    (tmp_path / "gcide.dict.dz").write_bytes(gzip.compress(text))
    assert word_vectors.read_words(tmp_path / "plain.txt") == ["café", "caf", "n", "webster"]
    assert word_vectors.read_words(tmp_path / "gcide.dict.dz") == ["café", "n"]
    with pytest.raises(SystemExit, match=r"absent\.txt.*apt-get install dict-gcide"):
        word_vectors.read_words(tmp_path / "absent.txt")


def test_too_short_a_text_is_refused():
    with pytest.raises(SystemExit, match="too short"):
        word_vectors.main(["a", "few", "words"], [], steps=1)
