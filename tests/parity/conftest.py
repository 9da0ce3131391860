from importlib.util import find_spec

# `make parity` installs PyTorch; a plain `pytest` without it passes over this folder.
collect_ignore_glob = [] if find_spec("torch") else ["test_*.py"]
