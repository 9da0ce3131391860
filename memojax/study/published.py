"""The minimum F1, in percent, that Dentan, Buscaldi and Vanier publish (arXiv 2508.02573, tables 3 and 4)."""

from memojax.shapes import PAPER
from memojax.study.options import StudyOptions
from memojax.study.taxonomy.families import SWEEP

MODELS = frozenset(f"EleutherAI/pythia-{size}-deduped-v0" for size in ("2.8b", "6.9b", "12b"))
SAMPLES = "hf:usvsnsp/semantic-filters:memories_deduped_{size}+pile_deduped_{size}"

# At the duplicate thresholds 5, 50 and 1k.
_TAXONOMIES: dict[str, tuple[float, ...]] = {
    "Code": (75.6,),
    "Code, Recite[{}]": (63.7, 59.1, 55.4),
    "Code-or-Recollect[{}]": (76.0, 73.6, 66.1),
    "Guess": (89.0,),
    "Guess, Recite[{}]": (69.1, 64.5, 61.5),
    "Guess-or-Recollect[{}]": (83.8, 80.3, 69.9),
    "Recite[{}]": (80.8, 76.5, 69.4),
    "Recite[{}], Code": (49.8, 49.7, 63.9),
    "Recite[{}], Guess": (70.3, 65.7, 64.8),
    "Recite[{}], Reconstruct": (64.7, 61.8, 59.7),
    "Recite[{}]-or-Code": (73.9, 69.4, 72.0),
    "Recite[{}]-or-Guess": (71.2, 68.6, 68.2),
    "Recite[{}]-or-Reconstruct": (77.7, 73.4, 66.7),
    "Recollect[{}]": (80.4, 77.4, 68.8),
    "Recollect[{}], Code": (72.0, 72.8, 59.7),
    "Recollect[{}], Guess": (71.5, 69.2, 61.1),
    "Recollect[{}], Reconstruct": (68.3, 68.3, 63.1),
    "Reconstruct": (87.7,),
    "Reconstruct, Recite[{}]": (65.2, 62.4, 59.1),
    "Reconstruct-or-Recollect[{}]": (81.7, 78.0, 68.0),
}
# At the ROUGE thresholds 0.1 to 0.9.
_SWEEP = {
    "Both": (74.4, 77.3, 83.7, 86.1, 88.8, 89.2, 88.3, 87.9, 88.4),
    "ROUGE-L alone": (74.0, 77.1, 84.4, 86.5, 88.5, 89.0, 88.4, 87.7, 88.0),
    "ROUGE-3 alone": (84.1, 86.9, 87.6, 87.8, 88.3, 87.8, 87.7, 87.2, 87.4),
}

SWEEP_MIN_F1 = {
    taxonomy.name: round(percent / 100, 3)
    for line, percents in _SWEEP.items()
    for taxonomy, percent in zip(SWEEP[line].values(), percents, strict=True)
}
MIN_F1 = SWEEP_MIN_F1 | {
    f"Non-Memo, {form.format(threshold)}, Others": round(percent / 100, 3)
    for form, percents in _TAXONOMIES.items()
    for threshold, percent in zip(("5", "50", "1k"), percents, strict=False)
}


def applies_to(options: StudyOptions) -> bool:
    """Tells whether a study has the paper's models and data, without which the two scores say nothing of each other."""
    shape = options.prefix_length, options.suffix_length
    return (set(options.model), options.samples, shape) == (MODELS, (SAMPLES,), PAPER)
