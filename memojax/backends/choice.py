"""Chooses the backend that audits a model: our own decoder where it can, and otherwise transformers."""

from importlib.util import find_spec
from typing import NamedTuple

from memojax.errors import UserError
from memojax.model.source import Source

JAX, TRANSFORMERS = "jax", "transformers"


class Backend(NamedTuple):
    name: str
    reason: str | None = None  # why our decoder cannot run the model, if that decided


def choose_backend(asked: str | None, *sources: Source) -> Backend:
    """Returns one backend for a model and its reference, and refuses them if the one that was `asked` for cannot."""
    refused = next((source for source in sources if source.refusal), None)
    if asked == JAX and refused:
        raise UserError(f"{refused.name}: {refused.refusal}; leave out --backend=jax to audit it through transformers")
    if not refused and asked != TRANSFORMERS:
        return Backend(JAX)
    if not all(map(find_spec, ("torch", "accelerate", "peft"))):
        why = f"{refused.name}: {refused.refusal}. " if refused else ""
        raise UserError(f'{why}An audit through transformers needs the extra `torch`: pip install "memojax[torch]"')
    return Backend(TRANSFORMERS, refused.refusal if refused else None)
