"""How much disk a study takes."""

from collections.abc import Sequence

from memojax.shapes import Shape
from memojax.study.probe.cnn import parameter_count, variants
from memojax.study.probe.grid import default_epochs
from memojax.study.store import window_bytes
from memojax.study.taxonomy.selector import Sizes


def disk_bytes(
    layers: int, shape: Shape, windows: int, classes: Sequence[int], sizes: Sizes, epochs: int | None
) -> dict[str, int]:
    """Returns the bytes of each kind of file for one model. `classes` has the number of classes of each taxonomy."""
    epochs = epochs or default_epochs(min(classes, default=1) * sizes.train)
    weights = sum(
        4 * parameter_count(variant, layers, count, shape.length) for count in classes for variant in variants()
    )
    # Each prediction is kept twice, as four bytes a class, and has a few bytes of ids and labels.
    predictions = sum(epochs * len(variants()) * count * sizes.eval * (8 * count + 4) for count in classes)
    # An unfinished checkpoint has two moments beside each weight.
    return {"attention": windows * window_bytes(layers, shape), "checkpoints": 3 * weights, "predictions": predictions}
