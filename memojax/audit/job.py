"""A scan's options and models. It takes only its inputs from an earlier scan of the folder."""

import dataclasses
import datetime
from pathlib import Path

from memojax.audit import output_folders
from memojax.audit.gate import Gate
from memojax.audit.options import AuditOptions
from memojax.audit.records import AUDIT
from memojax.data.cells import field_name
from memojax.data.chats import Form
from memojax.data.examples import Templates
from memojax.data.formats import open_text, opening, shown
from memojax.data.prompt_formats import FORMATS
from memojax.data.records import Reading
from memojax.data.rendering import FILE, SAVED, TEXT, Renderer
from memojax.errors import UserError
from memojax.model.source import Source
from memojax.options import declared
from memojax.runs import inputs
from memojax.runs.folder import RunFolder
from memojax.runs.job import Given, Job
from memojax.runs.record import load

_INPUTS = ("model", "corpus", "heldout", "reference_model", "secrets", "secret_pattern")
_TEMPLATE_NAMES = (SAVED, TEXT, *FORMATS)
_TRAINING_DAYS = 2  # Training data is rendered on the day on which the weights are saved, or not long before.


class AuditJob(Job[AuditOptions]):
    kind = AuditOptions

    def __init__(self, folder: RunFolder, given: Given, beside: Job | None = None) -> None:
        asked = declared(self.kind)["model"].located(given.get("model", ()))
        # All that any scan here has named. A folder among them is searched again, since it may have new models.
        gate = load(Gate, folder.record.gate) or Gate(named=[model.id for model in folder.models if AUDIT.of(model)])
        self.named = list(dict.fromkeys([*gate.named, *asked]))
        asked = asked or [id_ for id_ in self.named if not is_gone(id_)]
        found = [output_folders.contents(id_) for id_ in asked]
        models = tuple(id_ for one in found for id_ in one.models)
        self.found_models = set(models) - set(asked)  # The user has named only the folder above these.
        self.gaps = [
            f"the weights in {shown(path)} cannot be read as a model" for one in found for path in one.unreadable
        ]
        super().__init__(folder, {**given, "model": models} if models else given, beside)
        self.jinja = _read_template(self.options.template)

    @classmethod
    def resolve(cls, folder: RunFolder, given: Given) -> AuditOptions:
        """Any other option of an earlier scan could narrow what is tested, or change which model is."""
        others = declared(cls.kind).keys() - given.keys() - set(_INPUTS)
        defaults = AuditOptions()
        return dataclasses.replace(super().resolve(folder, given), **{name: getattr(defaults, name) for name in others})

    def reading(self, source: Source) -> Reading:
        options, form = self.options, None
        if options.answer_field:
            form = Form(tuple(map(field_name, options.prompt_field)), (field_name(options.answer_field),))
        saved = datetime.date.fromtimestamp(source.weight_files[-1].stat().st_mtime)
        days = tuple(saved - datetime.timedelta(back) for back in range(_TRAINING_DAYS))
        return dataclasses.replace(
            inputs.reading(options, source),
            renderer=Renderer(source, self.jinja),
            form=form,
            templates=Templates(FILE if self.jinja else options.template, days),
            accounts=True,
        )


def is_gone(id_: str) -> bool:
    return Path(id_).is_absolute() and not Path(id_).exists()


def _read_template(template: str | None) -> str | None:
    """Returns the text of the file that --template names, unless that is a well-known name."""
    if template is None or template in _TEMPLATE_NAMES:
        return None
    path = Path(template).expanduser()
    if not path.is_file():
        raise UserError(f"template: {template:.80} is neither a Jinja file nor one of {', '.join(_TEMPLATE_NAMES)}")
    with opening(path), open_text(path) as file:
        jinja = file.read()
    if "{" not in jinja:
        raise UserError(f"template: {template} is no Jinja template, since it prints nothing of a record")
    return jinja
