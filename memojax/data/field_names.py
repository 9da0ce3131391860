"""Which names of the user's fields and columns a message may show.

A name may be data itself: a key that is a person's name, or the first row of a table that has no header. Its shape
cannot tell, so only names that are made of the words below are shown.
"""

import re
from collections.abc import Iterable

_USUAL_WORDS = """
    abstract answer article assistant attention author body caption category chat chosen code column comment completion
    content context conversation created data date description dialog dialogue doc document draft example explanation
    from history id idx index input instruction label lang language mask message meta metadata name note output
    paragraph passage problem prompt query question rationale raw reasoning rejected reply response review role score
    sentence sequence solution source speaker split subject summary system tag target text thinking timestamp title
    token tool topic transcript turn type url user uuid value word
"""
_WORD = rf"(?:{'|'.join(_USUAL_WORDS.split())})s?"
_USUAL_NAME = re.compile(rf"(?i){_WORD}(?:[_ -]{_WORD}){{0,2}}")


def is_usual(name: object) -> bool:
    """Tells whether this is a name that data sets usually give a field, and so says nothing of anyone."""
    return bool(_USUAL_NAME.fullmatch(str(name)))


def listed(names: Iterable[object]) -> str:
    """Returns the usual names and a count of the others, to follow "it has" in a message."""
    names = list(names)
    usual = [str(name) for name in names if is_usual(name)]
    others = len(names) - len(usual)
    parts = [f"{', '.join(usual):.200}"] if usual else []
    if others:
        noun = "field" if others == 1 else "fields"
        parts.append(f"{others:,} {noun} not named here, since a name may be data")
    return ", and ".join(parts) or "none"
