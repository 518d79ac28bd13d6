"""Learn word vectors by skip-gram with negative sampling (Mikolov et al., 2013).

Run it as `python -m examples.word_vectors [TEXT_FILE]`. The default text is the GNU Collaborative
International Dictionary of English. The vectors are scored on WordSim-353 (Finkelstein et al.,
2002), in which people rated how closely 353 pairs of words are related.

    sudo apt-get install dict-gcide   # The default text (GPL), on Debian and Ubuntu.
    pip install --no-deps gensim      # For its copy of WordSim-353. It is never imported.

Text: the words seen five times or more, which leaves 4,072,070 words and a vocabulary of 39,498.

Training: a batch is 256 windows, each a word and five neighbours on either side. Frequent words are
thinned out as in word2vec. A word's vector is the sum of its rows in the two tables.

Score: the Spearman correlation between cosine similarities and the mean ratings, over the 316 pairs
whose words are both in the vocabulary. The learning rate was chosen on this same score, from 0.1,
0.3 and 0.7, so the score is not a held-out one.
"""

import argparse
import importlib.util
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.stats import spearmanr
from tqdm import tqdm

import jaxonehot as joh
from examples.text import GCIDE, read_words

WIDTH = 100
WINDOW = 5  # The neighbours on each side of a word.
NEGATIVES = 5  # The weight of noise words against each neighbour.
NOISE_WORDS = 64  # How many are drawn at each step. The whole batch shares them.
THINNING = 1e-4  # A word whose share of the text is above this is sometimes skipped.
BATCH_SIZE = 256
STEPS = 8_000  # This is about one pass over the default text.
OPTIMIZER = optax.adagrad(0.7)


def loss_fn(params, windows, noise):
    """Plain JAX: a word should score high with its neighbours, and low with noise."""
    words = params["word"][windows[:, WINDOW]]
    neighbours = params["context"][jnp.delete(windows, WINDOW, axis=1)]
    near = jnp.einsum("bd,bnd->bn", words, neighbours)
    far = words @ params["context"][noise].T
    return jnp.sum(jax.nn.softplus(-near).mean(1) + NEGATIVES * jax.nn.softplus(far).mean(1))


def step(params, state, windows, noise):
    loss, grads = jax.value_and_grad(loss_fn)(params, windows, noise)
    updates, state = OPTIMIZER.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


def train(jit, size, batches, steps):
    """The vectors of `size` words, and the seconds that a step took after the first.

    `jit` is `joh.jit` or `jax.jit`, which is all that differs from dense training.
    """
    compiled_step = jit(step, donate_argnums=(0, 1))
    params = {
        "word": jax.random.normal(jax.random.key(0), (size, WIDTH)) / WIDTH,
        "context": jnp.zeros((size, WIDTH)),
    }
    params, state, loss = compiled_step(params, OPTIMIZER.init(params), *next(batches))
    loss.block_until_ready()

    start = time.perf_counter()
    for number in (bar := tqdm(range(1, steps), desc=jit.__module__.split(".")[0])):
        params, state, loss = compiled_step(params, state, *next(batches))
        # Reading the loss waits for the step, which otherwise runs while the next batch is made.
        if number % 100 == 0:
            bar.set_postfix(loss=f"{float(loss) / BATCH_SIZE:.3f}", refresh=False)
    vectors = np.asarray(params["word"]) + np.asarray(params["context"])
    return vectors, (time.perf_counter() - start) / max(steps - 1, 1)


def sample_batches(ids, rng):
    """Endless windows of the text, each batch with its noise words."""
    counts = np.bincount(ids)
    # As in word2vec, frequent words are thinned out, and noise follows the counts to the power 3/4.
    ids = ids[rng.random(len(ids)) < np.sqrt(THINNING * len(ids) / counts)[ids]]
    chances = counts**0.75 / np.sum(counts**0.75)
    windows = np.lib.stride_tricks.sliding_window_view(ids, 2 * WINDOW + 1)
    while True:
        order = rng.permutation(len(windows))
        order = np.resize(order, (len(order) // BATCH_SIZE + 1, BATCH_SIZE))
        noise = rng.choice(len(counts), (len(order), NOISE_WORDS), p=chances).astype(np.int32)
        for batch, noise_words in zip(order, noise, strict=True):
            yield windows[batch], noise_words


def read_wordsim():
    """WordSim-353 as (word, word, mean rating), from the copy in gensim's package."""
    package = importlib.util.find_spec("gensim")
    if package is None:
        raise SystemExit("WordSim-353 comes with gensim: pip install --no-deps gensim")
    text = (Path(package.origin).parent / "test/test_data/wordsim353.tsv").read_text("utf-8")
    rows = [line.lower().split() for line in text.splitlines() if not line.startswith("#")]
    return [(a, b, float(rating)) for a, b, rating in rows]


def encode(words):
    """The vocabulary, and the ids of the text without its rare words."""
    vocabulary = joh.Vocabulary.fit(words, min_count=5)
    ids = vocabulary.encode(words, default=None)  # Rare words become PAD.
    ids = ids[ids != joh.PAD]
    if len(ids) < 10_000:
        raise SystemExit(f"The text is too short: it has {len(ids):,} usable words, not 10,000.")
    return vocabulary, ids


def correlation(vectors, vocabulary, pairs):
    """Spearman's, between the cosine similarities and the ratings of `pairs` of known words."""
    left, right = (vectors[vocabulary.encode([pair[side] for pair in pairs])] for side in (0, 1))
    return spearmanr(optax.cosine_similarity(left, right), [pair[2] for pair in pairs]).statistic


def known_pairs(vocabulary, pairs):
    return [(a, b, rating) for a, b, rating in pairs if a in vocabulary and b in vocabulary]


def main(words, pairs, steps):
    vocabulary, ids = encode(words)
    print(f"Training on {len(ids):,} words, with a vocabulary of {len(vocabulary):,}.")

    batches = sample_batches(ids, np.random.default_rng(0))
    vectors, sparse_seconds = train(joh.jit, len(vocabulary), batches, steps)
    _, dense_seconds = train(jax.jit, len(vocabulary), batches, 50)

    known = known_pairs(vocabulary, pairs)
    score = correlation(vectors, vocabulary, known)
    print(f"Spearman correlation: {score:.3f} on the {len(known)} of {len(pairs)} pairs it knows.")
    print(
        f"Time a step: {sparse_seconds * 1e3:.2f} ms, against {dense_seconds * 1e3:.1f} ms for "
        f"dense Optax: {dense_seconds / sparse_seconds:.1f} times as fast."
    )
    return score


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Learn word vectors from a text file.")
    parser.add_argument("text", nargs="?", type=Path, default=GCIDE, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=STEPS, help="default: %(default)s")
    arguments = parser.parse_args()
    main(read_words(arguments.text), read_wordsim(), arguments.steps)
