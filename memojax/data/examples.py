"""A training example, the renderings that it may have had, and the documents that each of them makes of it."""

import dataclasses
import datetime
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from memojax.data import messages
from memojax.data.answers import Answer
from memojax.data.chats import Chat, Form
from memojax.data.files import Record
from memojax.data.leftovers import Gap, texts_by_field, untested_fields
from memojax.data.prompt_formats import FORMATS
from memojax.data.rendering import HEADERS, SAVED, TEXT, Layout, Reasoning, Rendered, Renderer, Rendering
from memojax.errors import UserError

PLAIN = "plain"  # the kind of a text that has no well-known header
_LONGEST_CHAT = 1 << 20  # A text with more characters or tokens than this is a plain document.


MISSING = Gap("records have text that their rendering leaves out")
NO_ANSWER = Gap("chats have no answer, and were tested only as plain text")
UNKNOWN_ROLE = Gap("chats have a role that is not known, whose turns were not tested")


class Document(NamedTuple):
    name: str
    content: str | Iterable[str] | np.ndarray  # text, whole or in parts, or token ids
    answers: Sequence[Answer] = ()  # what the model was trained to write, if that is not the whole document
    id: Any = None  # the record's own
    continues: bool = False  # It belongs to the same record as the document before it.
    rendering: Rendering | None = None
    untested: Sequence[str] = ()  # what the counts must say of its record


@dataclasses.dataclass
class Text:
    """A text or a row of ids. It is a plain document, unless it has labels or is a chat that was rendered already."""

    name: str
    renderer: Renderer
    content: str | np.ndarray
    labelled: Sequence[Answer] = ()
    other_fields: Record = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def kind(self) -> Hashable:
        """Examples of one kind have the same candidates. This is None for one that can be read in only one way."""
        if self.labelled or not self.renderer.source.tokenizer or len(self.content) > _LONGEST_CHAT:
            return None
        return HEADERS if self.renderer.markup.has_headers(self.as_text()) else PLAIN

    def as_text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        # An id that the model lacks is refused later, with the name of its record.
        return self.renderer.tokenizer.decode([self.content.clip(0, 2**31 - 1)])[0]

    def documents(self, how: Rendering | None = None) -> list[Document]:
        content, answers = self.content, self.labelled
        untested = untested_fields(texts_by_field(self.other_fields), content) if isinstance(content, str) else []
        if how and how.template == HEADERS:
            tokenizer = self.renderer.tokenizer
            ids = tokenizer.encode(content) if isinstance(content, str) else content
            if isinstance(content, str) and tuple(ids[: len(tokenizer.lead)]) != tokenizer.lead:
                ids = np.r_[tokenizer.lead, ids]
            content, answers = ids, self.renderer.markup.after_headers(ids, how.headers)
        return [Document(self.name, content, answers, rendering=how, untested=untested)]


class Templates(NamedTuple):
    """What the user and the model's files say of the templates to try."""

    named: str | None = None
    days: tuple[datetime.date, ...] = ()  # on which the model may have been trained


