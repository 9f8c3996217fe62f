"""An n-gram model in one hash table: for the last few tokens of a text, the token that usually came next.

Each call works on all of a batch's requests at once in numpy, and its time depends on no text's length. The
table has a largest size, past which new contexts overwrite old ones. A collision only makes a wrong draft.
"""

from typing import Any

import numpy as np

from kvops import splitmix

Array = np.ndarray[Any, Any]

# The contexts that may give a guess, best first: each one's length, and whether it counts only in the
# same answer. A short context means more there than among all texts.
ORDERS = (12, False), (6, False), (3, True), (3, False), (2, True), (2, False), (1, True), (1, False)
CONTEXT = ORDERS[0][0]
MIN_ENTRIES, MAX_ENTRIES = 2**14, 2**22

_LENGTHS, _IS_OWN = np.array(ORDERS, np.uint64).T
_SHARED = np.flatnonzero(_IS_OWN == 0)
# `contexts @ _HASH`, [..., CONTEXT] by [CONTEXT, orders], hashes the last tokens for every order.
_HASH = splitmix.nth(0, range(CONTEXT * len(ORDERS))).reshape(CONTEXT, len(ORDERS)) | np.uint64(1)
_HASH *= np.arange(CONTEXT, 0, -1)[:, None] <= _LENGTHS

# A guess is one number: from the high bits down its order's index, its votes and its token. The first two are
# its *kind*. An entry is a guess XOR its context's hash, so with any other hash it decodes to a huge number.
# The least of a text's decoded entries is thus the guess of its best known context.
TOKEN_BITS, VOTES = 24, 8
TOKEN_MASK, KINDS = 2**TOKEN_BITS - 1, len(ORDERS) * VOTES
NO_GUESS, EMPTY = KINDS << TOKEN_BITS, 2**63
_FIRST_KINDS = np.arange(len(ORDERS), dtype=np.uint64) * VOTES

# The token is elected by Boyer and Moore's majority vote. Votes 0 to 3 are a lead of 1 to 4, in a context
# that no other token has followed, and 4 to 7 the same where one has. By the votes so far, and last for a new
# context: the votes after another token and after the same one, and whether another token takes its place.
_NEXT_VOTES = np.array([[4, 1], [4, 2], [5, 3], [6, 3], [4, 5], [4, 6], [5, 7], [6, 7], [0, 0]], np.uint64)
_IS_REPLACED = np.array([1, 0, 0, 0, 1, 0, 0, 0, 1], bool)

# How often a guess is right, by its order and its votes, before an engine has counted any. These are from
# SmolLM2's chats, and each weighs as much as PRIOR_GUESSES.
_PRIOR = np.array(
    [
        [0.89, 0.94, 0.97, 0.99, 0.47, 0.69, 0.82, 0.90],
        [0.75, 0.86, 0.90, 0.95, 0.33, 0.51, 0.62, 0.72],
        [0.60, 0.78, 0.84, 0.93, 0.23, 0.44, 0.57, 0.72],
        [0.56, 0.73, 0.81, 0.90, 0.23, 0.42, 0.53, 0.70],
        [0.41, 0.74, 0.76, 0.85, 0.15, 0.35, 0.42, 0.57],
        [0.34, 0.59, 0.65, 0.77, 0.13, 0.32, 0.41, 0.54],
        [0.20, 0.44, 0.57, 0.75, 0.08, 0.24, 0.34, 0.50],
        [0.18, 0.36, 0.42, 0.57, 0.09, 0.24, 0.29, 0.39],
    ]
).ravel()
PRIOR_GUESSES, REMEMBERED_GUESSES = 8, 512


