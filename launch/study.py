"""`memojax run` as a script, for launchers that want a file: python launch/study.py --config=configs/paper.toml"""

import sys

from memojax.cli import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
