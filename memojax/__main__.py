import sys

from memojax.cli import main

sys.exit(main())
