"""What the study's stages share: the options, the taxonomies, and each model's table."""

import dataclasses
import functools

from memojax.data.table import Samples, read_stored_samples
from memojax.memorization.policy import Policy
from memojax.runs.folder import RunFolder
from memojax.runs.job import Given, Job
from memojax.runs.models import Model
from memojax.shapes import Shape, SuffixShape
from memojax.study import answers
from memojax.study.options import StudyOptions
from memojax.study.records import EXTRACT, LABEL, LOCALIZE, SEARCH, TRAIN
from memojax.study.replicate import Replicate
from memojax.study.taxonomy.families import expand
from memojax.study.taxonomy.selector import Sizes, asked_sizes
from memojax.study.taxonomy.taxonomy import Taxonomy, parse_taxonomy


def shape_of(options: StudyOptions) -> Shape:
    kind = SuffixShape if options.split == "suffixes" else Shape
    return kind(options.prefix_length, options.suffix_length)


class StudyJob(Job[StudyOptions]):
    kind = StudyOptions
    stages = (SEARCH, LABEL, EXTRACT, TRAIN, LOCALIZE)

    @classmethod
    def resolve(cls, folder: RunFolder, given: Given) -> StudyOptions:
        """Returns the options with all taxonomies spelled out. The one to localize is among them."""
        inherited = cls.inherited(folder)
        if not inherited.get("samples"):
            # The lengths that the folder has are the audit's, and its table of answers has a shape of its own.
            chosen = {name for name in ("split", "taxonomies") if inherited.get(name)}
            given = {name: value for name, value in answers.defaults(folder).items() if name not in chosen} | {**given}
        focus = given.get("localize") or folder.record.later.get("localize")
        if focus:
            given = {**given, "taxonomies": (*given.get("taxonomies", ()), focus)}
        options = super().resolve(folder, given)
        names = tuple(taxonomy.name for taxonomy in expand(options.taxonomies, options.duplicate_thresholds))
        return dataclasses.replace(options, taxonomies=names, localize=focus and parse_taxonomy(focus).name)

    @property
    def taxonomies(self) -> list[Taxonomy]:
        return list(map(parse_taxonomy, self.options.taxonomies))

    @functools.cached_property
    def tables(self) -> dict[Model, Samples]:
        """The tables that are in memory."""
        return {}

    @property
    def shape(self) -> Shape:
        return shape_of(self.options)

    @property
    def sizes(self) -> Sizes | None:
        """The sizes of a class that were selected or, before that, asked for."""
        values = vars(self.options) | EXTRACT.frozen(self.folder)
        return asked_sizes(values["train_per_class"], values["eval_per_class"])

    def replicates(self, repeat: int = 0) -> list[Replicate]:
        return [Replicate(model, self.shape, repeat) for model in self.models]

    def seed(self, repeat: int) -> int:
        return (self.options.seed + repeat) % 2**31

    def table(self, model: Model) -> Samples:
        """Returns the model's windows. They stay in memory, where stages change them, until they leave `tables`."""
        if model not in self.tables:
            self.tables[model] = read_stored_samples(model.table, model.record.architecture["vocab"], self.shape)
        return self.tables[model]

    def policy(self, model: Model) -> Policy:
        """Says how the model is shown a window. That stays as it was when the model's table was made."""
        labelled = LABEL.of(model)
        return Policy(self.shape, labelled.bos_ids if labelled else model.source.bos_ids, model.source.config_end_ids)
