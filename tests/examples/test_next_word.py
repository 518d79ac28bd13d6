import numpy as np
import pytest

from examples import next_word


def chain(rng, length):
    """Each of 200 words is followed by one of two others, so the least perplexity is 2."""
    return [f"w{word}" for word in np.cumsum(rng.choice([1, 7], length)) % 200]


def test_the_sampled_model_learns_what_follows_each_word(rng):
    scores = next_word.main(chain(rng, 8_000), steps=100)
    perplexity, recall = scores["Sampled softmax"]
    assert 1.9 < perplexity < 3 and recall > 0.99
    # How many steps the full softmax gets depends on the clock. Guessing would score 200.
    assert scores["Full softmax, as long"][0] < 200


def test_held_out_words_reach_neither_the_vocabulary_nor_each_other():
    words = ["validation"] * 200 + ["test"] * 200 + ["a", "b"] * 1800
    vocabulary, _, windows, scored = next_word.prepare(words, "test")
    assert vocabulary.labels == ("a", "b", "<unknown>")
    assert (windows < 2).all() and (scored == 2).all() and len(scored) == 197
    words[:200] = ["a"] * 200
    assert (next_word.prepare(words, "validation")[-1] == 0).all()
    assert (next_word.prepare(words, "test")[-1] == 2).all()


def test_too_short_a_text_is_refused():
    with pytest.raises(SystemExit, match="too short"):
        next_word.main(["a", "few", "words"], steps=1)
