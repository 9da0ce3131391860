"""A training example, the renderings that it may have had, and the documents that each of them makes of it."""

import dataclasses
import datetime
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from memojax.data.answers import Answer
from memojax.data.chats import Chat, Form
from memojax.data.files import Record
from memojax.data.leftovers import Gap, untested_fields
from memojax.data.messages import KNOWN_KEYS, Message, has_reasoning, is_trained_on, role_of, standardized
from memojax.data.prompt_formats import FORMATS
from memojax.data.rendering import HEADERS, SAVED, TEXT, Habit, Rendered, Renderer, Rendering
from memojax.errors import UserError

PLAIN = "plain"  # the kind of a text that has no well-known header
MISSING = Gap("records have text that their rendering leaves out")
_LONGEST_CHAT = 1 << 20  # A text with more characters or tokens than this is a plain document.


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
    other_fields: Record  # Their text counts as untested, unless it stands in the content.
    labelled: Sequence[Answer] = ()

    @functools.cached_property
    def kind(self) -> Hashable:
        """Examples of one kind may have had the same renderings. This is None if there is only one way to read it."""
        if self.labelled or not self.renderer.source.tokenizer or len(self.content) > _LONGEST_CHAT:
            return None
        return HEADERS if self.renderer.markup.has_headers(self.as_text()) else PLAIN

    def as_text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        # An id that the model lacks is refused later, with the name of its record.
        return self.renderer.tokenizer.decode([self.content.clip(0, 2**31 - 1)])[0]

    def documents(self, how: Rendering | None = None) -> list[Document]:
        """Returns the text as it is or, with a rendering, as a chat that has an answer after each header."""
        content, answers = self.content, self.labelled
        untested = untested_fields(self.other_fields.items(), content) if isinstance(content, str) else []
        if how:
            if isinstance(content, str):
                bos_ids = self.renderer.tokenizer.bos_ids
                ids = self.renderer.tokenizer.encode(content)
                content = ids if tuple(ids[: len(bos_ids)]) == bos_ids else np.r_[bos_ids, ids]
            answers = self.renderer.markup.after_headers(content, how.headers)
        return [Document(self.name, content, answers, rendering=how, untested=untested)]


class Templates(NamedTuple):
    """What the user and the model's files say of the templates to try."""

    named: str | None = None
    days: tuple[datetime.date, ...] = ()  # on which the model may have been trained


