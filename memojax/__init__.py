"""memojax: what a language model has memorized, by which mechanism, and where in the model."""

import importlib
from typing import TYPE_CHECKING, Any

from memojax.config import Config
from memojax.errors import UserError
from memojax.version import VERSION

if TYPE_CHECKING:
    from memojax.backends.jax.loading import load_model
    from memojax.downloads import fetch
    from memojax.heads import cmr
    from memojax.heads.picture import draw_attention
    from memojax.results import Run, open_run
    from memojax.verbs import ablate, classify, clean, plan, repair, run, scan, score_heads, search

__version__ = VERSION
__all__ = [
    "Config",
    "Run",
    "UserError",
    "ablate",
    "classify",
    "clean",
    "cmr",
    "draw_attention",
    "fetch",
    "load_model",
    "open_run",
    "plan",
    "repair",
    "run",
    "scan",
    "score_heads",
    "search",
]

# Imported on first use: JAX takes seconds, and `memojax --help` should not.
_MODULES = {
    "load_model": "backends.jax.loading",
    "draw_attention": "heads.picture",
    "fetch": "downloads",
    "run": "verbs",
    "scan": "verbs",
    "search": "verbs",
    "score_heads": "verbs",
    "ablate": "verbs",
    "classify": "verbs",
    "clean": "verbs",
    "repair": "verbs",
    "plan": "verbs",
    "Run": "results",
    "open_run": "results",
}


def __getattr__(name: str) -> Any:
    """Imports a public name when it is first used."""
    if name == "cmr":
        return importlib.import_module("memojax.heads.cmr")
    if name not in _MODULES:
        raise AttributeError(f"module 'memojax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"memojax.{_MODULES[name]}"), name)
