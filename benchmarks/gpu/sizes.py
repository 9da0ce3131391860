"""How much work the GPU benchmark does, on a card and in its small form."""

from typing import Any, NamedTuple

from benchmarks.workloads import models, projection
from benchmarks.workloads.adapters import Chats
from memojax.study.probe.cnn import Cnn, Variant, variants
from memojax.study.probe.feed import CALL_STEPS

CLASSES = max(projection.CLASSES)


class Sizes(NamedTuple):
    needs_gpu: bool
    models: dict[str, dict[str, Any]]  # the config of each language model
    rows: int  # windows in a timed pass of a language model
    chat_model: dict[str, Any]  # the config of the model whose adapter is audited
    chats: Chats
    layers: int  # the CNNs' input channels
    variants: tuple[Variant, ...]
    taxonomies: int  # that train at once
    windows: int  # that the card holds for the CNNs
    steps: int  # in a timed call
    matrix_side: int
    repeats: int

    def cnns(self) -> list[Cnn]:
        return [Cnn(variant, self.layers, CLASSES, seed=0) for variant in self.variants]


FULL = Sizes(
    needs_gpu=True,
    models={name: models.CONFIGS[name] for name in ("Pythia-2.8B", "Pythia-12B")},
    rows=512,
    chat_model=models.CONFIGS[models.CHAT],
    chats=Chats(records=1024, system=300, question=60, answer=200),
    layers=models.CONFIGS["Pythia-12B"]["num_hidden_layers"],
    variants=variants(),
    taxonomies=projection.CLASSES.count(CLASSES),
    windows=2048,
    steps=CALL_STEPS,
    matrix_side=8192,
    repeats=3,
)
SMALL = Sizes(
    needs_gpu=False,
    models={"toy": models.TOY},
    rows=8,
    chat_model=models.TOY_CHAT,
    chats=Chats(records=6, system=20, question=4, answer=12),
    layers=2,
    variants=variants()[:1],
    taxonomies=2,
    windows=32,
    steps=1,
    matrix_side=256,
    repeats=1,
)