class NgramTable:
    """Guesses continuations, and counts how often each kind of guess would have been right.

    A *window* is a context and the token that followed it. An answer's *salt* is a random number that sets
    its own contexts apart. Tokens and salts are uint64.
    """

    def __init__(self) -> None:
        self._entries, self._written = np.full(MIN_ENTRIES, EMPTY, np.uint64), 0
        self._right = np.append(_PRIOR, 0) * PRIOR_GUESSES  # by kind, and last for no guess
        self._tried = np.full(KINDS + 1, float(PRIOR_GUESSES))

    def add_prompt(self, windows: Array) -> None:
        """Take in `windows`, [tokens, CONTEXT + 1]. A prompt is not the model's text, so none is counted."""
        self._vote(windows[:, :-1] @ _HASH[:, _SHARED], windows[:, -1:], _FIRST_KINDS[_SHARED])

    def add_answers(self, windows: Array, salts: Array) -> None:
        """Take in `windows`, [tokens, CONTEXT + 1], and count how each token would have been guessed.

        Old counts fade, so that the chances follow the text.
        """
        hashes, tokens = windows[:, :-1] @ _HASH + salts[:, None] * _IS_OWN, windows[:, -1:]
        guesses = self._vote(hashes, tokens, _FIRST_KINDS).min(1, initial=NO_GUESS)
        kinds = (guesses >> TOKEN_BITS).view(np.int64)
        is_right = (guesses & TOKEN_MASK == tokens[:, 0]) & (guesses < NO_GUESS)
        tried = self._tried + np.bincount(kinds, minlength=KINDS + 1)
        fading = np.minimum(REMEMBERED_GUESSES / tried, 1)
        self._right = (self._right + np.bincount(kinds, is_right, KINDS + 1)) * fading
        self._tried = tried * fading

    def guess(self, contexts: Array, salts: Array, depth: int, least_chance: float) -> tuple[Array, Array]:
        """Continue each of `contexts`, [texts, CONTEXT], by up to `depth` tokens.

        Returns the tokens, [texts, depth or fewer], and for each the chance that it and all before it are
        right. A chance under `least_chance` is 0.
        """
        rates, chances, salts = self._right / self._tried, [np.ones(len(contexts))], salts[:, None] * _IS_OWN
        texts = np.concatenate([contexts, np.zeros((len(contexts), depth), np.uint64)], 1)
        for end in range(CONTEXT, CONTEXT + depth):
            hashes = texts[:, end - CONTEXT : end] @ _HASH + salts
            guesses = (self._entries[self._slots(hashes)] ^ hashes).min(1, initial=NO_GUESS)
            texts[:, end] = guesses & TOKEN_MASK
            chances.append(chances[-1] * rates[guesses >> TOKEN_BITS])
            if max(chances[-1].tolist()) < least_chance:
                break
        found = np.array(chances[1:]).T
        return texts[:, CONTEXT : end + 1], found * (found >= least_chance)

    def _vote(self, hashes: Array, tokens: Array, first_kinds: Array) -> Array:
        """Give `tokens`, [tokens, 1], a vote in their contexts, [tokens, orders]. Returns the old guesses."""
        self._written += hashes.size
        if 2 * self._written > len(self._entries) < MAX_ENTRIES:
            self._grow()
        guesses, tokens = self._entries[slots := self._slots(hashes)] ^ hashes, tokens & TOKEN_MASK
        elected = guesses & TOKEN_MASK
        votes = np.where(guesses < NO_GUESS, (guesses >> TOKEN_BITS) % VOTES, VOTES).view(np.int64)
        kinds = first_kinds + _NEXT_VOTES[votes, (elected == tokens).view(np.int8)]
        self._entries[slots] = hashes ^ (kinds << TOKEN_BITS | np.where(_IS_REPLACED[votes], tokens, elected))
        return guesses

    def _slots(self, hashes: Array) -> Array:
        return hashes.view(np.int64) & len(self._entries) - 1

    def _grow(self) -> None:
        """A slot is a hash's low bits, so in a table that repeats the old one each entry is still found."""
        size = min(1 << (4 * self._written).bit_length(), MAX_ENTRIES)
        self._entries = np.tile(self._entries, size // len(self._entries))
