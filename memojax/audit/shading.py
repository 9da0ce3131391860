"""The columns that say, for each tested token of a quoted text, where it ends and how sure the model was of it."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memojax.audit.outcome import Outcome
from memojax.audit.spans import Spans
from memojax.runs.journal import blocks
from memojax.shapes import Mask

COLUMNS = ("token_ends", "token_probabilities", "token_greedy")


def token_columns(outcome: Outcome, spans: Spans, opens: Mask, texts: pa.Array) -> dict[str, pa.Array]:
    """Each text ends with the tokens of some spans that touch, and `opens` marks the first span of each text.

    Where spans overlap, a token gets its odds from the first. Without a tokenizer there is no text, and no columns.
    """
    if not (tokenizer := outcome.questions.tokenizer):
        return {}
    fresh = np.where(opens, spans.lengths, spans.ends - np.r_[0, spans.ends][:-1])
    parts = [(np.empty(0, np.int32), np.empty(0, np.float32), np.empty(0, bool))]
    for rows in blocks(np.arange(len(spans))):
        some, (probabilities, greedy) = spans[rows], outcome.token_odds(spans[rows])
        to_end = some.lengths.cumsum().repeat(some.lengths) - np.arange(len(greedy))
        kept = to_end <= fresh[rows].repeat(some.lengths)
        parts.append((tokenizer.characters(np.concatenate(some.pairs()[1])[kept]), probabilities[kept], greedy[kept]))
    characters, probabilities, greedy = map(np.concatenate, zip(*parts, strict=True))
    offsets = np.r_[0, fresh.cumsum()][np.append(opens, True)]
    # Counting from the end keeps us in step with a tokenizer that drops the space before a text.
    written = np.r_[0, characters.cumsum()]
    ends = (np.array(pc.utf8_length(texts), np.int64) - written[offsets[1:]]).repeat(np.diff(offsets)) + written[1:]
    unknown = np.isnan(probabilities)
    values = pa.array(ends.clip(0), pa.int32()), pa.array(probabilities, mask=unknown), pa.array(greedy, mask=unknown)
    return {name: pa.LargeListArray.from_arrays(offsets, one) for name, one in zip(COLUMNS, values, strict=True)}
