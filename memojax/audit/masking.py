"""Hides secrets in what is shown."""

from collections.abc import Collection

import numpy as np

from memojax.audit.detectors import RUN, built_in, code_points, places_of
from memojax.data.hashing import run_hashes

BULLET = "\u2022"


class Masker:
    """Puts a bullet in place of each character of a secret, so a text keeps its length.

    Any run of eight characters of a known secret is hidden. That covers one which a quotation cuts through, and one
    which a model has written with a mistake.
    """

    def __init__(self, secrets: Collection[str]) -> None:
        self._runs = {}  # the hashes of the secrets' runs of characters, by the length of a run
        for length in {min(RUN, len(secret)) for secret in secrets}:
            joined = "\0".join(secret for secret in secrets if min(RUN, len(secret)) == length)
            self._runs[length] = np.unique(run_hashes(code_points(joined), length))

    def __call__(self, text: str, detect: bool = True) -> str:
        """Returns the text with the known secrets hidden and, if asked to `detect` them, any others too.

        Names and ids are masked without `detect`, since many look like keys.
        """
        characters = code_points(text).copy()
        for length, hashes in self._runs.items():
            characters[places_of(hashes, text, length)[:, None] + np.arange(length)] = ord(BULLET)
        for start, end, _ in built_in(text) if detect else ():
            characters[start:end] = ord(BULLET)
        return characters.tobytes().decode("utf-32-le", "surrogatepass")
