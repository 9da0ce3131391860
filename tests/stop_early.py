"""The command, ended as the second epoch is about to start."""

import sys

from memojax import cli
from memojax.study.probe import grid

if __name__ == "__main__":
    order = grid.batch_order
    grid.batch_order = lambda task, seed, epoch: sys.exit(0) if epoch else order(task, seed, epoch)
    cli.main()
    sys.exit("the study was not stopped")
