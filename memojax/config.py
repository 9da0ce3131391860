"""The verbs with their options, and `Config`, which holds what a user has asked of any of them."""

import dataclasses
import difflib
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from memojax.ablation.options import AblateOptions
from memojax.audit.options import AuditOptions
from memojax.errors import UserError
from memojax.heads.options import CrpOptions, HeadsOptions
from memojax.mending.options import CleanOptions, RepairOptions
from memojax.options import JobOptions, Showing, declared, group
from memojax.study import options as study

_LONGEST_CONFIG = 1_000_000


@group
class ReportOptions(Showing, JobOptions):
    pass


class Verb(NamedTuple):
    """A verb of the command, as `--help` shows it."""

    does: str
    example: str
    options: type
    note: str = ""
    unlisted: type | None = None  # It takes these options too, but `--help` does not list them.

    def takes(self, option: str) -> bool:
        return option in declared(self.options) | declared(self.unlisted or self.options)


_LATER = "It also takes the options of `run`, and the run folder keeps them for the later stages."
_ANY = "It also takes the options of any other verb, so that it can share their config file."
VERBS = {
    "run": Verb(
        "Run the whole study. With no flags, this is the quick start.",
        "--samples=windows.parquet --taxonomies=paper --out=runs/mine",
        study.StudyOptions,
    ),
    "scan": Verb(
        "Audit a corpus: find how much of it a model has memorized, and which passages.",
        "--model=my-model --corpus=texts --out=runs/audit",
        AuditOptions,
    ),
    "clean": Verb(
        "Write an audit's corpus again without its private text, ready for training.",
        "--run=runs/audit --out=cleaned.jsonl",
        CleanOptions,
    ),
    "repair": Verb(
        "Train an audit's private text out of its model, save the result, and test whether anything still comes out.",
        "--run=runs/audit --out=repaired-model",
        RepairOptions,
        "Training again on the corpus that `clean` writes is safer.",
    ),
    "search": Verb(
        "Search a corpus until it has given enough memorized windows for a study.",
        "--corpus=texts --train_per_class=200 --out=runs/found",
        study.SearchOptions,
    ),
    "label": Verb(
        "Ask the model which rows of a table it has memorized.",
        "--samples=windows.parquet --out=runs/labelled",
        study.LabelOptions,
        _LATER,
        study.StudyOptions,
    ),
    "extract": Verb(
        "Run the study as far as choosing windows and storing their attention.",
        "--samples=windows.parquet --out=runs/mine",
        study.ExtractOptions,
        _LATER,
        study.StudyOptions,
    ),
    "train": Verb(
        "Run the study as far as the CNNs and ranking.csv.",
        "--out=runs/mine",
        study.TrainOptions,
        _LATER,
        study.StudyOptions,
    ),
    "localize": Verb("Run the study as far as Delta.", "--out=runs/mine", study.StudyOptions),
    "report": Verb(
        "Finish what a run folder holds, and draw its figures and report.html. This never starts a study.",
        "--out=runs/mine",
        ReportOptions,
        "If the folder holds a study, it also takes the options of `run` with which that study was started.",
        study.StudyOptions,
    ),
    "classify": Verb(
        "Label and classify new text or windows with a finished study.",
        "--run=runs/mine --samples=windows.parquet --json",
        study.ClassifyOptions,
    ),
    "ablate": Verb(
        "Knock out layers or heads, and measure what each class loses.",
        "--run=runs/mine --heads=induction",
        AblateOptions,
    ),
    "heads": Verb(
        "Score every head for induction, and fit a model of human recall (CMR) to it.",
        "--model=openai-community/gpt2 --out=runs/gpt2",
        HeadsOptions,
    ),
    "crp": Verb("Compute CMR's table of recall probabilities again.", "--out=crp_table.npz", CrpOptions),
    "plan": Verb(
        "Tell what a study needs in windows, disk and memory, without loading weights.",
        "--config=configs/paper.toml --devices=8x80GB",
        study.PlanOptions,
        _ANY,
    ),
    "fetch": Verb(
        "Download all that a command needs, so that it can run offline.",
        "--config=configs/paper.toml",
        study.InputOptions,
        _ANY,
    ),
}
OPTIONS = {name: option for verb in VERBS.values() for name, option in declared(verb.options).items()}
OPTIONS |= declared(AuditOptions)  # Its prefix_length takes more than the study's.

if TYPE_CHECKING:
    from memojax.config_fields import AllOptions
else:
    _FIELDS = [(name, option.kind, None) for name, option in OPTIONS.items()]
    AllOptions = dataclasses.make_dataclass("AllOptions", _FIELDS, frozen=True, kw_only=True)


@group
class Config(AllOptions):
    """Any of the options, by name. One that is left unset takes the run folder's value, or else its default."""

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            object.__setattr__(self, name, option.checked(getattr(self, name)))
        if [self.coordinator, self.processes, self.process_index].count(None) in (1, 2):
            raise UserError("coordinator, processes and process_index go together: give all three or none")
        if self.processes and (self.process_index or 0) >= self.processes:
            raise UserError(f"process_index must be less than processes ({self.processes})")

    @classmethod
    def from_toml(cls, path: str | Path, **overrides: Any) -> Self:
        """Reads options from a TOML file. The `overrides` win over it."""
        try:
            with Path(path).expanduser().open(encoding="utf-8-sig") as file:
                text = file.read(_LONGEST_CONFIG)
                if file.read(1):
                    raise UserError(f"{path} is too long for a config: over {_LONGEST_CONFIG:,} characters")
            values = tomllib.loads(text)
        except OSError as error:
            raise UserError(f"cannot read the config {path}: {error.strerror}") from error
        except UnicodeDecodeError as error:
            raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from error
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not valid TOML: {error}") from error
        for name in values.keys() - OPTIONS:
            close = difflib.get_close_matches(name.lower(), OPTIONS, n=1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise UserError(f"{path}: unknown key {name!r}{hint}")
        return cls(**values | overrides)

    def for_any_verb(self) -> dict[str, Any]:
        """Returns the options that are set, without a value that only an audit takes."""
        return {name: value for name, value in self.given().items() if value not in OPTIONS[name].words}

    def given(self, verb: str | None = None) -> dict[str, Any]:
        """Returns the options that are set. With a verb, any that the verb does not use is refused."""
        given = {name: value for name, value in vars(self).items() if value not in (None, ())}
        for option in given:
            if verb and not VERBS[verb].takes(option):
                users = [name for name in VERBS if VERBS[name].takes(option)]
                main_users = [name for name in users if name not in ("plan", "fetch", "report")]
                raise UserError(f"{verb} does not use --{option}, which is for {', '.join(main_users or users)}")
        return given
