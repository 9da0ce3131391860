import sys

from memojax.cli import command

sys.exit(command())
