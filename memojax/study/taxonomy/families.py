"""The sets of taxonomies that "Guess or Recall?" compares."""

from collections.abc import Sequence

from memojax.study.taxonomy.nodes import CODE, RECONSTRUCT, either, guess, recite, recollect
from memojax.study.taxonomy.taxonomy import Taxonomy, parse_taxonomy

_THRESHOLDS = [tenths / 10 for tenths in range(1, 10)]
# The paper's kinds of Guess, by the ROUGE scores that they use and then by the threshold.
SWEEP = {
    "Both": {least: Taxonomy((guess(least, least),)) for least in _THRESHOLDS},
    "ROUGE-L alone": {least: Taxonomy((guess(least, 1),)) for least in _THRESHOLDS},
    "ROUGE-3 alone": {least: Taxonomy((guess(1, least),)) for least in _THRESHOLDS},
}


def paper(thresholds: Sequence[int]) -> list[Taxonomy]:
    """Returns the paper's taxonomies, of which three thresholds of copies make 54."""
    by_completion = (RECONSTRUCT, guess(), CODE)
    recited = list(map(recite, thresholds))
    recollected = list(map(recollect, thresholds))
    single_nodes = [
        *by_completion,
        *recited,
        *recollected,
        *(either(copies, completion) for copies in recited for completion in by_completion),
        *(either(completion, copies) for copies in recollected for completion in by_completion),
    ]
    node_lists = [
        *((node,) for node in single_nodes),
        *((copies, completion) for copies in recited + recollected for completion in by_completion),
        *((completion, copies) for copies in recited for completion in by_completion),
    ]
    return list(map(Taxonomy, node_lists))


def rouge_sweep() -> list[Taxonomy]:
    return [line[threshold] for threshold in _THRESHOLDS for line in SWEEP.values()]


def expand(names: Sequence[str], thresholds: Sequence[int]) -> list[Taxonomy]:
    """Returns the taxonomies that the user named, each once."""
    families = {"paper": paper(thresholds), "rouge": rouge_sweep()}
    named = (taxonomy for name in names for taxonomy in families.get(name.strip().lower()) or [parse_taxonomy(name)])
    return list(dict.fromkeys(named))
