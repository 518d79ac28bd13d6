"""Predict the next word among 100,000, with a tied table and a sampled softmax.

Run it as `python -m examples.next_word [TEXT_FILE]`. The default text is the GNU Collaborative
International Dictionary of English. The model is a small one after Bengio et al. (2003). It is
trained with the sampled loss and with the full softmax, and each is scored by the exact loss.

Text: `sudo apt-get install dict-gcide` installs the default. Of each twenty passages, one is for
validation and one for testing. The vocabulary is the 99,999 most frequent words of the rest, and
one label for all others.

Training: Adagrad on batches of 256, so that 15,000 steps are one pass. The sampled loss uses
`joh.grad` and `joh.lazy`, and the full softmax is `linear_cross_entropy` with dense Optax. Each
learning rate was chosen on validation words, from 0.03, 0.1 and 0.3, after 3,000 sampled steps or
80 full ones. Both did best at 0.1. No other setting was tuned.

Score: 20,000 words drawn from the test passages. The perplexity is exact, and counts the unknown
label as one word. That label is never suggested, so such a word is a miss in the top ten.
"""

import argparse
import itertools
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import jaxonehot as joh
from examples.text import GCIDE, read_words

CLASSES = 100_000
CONTEXT = 3  # How many words the model sees.
WIDTH = 64
BATCH_SIZE = 256
NEGATIVES = 512
POWER = 0.75
OPTIMIZER = optax.adagrad(0.1)
PASSAGE = 200  # The text is split into passages of this many words.
SCORED = 20_000  # How many held-out words are scored.
PROMPTS = ["the act of", "of or pertaining", "a genus of"]


def initial_params(counts):
    """The bias starts at the words' frequencies, so that no training is spent on those."""
    table_key, context_key = jax.random.split(jax.random.key(0))
    return {
        "table": 0.1 * jax.random.normal(table_key, (len(counts), WIDTH)),
        "bias": jnp.log(counts / counts.sum()),
        "context": jax.nn.initializers.lecun_normal()(context_key, (CONTEXT * WIDTH, WIDTH)),
    }


def encode(params, contexts):
    """A vector for each context, from the same table that scores the next word."""
    words = params["table"][contexts].reshape(len(contexts), -1)
    return jnp.tanh(words @ params["context"])


def sampled_loss(params, windows, sampler, key):
    return joh.sampled_cross_entropy(
        encode(params, windows[:, :-1]),
        params["table"],
        windows[:, -1],
        sampler.sample(key, NEGATIVES),
        bias=params["bias"],
        log_q=sampler.log_q,
        reduction="sum",
    )


def exact_loss(params, windows):
    hidden = encode(params, windows[:, :-1])
    return joh.linear_cross_entropy(
        hidden, params["table"], windows[:, -1], bias=params["bias"], reduction="sum"
    )


@jax.jit
def suggest(params, contexts):
    """The ten likeliest next words, never the unknown one, which has the last id."""
    classes = len(params["table"])
    unknown = joh.OneHot(np.full(len(contexts), classes - 1), classes)
    hidden = encode(params, contexts)
    return joh.top_k(hidden, params["table"], 10, bias=params["bias"], exclude=unknown)[1]


def train(counts, windows, is_sampled, steps=None, seconds=np.inf):
    """Train until either limit. Returns the parameters, and the seconds that each step took."""
    tx = joh.lazy(OPTIMIZER) if is_sampled else OPTIMIZER

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, batch, sampler, number):
        if is_sampled:
            key = jax.random.fold_in(jax.random.key(1), number)
            grads = joh.grad(sampled_loss)(params, batch, sampler, key)
        else:
            grads = jax.grad(exact_loss)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params, sampler = initial_params(counts), joh.Sampler(counts, POWER)
    state = tx.init(params)
    step = step.lower(params, state, windows[:BATCH_SIZE], sampler, 0).compile()  # Not timed.
    batches = itertools.islice(shuffled_batches(windows), steps)
    times = []
    for number, batch in enumerate(tqdm(batches, "sampled" if is_sampled else "full", steps)):
        start = time.perf_counter()
        params, state = jax.block_until_ready(step(params, state, batch, sampler, number))
        times.append(time.perf_counter() - start)
        seconds -= times[-1]
        if seconds <= 0:
            break
    return params, times


