"""A scan's options and models. It takes only its inputs from an earlier scan of the folder."""

import dataclasses
import datetime
from pathlib import Path
from typing import Any

from memojax import progress
from memojax.audit import output_folders
from memojax.audit.gate import Gate
from memojax.audit.options import AuditOptions
from memojax.audit.records import AUDIT
from memojax.backends.choice import JAX
from memojax.data.cells import field_name
from memojax.data.chats import Form
from memojax.data.examples import Templates
from memojax.data.formats import open_text, opening, shown
from memojax.data.prompt_formats import FORMATS
from memojax.data.records import CorpusFormat
from memojax.data.rendering import FILE, SAVED, TEXT, Renderer
from memojax.errors import UserError
from memojax.lm import LanguageModel
from memojax.model.source import Source
from memojax.runs import inputs
from memojax.runs.folder import RunFolder
from memojax.runs.job import Given, Job, given_models
from memojax.runs.models import Model
from memojax.runs.record import load

_INPUTS = ("model", "corpus", "heldout", "reference_model", "secrets", "allow")
_TEMPLATE_NAMES = (SAVED, TEXT, *FORMATS)
_TRAINING_DAYS = 2  # Training data is rendered on the day on which the weights are saved, or not long before.


class AuditJob(Job[AuditOptions]):
    kind = AuditOptions

    def __init__(self, folder: RunFolder, given: Given) -> None:
        """Searches the folders that --model names for models or, without it, all that an earlier scan has named."""
        last_scan = load(Gate, folder.record.gate)
        named_before = last_scan.named if last_scan else [model.id for model in folder.models if AUDIT.of(model)]
        self.named = list(dict.fromkeys([*named_before, *given_models(given)]))
        asked = given_models(given) or [id_ for id_ in self.named if not is_gone(id_)]
        models: tuple[str, ...] = ()
        self.gaps = []
        for found in map(output_folders.contents, asked):
            models += tuple(found.models)
            self.gaps += [f"the weights in {shown(path)} cannot be read as a model" for path in found.unreadable]
        self.found_models = set(models) - set(asked)  # The user has named only the folder above these.
        super().__init__(folder, {**given, "model": models} if models else given)
        self.jinja = _read_template(self.options.template)

    @classmethod
    def inherited(cls, folder: RunFolder) -> dict[str, Any]:
        """Returns only the inputs. Any other option of an earlier scan could narrow what is tested.

        An allow list narrows only what is flagged, and the verdict counts what it let through.
        """
        return {name: folder.record.config.get(name) for name in _INPUTS}

    @classmethod
    def resolve(cls, folder: RunFolder, given: Given) -> AuditOptions:
        """Returns the options, with the folder's secret patterns unless others are given."""
        patterns = given.get("secret_pattern") or folder.secret_patterns()
        given = {**given, "secret_pattern": patterns}
        if given.get("template", SAVED) not in _TEMPLATE_NAMES:  # `clean` and `repair` may start in another folder.
            given["template"] = str(Path(given["template"]).expanduser().absolute())
        return super().resolve(folder, given)

    def is_private(self) -> bool:
        """An audit always is, since it gathers what is most private in a corpus."""
        return True

    def audited_model(self, model: Model, backend: str) -> LanguageModel:
        """Loads the model with this backend, in place of the last one."""
        if backend == JAX:
            return self.language_model(model)
        from memojax.backends.transformers import TransformersModel  # It imports PyTorch.

        if not isinstance(self._loaded.get(model.source), TransformersModel):
            self.unload()
            progress.note(f"Loading {model.id} with transformers")
            self._loaded[model.source] = TransformersModel(model.source, self.options.batch_size)
        return self._loaded[model.source]

    def reading(self, source: Source) -> CorpusFormat:
        """Says how the corpus's records become the text that this model may have been trained on."""
        options = self.options
        form = None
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
    """Tells whether the id names a local model that has been deleted."""
    return Path(id_).is_absolute() and not Path(id_).exists()


def _read_template(template: str | None) -> str | None:
    """Returns the text of the file that --template names, unless that is a well-known name."""
    if template is None or template in _TEMPLATE_NAMES:
        return None
    path = Path(template).expanduser()
    if not path.is_file():
        raise UserError(f"template: {path.name:.80} is neither a Jinja file nor one of {', '.join(_TEMPLATE_NAMES)}")
    with opening(path), open_text(path) as file:
        jinja = file.read()
    if "{" not in jinja:
        raise UserError(f"template: {template} is no Jinja template, since it prints nothing of a record")
    return jinja