@dataclasses.dataclass
class Dialogue:
    """A record that holds a chat, or two chats that share a prompt."""

    name: str
    renderer: Renderer
    templates: Templates
    form: Form
    chats: list[Chat]
    fields: Record
    other_fields: Record  # Their text counts as untested, unless it stands in the rendering.

    @functools.cached_property
    def kind(self) -> "_Kind":
        every = [message for chat in self.chats for message in chat.messages]
        first, header = self.chats[0], self.renderer.tokenizer.answer_header.strip()
        return _Kind(
            self.form,
            has_strings=bool(first.strings),
            is_rendered=bool(first.strings and header and first.messages[-2]["content"].rstrip().endswith(header)),
            has_text=isinstance(self.fields.get("text"), str) and "text" not in self.form.fields,
            has_tools=bool(first.tools),
            has_turns=sum(messages.role_of(message) == "user" for message in first.messages) > 1,
            is_respelled=first.has_system_field or any(messages.standardized(one) != one for one in every),
            has_spaces=any(text != text.strip() for text in first.strings.values()),
            has_untrained=not all(map(messages.is_trained_on, every)),
            has_calls=any(message.get("tool_calls") for message in every),
            has_reasoning=any(map(messages.has_reasoning, every)),
        )

    def candidates(self) -> Iterator[Rendering]:
        """Yields the renderings that trainers give such a record, the most usual first."""
        for template in [self.templates.named] if self.templates.named else self._usual_templates():
            yield from self._variants(template)

    def _usual_templates(self) -> Iterator[str]:
        kind, tokenizer = self.kind, self.renderer.tokenizer
        is_completion = kind.has_strings and kind.form.prompt[:1] in ((), ("prompt",))
        if kind.has_text and kind.has_strings and not is_completion:
            yield TEXT
        if is_completion or kind.is_rendered:
            yield "joined"
        if kind.is_rendered:
            return
        if tokenizer.has_chat_template or not (kind.has_strings or kind.has_text):
            yield SAVED
        if kind.has_text:
            yield TEXT
        for name, one in FORMATS.items():
            if tokenizer.has_token(one.start_token) if one.start_token else kind.has_strings:
                yield name

    def _variants(self, template: str) -> Iterator[Rendering]:
        """Each choice of a trainer is tried only where it can matter. A user who names a template settles some."""
        kind, jinja = self.kind, self.renderer.jinja(template, self.kind.has_tools)
        is_open = bool(jinja) and not self.templates.named
        is_written = template != TEXT
        layouts = [one for one in Layout if one is not Layout.TURNS or kind.has_turns]

        def either(matters: object) -> tuple[bool, ...]:
            return (False, True) if matters else (False,)

        choices: dict[str, Sequence] = {
            "layout": layouts if is_open else [Layout.WHOLE],
            "as_written": either(jinja and kind.is_respelled),
            "other_arguments": either(jinja and kind.has_calls),
            "reasoning": list(Reasoning) if kind.has_reasoning and is_written else [Reasoning.TEMPLATE],
            "prefills": either(is_open and self.renderer.prefill(jinja)),
            "is_stripped": either(kind.has_spaces and is_written),
            "is_split": (False, True),
            "adds_bos": either(jinja and self.renderer.tokenizer.lead),
            "today": [*(self.templates.days if "strftime_now" in jinja else ()), None],
        }
        for values in itertools.product(*choices.values()):
            yield Rendering(template, **dict(zip(choices, values, strict=True)))

    def documents(self, how: Rendering | None = None) -> list[Document]:
        """If that rendering does not take this record, or none is named, the first candidate that takes it counts."""
        errors = []
        for candidate in itertools.chain([how] if how else [], self.candidates()):
            try:
                return self.rendered(candidate)
            except UserError as error:
                errors.append(error)
                if candidate.template == SAVED and not self.renderer.tokenizer.has_chat_template:
                    break
        raise errors[0]

    def rendered(self, how: Rendering) -> list[Document]:
        renderings = [self.renderer.render(chat, how, self.fields) for chat in self.chats]
        if how.template == TEXT:
            renderings = [one for one in renderings if one.answers][:1]
            if not renderings:
                raise UserError("its `text` does not hold its answers")
        untested = list(self._untested(renderings))
        return [Document(self.name, one.ids, one.answers, rendering=how, untested=untested) for one in renderings]

    def _untested(self, renderings: list[Rendered]) -> Iterator[str]:
        """Yields what the counts must say of the record under these renderings of its chats."""
        every = [message for chat in self.chats for message in chat.messages]
        fields = {name: value for name, value in self.other_fields.items() if name != "text" or not self._text_is_chat}
        others = itertools.chain(texts_by_field(fields), *map(messages.other_texts, every))
        yield from untested_fields(others, "".join(one.text for one in renderings))
        has_answer = any(any(chat.answers()) for chat in self.chats)
        if len(renderings) < len(self.chats) or not all(one.is_whole for one in renderings):
            yield MISSING
        elif has_answer and not any(one.answers for one in renderings):
            yield "records have an empty answer, and were tested only as plain text"
        if not has_answer:
            yield NO_ANSWER
        if not all(map(messages.role_of, every)):
            yield UNKNOWN_ROLE
        if self.kind.has_untrained:
            yield "chats have a turn that is marked as not trained on, which counts only if it comes out"

    @functools.cached_property
    def _text_is_chat(self) -> bool:
        """Tells whether the record's `text` is only one more rendering of its chat."""
        return self.renderer.render(self.chats[0], Rendering(TEXT), self.fields).is_whole


class _Kind(NamedTuple):
    """What the candidates of a dialogue depend on."""

    form: Form
    has_strings: bool
    is_rendered: bool  # Its prompt went through the chat template before it was saved.
    has_text: bool
    has_tools: bool
    has_turns: bool
    is_respelled: bool
    has_spaces: bool  # around the text of a field
    has_untrained: bool
    has_calls: bool
    has_reasoning: bool


Example = Text | Dialogue
