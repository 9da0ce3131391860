"""The `memojax` command: flags in, one library call out."""

import json
import logging
import os
import signal
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

from absl import flags

import memojax
from memojax.config import OPTIONS, Config
from memojax.errors import UserError

VERBS = {
    "run": "The whole study. With no flags, the quick start.",
    "scan": "Audit a corpus: the share that a model has memorized, and the passages.",
    "label": "Label every row of a table with the model.",
    "extract": "The study up to the choice of windows and their attention.",
    "train": "The study up to the CNNs and ranking.csv.",
    "localize": "The study up to Delta.",
    "report": "The study up to the figures and report.html.",
    "classify": "Label and classify new text or windows with a finished study.",
    "ablate": "Knock out layers or heads, and measure what each class loses.",
    "heads": "Induction scores and CMR fits for every head.",
    "crp": "Compute CMR's table of CRPs again, into the file --out.",
    "plan": "What a study needs, without loading weights.",
    "fetch": "Download all that a study needs, so that it can run offline.",
}


def usage() -> str:
    entries = {"--config": "A TOML file with any of the options below. Flags win over it."}
    for name, option in OPTIONS.items():
        fallback = ",".join(map(str, option.fallback)) if option.many and option.fallback else option.fallback
        notes = (
            f"({', '.join(option.verbs)})" if option.verbs else "",
            option.help,
            f"One of {', '.join(option.choices)}." if option.choices else "",
            "Repeatable." if option.many else "",
            "" if fallback is None else f"Default: {fallback}.",
        )
        entries[f"--{name}"] = " ".join(filter(None, notes))

    def listing(items: dict[str, str]) -> str:
        wrapper = textwrap.TextWrapper(100, subsequent_indent=" " * 26)
        return "\n".join(wrapper.fill(f"  {name:24}{text}") for name, text in items.items())

    return f"{memojax.__doc__}\n\nUsage: memojax VERB [--flag=value ...]\n\n{listing(VERBS)}\n\n{listing(entries)}"


def parse(arguments: Sequence[str]) -> tuple[str, Config]:
    values = flags.FlagValues()
    flags.DEFINE_string("config", None, "A TOML file.", flag_values=values)
    for name, option in OPTIONS.items():
        define: Any = flags.DEFINE_multi_string if option.many else flags.DEFINE_string
        define = flags.DEFINE_boolean if option.kind is bool else define
        define(name, None, option.help, flag_values=values)
    try:
        words = values(["memojax", *arguments])[1:]
    except flags.Error as error:
        raise UserError(str(error)) from error
    if not words or words[0] not in VERBS:
        raise UserError(f"{f'unknown verb {words[0]!r}' if words else 'no verb'}; use one of {', '.join(VERBS)}")
    if len(words) > 1:
        raise UserError(f"unexpected argument {words[1]!r}; put quotes around a value with spaces")
    given: dict[str, Any] = {name: values[name].value for name in OPTIONS if values[name].present}
    for name in given:
        if OPTIONS[name].verbs and words[0] not in (*OPTIONS[name].verbs, "fetch"):
            raise UserError(f"--{name} is for {' and '.join(OPTIONS[name].verbs)}, not {words[0]}")
    return words[0], Config(**given) if values.config is None else Config.from_toml(values.config, **given)


def perform(verb: str, config: Config) -> str:
    if verb in ("plan", "fetch"):
        return str(getattr(memojax, verb)(config))
    from memojax import devices
    from memojax.report import summary
    from memojax.study import pipeline

    if verb == "crp":
        return pipeline.write_crp_table(config)
    if verb == "classify":
        rows = pipeline.classify(config)
        return "\n".join(map(json.dumps if config.json else summary.classified, rows)) if devices.is_leader() else ""
    whole = {"run": pipeline.run, "report": pipeline.report, "heads": pipeline.score_heads, "ablate": pipeline.ablate}
    study = whole[verb](config) if verb in whole else pipeline.run(config, until=verb)
    return study.summary() if devices.is_leader() else ""


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments or {"-h", "--help"} & set(arguments) or arguments[0] == "help":
        print(usage())
        return 0
    # These libraries' notes, such as that PyTorch is missing, say nothing to our users.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("DATASETS_VERBOSITY", "error")
    logging.getLogger("absl").disabled = True  # Orbax logs the traceback of an error that it then raises.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if output := perform(*parse(arguments)):
            print(output)
    except (UserError, OSError) as error:
        print(f"memojax: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 2
    except MemoryError:
        print("memojax: out of memory. Finished work is kept; try less input or a lower --batch_size.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("memojax: stopped. Finished work is kept, and the same command goes on from there.", file=sys.stderr)
        return 130
    return 0
