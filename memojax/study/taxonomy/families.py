"""The sets of taxonomies that "Guess or Recall?" compares."""

from collections.abc import Iterable, Sequence

from memojax.study.taxonomy.nodes import CODE, RECONSTRUCT, Node, either, guess, recite, recollect
from memojax.study.taxonomy.taxonomy import Taxonomy, parse_taxonomy

_THRESHOLDS = [tenths / 10 for tenths in range(1, 10)]
SWEEP = {
    "Both": {t: Taxonomy((guess(t, t),)) for t in _THRESHOLDS},
    "ROUGE-L alone": {t: Taxonomy((guess(t, 1),)) for t in _THRESHOLDS},
    "ROUGE-3 alone": {t: Taxonomy((guess(1, t),)) for t in _THRESHOLDS},
}


def paper(thresholds: Sequence[int]) -> list[Taxonomy]:
    """Returns the paper's taxonomies, of which three thresholds of copies make 54."""
    completion = (RECONSTRUCT, guess(), CODE)
    duplication = [node(d) for node in (recite, recollect) for d in thresholds]
    shapes: list[tuple[Node, ...]] = [
        *((node,) for node in (*completion, *duplication)),
        *((either(recite(d), c),) for d in thresholds for c in completion),
        *((either(c, recollect(d)),) for d in thresholds for c in completion),
        *((node, c) for node in duplication for c in completion),
        *((c, recite(d)) for d in thresholds for c in completion),
    ]
    return list(map(Taxonomy, shapes))


def rouge_sweep() -> list[Taxonomy]:
    return [line[threshold] for threshold in _THRESHOLDS for line in SWEEP.values()]


def expand(names: Iterable[str], thresholds: Sequence[int]) -> list[Taxonomy]:
    """Returns the taxonomies that the user named, each once."""
    families = {"paper": paper(thresholds), "rouge": rouge_sweep()}
    named = (taxonomy for name in names for taxonomy in families.get(name.strip().lower()) or [parse_taxonomy(name)])
    return list(dict.fromkeys(named))
