"""What the user says that the model may write."""

import numpy as np
import regex

from memojax.shapes import Mask

# A line counts unless it starts or ends inside a word of a script with spaces.
_WHOLE_LINE = r"(?!{0})\L<lines>(?!{0})".format(r"(?<=[\p{Latin}\d])[\p{Latin}\d]")
_LONG = 40  # A text of so many characters stands in the lines by no accident, even if it starts inside a word.


class Allowed:
    def __init__(self, lines: list[str]) -> None:
        self._pattern = regex.compile(_WHOLE_LINE, regex.IGNORECASE, lines=lines) if lines else None
        self._all = " ".join(" ".join(lines).split())

    def covers(self, text: str) -> Mask:
        """Marks the characters of a text that are part of one of the lines."""
        is_covered = np.zeros(len(text), bool)
        for match in self._pattern.finditer(text, overlapped=True) if self._pattern else ():
            is_covered[match.start() : match.end()] = True
        return is_covered

    def holds(self, text: str) -> bool:
        """Tells whether the whole text stands in the lines. How it is broken into lines does not matter."""
        text = " ".join(text.split())
        if not text or text not in self._all:
            return False
        return len(text) >= _LONG or bool(regex.search(rf"(?<!\w|\w\S){regex.escape(text)}(?!\w|\S\w)", self._all))
