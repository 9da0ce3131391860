"""The experiment with one fine-tuned block, at a toy size."""

import sysconfig
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from tests.conftest import finish, launch

WITHOUT_FIGURES = """
import runpy
from memojax.report import style
style.render = lambda *_, **__: dict.fromkeys(style.FORMATS, b"figure")
runpy.run_path("examples/known_block.py", run_name="__main__")
"""


def test_only_the_named_block_is_trained_and_restoring_finds_it(tmp_path):
    corpus = Path(sysconfig.get_path("stdlib")) / "argparse.py"
    flags = [f"--corpus={corpus}", f"--out={tmp_path}/r", "--blocks=L4 MLP", "--windows=20"]
    output = finish(launch(["-c", WITHOUT_FIGURES, *flags]), timeout=900)
    before, after = (load_file(tmp_path / f"r/{name}/model.safetensors") for name in ("start", "L4-MLP"))
    assert {name.rsplit(".", 2)[0] for name in before if not np.array_equal(before[name], after[name])} == {
        "gpt_neox.layers.4.mlp"
    }
    assert "L4 MLP has memorized 20 of 20 passages" in output
    assert "Restoring the start, by the highest loss passes: right in 1 of 1 (chance 0.1), within reach in 1" in output
    assert output.count("(chance 0.2), within reach in") == 3
