"""memojax: what a language model has memorized, by which mechanism, and where in the model."""

import importlib
from typing import TYPE_CHECKING, Any

from memojax.config import Config
from memojax.errors import UserError

if TYPE_CHECKING:
    from memojax.heads import cmr
    from memojax.memorization.model import load_model
    from memojax.study.fetch import fetch
    from memojax.study.pipeline import ablate, classify, run, scan, score_heads, search
    from memojax.study.plan import plan
    from memojax.study.results import Study, open_run

__version__ = "0.3.0"
__all__ = [
    "Config",
    "Study",
    "UserError",
    "ablate",
    "classify",
    "cmr",
    "fetch",
    "load_model",
    "open_run",
    "plan",
    "run",
    "scan",
    "score_heads",
    "search",
]

# Imported on first use: JAX takes seconds, and `memojax --help` should not.
_MODULES = {
    "load_model": "memorization.model",
    "fetch": "study.fetch",
    **dict.fromkeys(("run", "scan", "search", "score_heads", "ablate", "classify"), "study.pipeline"),
    "plan": "study.plan",
    "Study": "study.results",
    "open_run": "study.results",
}


def __getattr__(name: str) -> Any:
    if name == "cmr":
        return importlib.import_module("memojax.heads.cmr")
    if name not in _MODULES:
        raise AttributeError(f"module 'memojax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"memojax.{_MODULES[name]}"), name)
