"""The `memojax` command: flags in, one library call out."""

import gc
import io
import json
import logging
import os
import signal
import sys
import textwrap
import threading
import time
import traceback
from collections.abc import Sequence
from typing import Any

from absl import flags

import memojax
from memojax.config import OPTIONS, VERBS, Config
from memojax.errors import NothingToTest, UserError
from memojax.options import Machine, Option, declared

_STOPPED = "memojax: stopped. Finished work is kept, and the same command goes on from there."
_STATUSES = {"fail": 1, "incomplete": 3}  # of an audit with --fail_above
_MISTAKE, _CRASH, _INTERRUPTED = 2, 4, 130
_GRACE_SECONDS = 2  # This lets the signal reach all processes of a job before one of them leaves.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def _listing(items: dict[str, str]) -> str:
    wrapper = textwrap.TextWrapper(100, subsequent_indent=" " * 26)
    return "\n".join(wrapper.fill(f"  {name:24}{text}") for name, text in items.items())


def _explained(option: Option) -> str:
    default = ",".join(map(str, option.default)) if option.many else option.default
    notes = [option.help]
    notes += [f"It is one of {', '.join(option.choices)}."] if option.choices else []
    notes += ["It can be given several times."] if option.many else []
    notes += [f"It is on unless you give --no{option.name}."] if default is True else []
    return " ".join(notes if default in (None, "") or option.kind is bool else [*notes, f"The default is {default}."])


def usage(name: str | None = None) -> str:
    """Returns the help for one verb, or the list of all verbs."""
    if name not in VERBS:
        verbs = _listing({name: verb.does for name, verb in VERBS.items()})
        more = "`memojax VERB --help` lists a verb's options, and `memojax --version` gives the version."
        return f"{memojax.__doc__}\n\nUsage: memojax VERB [--flag=value ...]\n\n{verbs}\n\n{more}"
    verb, hardware = VERBS[name], declared(Machine)
    options = sorted(declared(verb.options).values(), key=lambda option: option.name in hardware)
    entries = {f"--{option.name}": _explained(option) for option in options}
    entries["--config"] = "A TOML file that sets any of these options. Flags win over it."
    example = f"Example:\n  memojax {name} {verb.example}"
    parts = [textwrap.fill(verb.does, 100), example, f"Options:\n{_listing(entries)}", textwrap.fill(verb.note, 100)]
    return "\n\n".join(filter(None, parts))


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
    return words[0], Config(**given) if values.config is None else Config.from_toml(values.config, **given)


def _leave_on_signal(is_coordinator: bool) -> None:
    """Ends one of several processes from a thread of its own, which is safe because all writes are atomic.

    The main thread may be waiting inside XLA for a process that has stopped already, and would never see the signal.
    """
    stops, (reader, writer) = (signal.SIGINT, signal.SIGTERM), os.pipe()

    def leave() -> None:
        while os.read(reader, 1)[0] not in stops:
            pass
        print(_STOPPED, file=sys.stderr, flush=True)
        time.sleep(_GRACE_SECONDS * (1 + is_coordinator))  # JAX aborts the others once the coordinator has gone.
        os._exit(_INTERRUPTED)

    (thread := threading.Thread(target=leave, daemon=True)).start()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for number in stops:
        signal.signal(number, lambda *_: thread.join())


def perform(verb: str, config: Config) -> tuple[str, int]:
    """Returns what to print, and the exit status."""
    if verb in ("plan", "fetch"):
        return str(getattr(memojax, verb)(config)), 0
    from memojax import devices, verbs
    from memojax.study.classify import as_line

    if devices.has_partners(config.coordinator):
        _leave_on_signal((config.process_index or int(os.environ.get("SLURM_PROCID", 0))) == 0)
    if verb == "crp":
        return verbs.write_crp_table(config), 0
    if verb == "classify":
        rows = verbs.classify(config)
        return "\n".join(map(json.dumps if config.json else as_line, rows)) * devices.is_leader(), 0
    whole = getattr(verbs, "score_heads" if verb == "heads" else verb, None)
    study = whole(config) if whole else verbs.run(config, until=verb)
    verdict = study.verdict() if config.json or config.fail_above is not None else {}
    output = json.dumps(verdict, indent=2) if config.json else study.summary()
    status = 0 if config.fail_above is None else _STATUSES.get(verdict["status"], 0)
    return output * devices.is_leader(), status


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if "--version" in arguments:
        print(f"memojax {memojax.__version__}")
        return 0
    if not arguments or {"-h", "--help"} & set(arguments) or arguments[0] == "help":
        print(usage(next((word for word in arguments if word in VERBS), None)))
        return 0
    # These libraries' notes, such as that PyTorch is missing, say nothing to our users.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("DATASETS_VERBOSITY", "error")
    logging.getLogger("absl").disabled = True  # Orbax logs the traceback of an error that it then raises.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A result may quote characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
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
            return _STATUSES["incomplete"]
        print(f"memojax: {message}", file=sys.stderr)
        return _MISTAKE
    except MemoryError:
        print("memojax: out of memory. Finished work is kept; try less input or a lower --batch_size.", file=sys.stderr)
        return _MISTAKE
    except KeyboardInterrupt:
        print(_STOPPED, file=sys.stderr)
        return _INTERRUPTED
    except Exception:  # Python's own status for this is 1, which would say that a model leaks.
        traceback.print_exc()
        print("memojax: this is a fault of memojax, and says nothing about the model.", file=sys.stderr)
        return _CRASH
    return status


def command() -> int:
    """Runs `main` in a process of its own. Searching the libraries' many objects for garbage would take seconds."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        return main()
    finally:
        gc.freeze()
