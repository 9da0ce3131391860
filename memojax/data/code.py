"""Is this text source code? Two detectors that read the text; the third, `column`, reads the table."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memojax.errors import UserError, first_line
from memojax.shapes import Mask

FASTTEXT_MODEL = "kenhktsui/code-natural-language-fasttext-classifier"
_LATEX_PREAMBLE = "\\usepackage{"

# Mathematics and citations in papers are full of brackets, and are not code.
_NOT_CODE = r"\$[^$;]*[\\^_][^$;]*\$|\\?\[[@^]\w+\\?\]|\(#[\w-]+\)|\{[^{}]*ref-type[^{}]*\}|https?://\S+"
_SYNTAX = "|".join(
    (
        r"[{}]|</?[A-Za-z!?]|/>",  # blocks and markup
        r"[=!<>+:-]=|=>?|->|::|&&|\|\||\+\+",  # operators
        r"//|/\*|\*/|#\s?(?:include|define|if|endif|pragma)",  # comments and directives
        r"\w\(|\w\[|[)\]\"'];|\(\)|[\"']:|[\"'], ?[\"']",  # calls, subscripts, statements, literals
        r"\w_\w|[a-z][A-Z][a-z]|[a-z]{2}\.[a-zA-Z]{2}|0x[0-9a-fA-F]|[$@][A-Za-z]",  # identifiers
        r"\b(?:def|elif|const|void|int|bool|var|func|struct|typedef|namespace|null|nil|self|import)\b",
    )
)
# The words that hold English sentences together, without those that programming languages use too.
_PROSE = (
    r"(?i)\b(?:the|of|and|to|that|was|were|are|is|be|been|has|have|had|by|on|at|an|it|its|we|you|he|she|they|"
    r"his|her|their|our|your|which|who|but|will|would|can|may|there|these|than|also|about)\b"
)
_LEAST_SYNTAX = 4


def builtin(texts: Sequence[str]) -> Mask:
    """Marks as code the texts with several marks of programming syntax, and more of them than words of prose."""
    raw = pa.array(texts, "large_string")
    cleaned = pc.replace_substring_regex(raw, _NOT_CODE, " ")
    syntax, prose = (pc.count_substring_regex(cleaned, pattern).to_numpy() for pattern in (_SYNTAX, _PROSE))
    return ((syntax >= _LEAST_SYNTAX) & (syntax > prose)) | np.array(pc.match_substring(raw, _LATEX_PREAMBLE))


def fasttext(texts: Sequence[str]) -> Mask:
    """Marks the texts that are code by the rule of "Guess or Recall?"."""
    model = load_fasttext()
    verdicts = [
        _LATEX_PREAMBLE in text or "__label__Code" in model.predict(text.replace("\n", " "))[0] for text in texts
    ]
    return np.array(verdicts, bool)


@functools.cache
def load_fasttext() -> Any:
    """Returns the paper's classifier of code, which it downloads at its first use."""
    from huggingface_hub import errors, hf_hub_download

    try:
        import fasttext as library
    except ImportError as error:
        raise UserError('code_detector=fasttext needs the extra: pip install ".[fasttext]"') from error
    try:
        return library.load_model(hf_hub_download(FASTTEXT_MODEL, "model.bin"))
    except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
        raise UserError(f"cannot download the code detector {FASTTEXT_MODEL}: {first_line(error)}") from error


DETECTORS: dict[str, Callable[[Sequence[str]], Mask]] = {"builtin": builtin, "fasttext": fasttext}
