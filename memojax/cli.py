"""The `memojax` command: flags in, one library call out."""

import ctypes
import gc
import io
import json
import logging
import os
import platform
import signal
import sys
import textwrap
import threading
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags

import memojax
from memojax.config import OPTIONS, VERBS, Config
from memojax.errors import NothingToTest, UserError
from memojax.options import Machine, Option, declared

_STOPPED = "memojax: stopped. Finished work is kept, and the same command goes on from there."
_AUDIT_STATUSES = {"pass": 0, "fail": 1, "incomplete": 3}  # with --fail_above
_MISTAKE, _CRASH, _INTERRUPTED = 2, 4, 130
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # glibc's numbers for these settings of malloc


def _two_columns(items: dict[str, str]) -> str:
    """Lays out names on the left, and their wrapped texts on the right."""
    return "\n".join(
        textwrap.fill(f"  {name:24}{text}", 100, subsequent_indent=" " * 26) for name, text in items.items()
    )


def _option_help(option: Option) -> str:
    """Returns what an option does, which values it takes, and its default."""
    text = option.help
    default = option.default
    if option.choices:
        text += f" It is one of {', '.join(option.choices)}."
    if option.many:
        text += " It can be given several times."
        default = ",".join(map(str, default)) or None
    if default is True:
        text += f" It is on unless you give --no{option.name}."
    elif default is not None and option.kind is not bool:
        text += f" The default is {default}."
    return text


def usage(name: str | None) -> str:
    """Returns the help for one verb, or the list of all verbs."""
    if not name:
        verbs = _two_columns({name: verb.does for name, verb in VERBS.items()})
        return (
            f"{memojax.__doc__}\n\nUsage: memojax VERB [--flag=value ...]\n\n{verbs}\n\n"
            "`memojax VERB --help` lists a verb's options, and `memojax --version` gives the version."
        )
    verb = VERBS[name]
    hardware_last = sorted(declared(verb.options).values(), key=lambda option: option.name in declared(Machine))
    entries = {f"--{option.name}": _option_help(option) for option in hardware_last}
    entries["--config"] = "A TOML file that sets any of these options. Flags win over it."
    does = textwrap.fill(verb.does, 100)
    note = textwrap.fill(verb.note, 100)
    return (
        f"{does}\n\nExample:\n  memojax {name} {verb.example}\n\nOptions:\n{_two_columns(entries)}\n\n{note}".rstrip()
    )


def parse(arguments: Sequence[str]) -> tuple[str, Config]:
    """Returns the verb of a command line, and its options together with those of its `--config` file."""
    values = flags.FlagValues()
    flags.DEFINE_string("config", None, "A TOML file.", values)
    for name, option in OPTIONS.items():
        define: Any = flags.DEFINE_multi_string if option.many else flags.DEFINE_string
        if option.kind is bool:
            define = flags.DEFINE_boolean
        define(name, None, option.help, values)
    try:
        _, *words = values(["memojax", *arguments])
    except flags.Error as error:
        raise UserError(str(error)) from error
    # A stray word may be a piece of a pattern or a text whose quotes were forgotten.
    may_be_secret = values["secret_pattern"].present or values["text"].present
    quoted = ["" if may_be_secret else f" {word!r}" for word in words]
    if not words or words[0] not in VERBS:
        fault = f"unknown verb{quoted[0]}" if words else "no verb"
        raise UserError(f"{fault}; use one of {', '.join(VERBS)}")
    if len(words) > 1:
        raise UserError(f"unexpected argument{quoted[1]}; put quotes around a value with spaces")
    given = {name: values[name].value for name in OPTIONS if values[name].present}
    return words[0], Config(**given) if values.config is None else Config.from_toml(values.config, **given)


def _leave_on_signal(is_coordinator: bool) -> None:
    """Ends one of several processes from a thread of its own, which is safe because all writes are atomic.

    The main thread may be waiting inside XLA for a process that has stopped already, and would never see the signal.
    """
    stops = (signal.SIGINT, signal.SIGTERM)
    reader, writer = os.pipe()  # Python writes each signal's number into it.

    def leave() -> None:
        while os.read(reader, 1)[0] not in stops:
            pass
        print(_STOPPED, file=sys.stderr, flush=True)
        # The signal must reach all processes before one leaves, and JAX aborts the rest once the coordinator has gone.
        time.sleep(4 if is_coordinator else 2)
        os._exit(_INTERRUPTED)

    thread = threading.Thread(target=leave, daemon=True)
    thread.start()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for number in stops:
        signal.signal(number, lambda *_: thread.join())


