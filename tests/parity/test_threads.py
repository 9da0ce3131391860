"""A study must not depend on the machine's number of cores, and Adam magnifies the last bit of a gradient."""

import pytest

from tests.conftest import finish, launch

PROGRAM = """
import hashlib, sys, jax, numpy as np
from memojax.study.probe.tuning import CPU
from memojax.study.probe import steps
from tests import literal
layers = int(sys.argv[1])
cnns, cells = steps.initial_state("both", layers, 3, 0).cnns, literal.random_attention(16, layers=layers, heads=2)
arguments = cnns, literal.pooled_cells(cells), np.arange(16) % 3, jax.random.key(0), CPU.kernels()
gradients = jax.jit(jax.grad(steps.loss), static_argnums=4)(*arguments)
print(hashlib.sha256(np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(gradients)])).hexdigest())
"""


@pytest.mark.parametrize("layers", [2, 12])
def test_gradients_are_the_same_to_the_bit_with_one_thread_and_with_sixteen(layers):
    one, many = (launch(["-c", PROGRAM, layers], PJRT_NPROC=threads) for threads in ("1", "16"))
    assert finish(one).split()[-1] == finish(many).split()[-1]
