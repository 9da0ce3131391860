"""OLMo 3, which is OLMo 2 with a sliding window in most layers. Only the others have rotary scaling."""

from typing import Any

from memojax.model.architecture import Architecture
from memojax.model.families import olmo2


def architecture(config: Any) -> Architecture:
    return olmo2.architecture(config, window=config.sliding_window, layer_types=config.layer_types)