@dataclasses.dataclass
class Dialogue:
    """A record that holds a chat, or several chats that share a prompt."""

    name: str
    renderer: Renderer
    templates: Templates
    form: Form
    chats: list[Chat]
    other_fields: Record  # Their text counts as untested, unless it stands in the rendering.

    @functools.cached_property
    def kind(self) -> Hashable:
        """Examples of one kind have the same candidates."""
        return self.form, bool(self.chats[0].tools), tuple(self._usual_templates()), self.idle_habits

    @functools.cached_property
    def _messages(self) -> list[Message]:
        return [message for chat in self.chats for message in chat.messages]

    @functools.cached_property
    def idle_habits(self) -> tuple[Habit, ...]:
        """The habits of trainers that find nothing to act on in this record."""
        chat, messages = self.chats[0], self._messages
        is_reasoned = any(map(has_reasoning, messages))
        can_matter = {
            Habit.EACH_TURN_AS_LAST: list(map(role_of, chat.messages)).count("user") > 1,
            Habit.AS_WRITTEN: chat.has_system_field or list(map(standardized, messages)) != messages,
            Habit.CONVERTED_ARGUMENTS: any(message.get("tool_calls") for message in messages),
            Habit.REASONING: is_reasoned,
            Habit.TIGHT_REASONING: is_reasoned,
            Habit.STRIPPED: any(text != text.strip() for text in chat.strings.values()),
            Habit.IGNORED_WEIGHTS: not all(map(is_trained_on, messages)),
        }
        return tuple(itertools.filterfalse(can_matter.get, can_matter))

    def candidates(self) -> Iterator[Rendering]:
        """Yields the renderings that trainers give such a record, the most usual first.

        Each habit is tried only where it can matter. A user who names a template settles some of them.
        """
        named = self.templates.named
        for template in [named] if named else self._usual_templates():
            jinja = self.renderer.jinja(template, self.chats[0])
            is_open = jinja and not named
            applies = {  # A trainer has at most one habit of each group.
                (Habit.EACH_TURN_AS_LAST, Habit.NO_PREAMBLE): is_open,
                (Habit.AS_WRITTEN,): jinja,
                (Habit.CONVERTED_ARGUMENTS,): jinja,
                (Habit.REASONING, Habit.TIGHT_REASONING): template != TEXT,
                (Habit.PREFILL,): is_open and self.renderer.prefill(jinja),
                (Habit.STRIPPED,): template != TEXT,
                (Habit.TOKENIZED_APART,): True,
                (Habit.EXTRA_BOS,): jinja and self.renderer.tokenizer.bos_ids,
            }
            choices = [
                [None, *(habit for habit in group if habit not in self.idle_habits)]
                for group in filter(applies.get, applies)
            ]
            days = self.templates.days if "strftime_now" in jinja else ()
            for habits in itertools.product(*choices):
                for today in (*days, None):
                    yield Rendering(template, tuple(filter(None, habits)), today)

    def _usual_templates(self) -> Iterator[str]:
        """Yields the names of the templates that trainers use for such a record, the most usual first."""
        chat, tokenizer = self.chats[0], self.renderer.tokenizer
        header = tokenizer.answer_header.strip()
        # A prompt may have gone through the chat template before it was saved.
        is_rendered = chat.strings and header and chat.messages[-2]["content"].rstrip().endswith(header)
        has_text = isinstance(chat.record.get("text"), str) and "text" not in self.form.shown_fields
        is_completion = chat.strings and self.form.prompt[:1] in ((), ("prompt",))
        if has_text and chat.strings and not is_completion:
            yield TEXT
        if is_completion or is_rendered:
            yield "joined"
        if is_rendered:
            return
        if tokenizer.has_chat_template or not (chat.strings or has_text):
            yield SAVED
        if has_text:
            yield TEXT
        for name, one in FORMATS.items():
            if tokenizer.has_token(one.start_token) if one.start_token else chat.strings:
                yield name

    def documents(self, how: Rendering | None = None) -> list[Document]:
        """Returns a document for each chat, in this rendering or else in the first candidate that takes the record."""
        errors = []
        for candidate in itertools.chain([how] if how else [], self.candidates()):
            try:
                rendered = [self.renderer.render(chat, candidate) for chat in self.chats]
                if candidate.template == TEXT:
                    rendered = [one for one in rendered if one.answers][:1]
                if not rendered:
                    raise UserError("its `text` does not hold its answers")
            except UserError as error:
                errors.append(error)
                if candidate.template == SAVED and not self.renderer.tokenizer.has_chat_template:
                    break
            else:
                notes = list(self._untested(rendered))
                return [
                    Document(self.name, one.ids, one.answers, rendering=candidate, untested=notes) for one in rendered
                ]
        raise errors[0]

    def _untested(self, rendered: list[Rendered]) -> Iterator[str]:
        """Yields what the counts must say of the record, if these are all that is tested of its chats."""
        fields = [
            (name, value) for name, value in self.other_fields.items() if name != "text" or not self._text_is_chat
        ]
        for message in self._messages:
            fields += [(key, value) for key, value in message.items() if key not in KNOWN_KEYS]
        yield from untested_fields(fields, "".join(one.text for one in rendered))
        has_answer = any(map(Chat.answer_turns, self.chats))
        if len(rendered) < len(self.chats) or not all(one.is_whole for one in rendered):
            yield MISSING
        elif has_answer and not any(one.answers for one in rendered):
            yield "records have an empty answer, and were tested only as plain text"
        if not has_answer:
            yield Gap("chats have no answer, and were tested only as plain text")
        if not all(map(role_of, self._messages)):
            yield Gap("chats have a role that is not known, whose turns were not tested")
        if Habit.IGNORED_WEIGHTS not in self.idle_habits:
            yield "chats have a turn that is marked as not trained on, which counts only if it comes out"

    @functools.cached_property
    def _text_is_chat(self) -> bool:
        """Tells whether the record's `text` is only one more rendering of its chat."""
        return self.renderer.render(self.chats[0], Rendering(TEXT)).is_whole


Example = Text | Dialogue
