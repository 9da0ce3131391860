from memojax.cli import command

raise SystemExit(command())