def perform(verb: str, config: Config) -> tuple[str, int]:
    """Carries out a verb, and returns what to print and the exit status."""
    if verb in ("plan", "fetch"):
        return str(getattr(memojax, verb)(config)), 0
    from memojax import devices, verbs
    from memojax.study.classify import as_line

    if devices.has_partners(config.coordinator):
        process_index = config.process_index or int(os.getenv("SLURM_PROCID", 0))
        _leave_on_signal(is_coordinator=process_index == 0)
    if verb == "crp":
        return verbs.write_crp_table(config), 0
    status = 0
    if verb == "clean":
        output = str(verbs.clean(config))
    elif verb == "classify":
        output = "\n".join(map(json.dumps if config.json else as_line, verbs.classify(config)))
    else:
        # A verb that has no function of its own is a stage of the study.
        function = getattr(verbs, "score_heads" if verb == "heads" else verb, None)
        run = function(config) if function else verbs.run(config, until=verb)
        is_gated = config.fail_above is not None or verb == "repair"
        verdict = run.verdict() if config.json or is_gated else {}
        output = json.dumps(verdict, indent=2) if config.json else run.summary()
        if verb == "repair" and not config.json:
            output += f"\n\n{run.repair(Path(str(config.out)).expanduser())}"
        if is_gated:
            status = _AUDIT_STATUSES[verdict["status"]]
    return output if devices.is_leader() else "", status


def _resend_lost_interrupt(unraisable: Any) -> None:
    """Sends Ctrl-C again if it hit a finalizer or a callback of the garbage collector, where Python only prints it."""
    if unraisable.exc_type is KeyboardInterrupt:
        threading.Timer(0.05, signal.raise_signal, [signal.SIGTERM]).start()
    else:
        sys.__unraisablehook__(unraisable)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command line, prints its result or one line about its failure, and returns the exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if "--version" in arguments:
        print(f"memojax {memojax.__version__}")
        return 0
    if not arguments or {"-h", "--help"} & set(arguments) or arguments[0] == "help":
        print(usage(next((word for word in arguments if word in VERBS), None)))
        return 0
    # These libraries' notes, such as that PyTorch is missing, say nothing to our users.
    for variable in ("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY"):
        os.environ.setdefault(variable, "error")
    os.environ.setdefault("DATASETS_VERBOSITY", "critical")  # It logs its parsers' errors, which may quote a record.
    logging.getLogger("absl").disabled = True  # Orbax logs the traceback of an error that it then raises.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A result may quote characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.unraisablehook = _resend_lost_interrupt
    config = Config()
    try:
        verb, config = parse(arguments)
        output, status = perform(verb, config)
        if output:
            print(output)
    except (UserError, OSError) as error:
        message = " ".join(str(error).splitlines())
        if isinstance(error, NothingToTest) and config.fail_above is not None:
            verdict = f"Incomplete: {message}."
            print(json.dumps({"status": "incomplete", "failed": True, "verdict": verdict}) if config.json else verdict)
            return _AUDIT_STATUSES["incomplete"]
        print(f"memojax: {message}", file=sys.stderr)
        return _MISTAKE
    except MemoryError:
        print("memojax: out of memory. Finished work is kept; try less input or a lower --batch_size.", file=sys.stderr)
        return _MISTAKE
    except KeyboardInterrupt:
        print(_STOPPED, file=sys.stderr)
        return _INTERRUPTED
    except Exception as error:  # Python's own status for this is 1, which would say that a model leaks.
        print("Traceback (most recent call last):", file=sys.stderr)
        traceback.print_tb(error.__traceback__)
        print(
            f"{type(error).__name__} (its text may quote your data, so only the Python API shows it)", file=sys.stderr
        )
        print("memojax: this is a fault of memojax, and says nothing about the model.", file=sys.stderr)
        return _CRASH
    return status


def _keep_freed_memory() -> None:
    """Lets a repair's steps reuse one buffer. On a CPU, getting its pages anew takes a third of each step.

    Only malloc's first arena can keep so large a block. The other verbs gain little, and need the others for threads.
    """
    if platform.libc_ver()[0] == "glibc":
        for setting, value in {_M_ARENA_MAX: 1, _M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}.items():
            ctypes.CDLL(None).mallopt(setting, value)


def command() -> int:
    """Runs `main` in a process of its own. Searching the libraries' many objects for garbage would take seconds."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    if sys.argv[1:2] == ["repair"]:
        _keep_freed_memory()
    try:
        return main()
    finally:
        gc.freeze()
