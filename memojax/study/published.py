"""The minimum F1 that Dentan, Buscaldi and Vanier publish (arXiv 2508.02573, tables 3 and 4)."""

from memojax.shapes import PAPER
from memojax.study.options import StudyOptions
from memojax.study.taxonomy.families import SWEEP

MODELS = frozenset(f"EleutherAI/pythia-{size}-deduped-v0" for size in ("2.8b", "6.9b", "12b"))
SAMPLES = "hf:usvsnsp/semantic-filters:memories_deduped_{size}+pile_deduped_{size}"

# At the duplicate thresholds 5, 50 and 1k.
_TAXONOMIES: dict[str, tuple[float, ...]] = {
    "Code": (0.756,),
    "Code, Recite[{}]": (0.637, 0.591, 0.554),
    "Code-or-Recollect[{}]": (0.760, 0.736, 0.661),
    "Guess": (0.890,),
    "Guess, Recite[{}]": (0.691, 0.645, 0.615),
    "Guess-or-Recollect[{}]": (0.838, 0.803, 0.699),
    "Recite[{}]": (0.808, 0.765, 0.694),
    "Recite[{}], Code": (0.498, 0.497, 0.639),
    "Recite[{}], Guess": (0.703, 0.657, 0.648),
    "Recite[{}], Reconstruct": (0.647, 0.618, 0.597),
    "Recite[{}]-or-Code": (0.739, 0.694, 0.720),
    "Recite[{}]-or-Guess": (0.712, 0.686, 0.682),
    "Recite[{}]-or-Reconstruct": (0.777, 0.734, 0.667),
    "Recollect[{}]": (0.804, 0.774, 0.688),
    "Recollect[{}], Code": (0.720, 0.728, 0.597),
    "Recollect[{}], Guess": (0.715, 0.692, 0.611),
    "Recollect[{}], Reconstruct": (0.683, 0.683, 0.631),
    "Reconstruct": (0.877,),
    "Reconstruct, Recite[{}]": (0.652, 0.624, 0.591),
    "Reconstruct-or-Recollect[{}]": (0.817, 0.780, 0.680),
}
# At the ROUGE thresholds 0.1 to 0.9.
SWEEP_MIN_F1 = {
    "Both": (0.744, 0.773, 0.837, 0.861, 0.888, 0.892, 0.883, 0.879, 0.884),
    "ROUGE-L alone": (0.740, 0.771, 0.844, 0.865, 0.885, 0.890, 0.884, 0.877, 0.880),
    "ROUGE-3 alone": (0.841, 0.869, 0.876, 0.878, 0.883, 0.878, 0.877, 0.872, 0.874),
}

# By the name of the taxonomy.
MIN_F1 = {
    taxonomy.name: score
    for line, scores in SWEEP_MIN_F1.items()
    for taxonomy, score in zip(SWEEP[line].values(), scores, strict=True)
} | {
    f"Non-Memo, {form.format(threshold)}, Others": score
    for form, scores in _TAXONOMIES.items()
    for threshold, score in zip(("5", "50", "1k"), scores, strict=False)
}


def applies_to(options: StudyOptions) -> bool:
    """Tells whether a study has the paper's models and data, without which the two scores say nothing of each other."""
    shape = options.prefix_length, options.suffix_length
    return (set(options.model), options.samples, shape) == (MODELS, (SAMPLES,), PAPER)