def shuffled_batches(windows):
    rng = np.random.default_rng(0)
    while True:
        order = rng.permutation(len(windows))
        for start in range(0, len(order) - BATCH_SIZE + 1, BATCH_SIZE):
            yield windows[order[start : start + BATCH_SIZE]]


def prepare(words, held_out):
    """The vocabulary, its counts, and the windows to train on and to score.

    Of each twenty passages, one is for "validation" and one for "test". No window spans two.
    """
    passages = np.array(words[: len(words) // PASSAGE * PASSAGE], object).reshape(-1, PASSAGE)
    if len(passages) < 20:
        raise SystemExit(
            f"The text is too short: it has {len(words):,} words, not {20 * PASSAGE:,}."
        )
    part = np.arange(len(passages)) % 20
    training = passages[part >= 2]
    vocabulary = joh.Vocabulary.fit(training, max_size=CLASSES, unknown="<unknown>")

    def windows_of(ids):
        windows = np.lib.stride_tricks.sliding_window_view(ids, CONTEXT + 1, axis=1)
        return windows.reshape(-1, CONTEXT + 1)

    ids = vocabulary.encode(training)
    # A short text has no unknown word to count.
    counts = np.maximum(np.bincount(ids.ravel(), minlength=len(vocabulary)), 1)
    scored = windows_of(vocabulary.encode(passages[part == ["validation", "test"].index(held_out)]))
    return (
        vocabulary,
        counts,
        windows_of(ids),
        np.random.default_rng(0).permutation(scored)[:SCORED],
    )


def score(params, windows):
    """The perplexity, and how often the next word is among the ten suggestions."""
    perplexity = np.exp(jax.jit(exact_loss)(params, windows) / len(windows))
    return perplexity, (suggest(params, windows[:, :-1]) == windows[:, -1:]).any(1).mean()


def main(words, steps, held_out="test"):
    vocabulary, counts, windows, scored = prepare(words, held_out)
    print(f"Training on {len(windows):,} words, with a vocabulary of {len(vocabulary):,}.")
    sampled, sampled_times = train(counts, windows, True, steps)
    full, full_times = train(counts, windows, False, steps, sum(sampled_times))
    runs = {
        "Sampled softmax": (sampled, sampled_times),
        "Full softmax, as long": (full, full_times),
        "Sampled, as few steps": train(counts, windows, True, len(full_times)),
    }

    frequencies = np.exp(-np.log(counts / counts.sum())[scored[:, -1]].mean())
    print(
        f"\nOn {len(scored):,} {held_out} words, where frequencies alone score {frequencies:.0f}:"
    )
    print("| Training | Steps | Seconds | ms a step | Perplexity | In the top ten |")
    scores = {}
    for name, (params, times) in runs.items():
        perplexity, recall = scores[name] = score(params, scored)
        timing = f"{len(times):,} | {sum(times):.1f} | {np.median(times) * 1e3:.2f}"
        print(f"| {name} | {timing} | {perplexity:.0f} | {recall:.1%} |")

    contexts = vocabulary.encode([prompt.split() for prompt in PROMPTS])
    for prompt, ids in zip(PROMPTS, suggest(sampled, contexts).tolist(), strict=True):
        print(f"{prompt}: {', '.join(vocabulary.labels[i] for i in ids)}")
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Learn to predict the next word of a text file.")
    parser.add_argument("text", nargs="?", type=Path, default=GCIDE, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=15_000, help="default: %(default)s")
    parser.add_argument("--held-out", choices=["validation", "test"], default="test")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be 1 or more, got {arguments.steps}")
    main(read_words(arguments.text), arguments.steps, arguments.held_out)
