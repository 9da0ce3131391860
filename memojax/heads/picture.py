"""Draws a model's attention on a short text."""

import os
import re

import numpy as np

from memojax.backends.jax.loading import load_model
from memojax.backends.jax.windows import StudyModel
from memojax.errors import UserError
from memojax.model.architecture import head_label, layer_label
from memojax.report import style
from memojax.report.attention import token_maps

MOST_TOKENS, MOST_MAPS = 128, 96


def draw_attention(model: StudyModel | str | os.PathLike, text: str, heads: str | None = None) -> style.Figure:
    """Returns a Matplotlib figure of the model's attention on one text, with a token at each row and column.

    `model` is a loaded model, a Hub id or a folder. By default there is a map for each layer, of the mean over its
    heads. `heads` chooses others: "L3" gives each head of that layer, and "L3H6,L3H1" gives those two.
    """
    if not isinstance(text, str):
        raise UserError("draw_attention takes one text, as a string; call it once for each text")
    lm = model if isinstance(model, StudyModel) else load_model(os.fspath(model))
    own = lm.tokenizer.encode(text)
    if not 0 < len(own) <= MOST_TOKENS:
        raise UserError(f"the text has {len(own):,} tokens, and a figure can label from 1 to {MOST_TOKENS}")
    ids = np.array([*lm.policy.bos_ids, *own], np.int32)
    attention = lm.attention(ids[None])[0]
    if heads:
        maps = _named_maps(attention, str(heads))
    else:
        maps = {f"{layer_label(layer)}, mean over heads": one.mean(0) for layer, one in enumerate(attention)}
    return style.draw(token_maps, maps, lm.tokenizer.decode(ids[:, None]))


def _named_maps(attention: np.ndarray, names: str) -> dict[str, np.ndarray]:
    """Picks from attention [layer, head, query, key] the maps of the layers and heads that are named, by label."""
    places = list(np.ndindex(attention.shape[:2]))
    maps: dict = {}
    for name in re.split(r"[\s,]+", names.strip().upper()):
        named = [place for place in places if name in (layer_label(place[0]), head_label(*place))]
        if not named:
            last = head_label(*places[-1])
            raise UserError(f"{name!r:.60} is no layer or head of this model; write one as L0, or as L0H0 to {last}")
        maps |= {head_label(*place): attention[place] for place in named}
    if len(maps) > MOST_MAPS:
        raise UserError(f"that makes {len(maps):,} maps, and a figure holds at most {MOST_MAPS}")
    return maps
