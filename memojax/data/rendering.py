"""The ways in which a trainer may have turned a chat into text, and the text and the answers that each way gives."""

import bisect
import datetime
import enum
import functools
import itertools
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from memojax.data import marks, messages
from memojax.data.answers import Answer, Markup
from memojax.data.chats import Chat
from memojax.data.messages import Message
from memojax.data.prompt_formats import FORMATS
from memojax.errors import UserError
from memojax.model.source import Source
from memojax.model.tokenizer import TEMPLATE_DATE, Tokenizer

# These stand beside the names of the `FORMATS`.
SAVED, FILE, TEXT, PLAIN, HEADERS = "saved", "file", "text", "plain", "headers"
_DESCRIPTIONS = {name: one.description for name, one in FORMATS.items()} | {
    SAVED: "the tokenizer's chat template",
    FILE: "the template that --template names",
    TEXT: "the record's own `text`",
    HEADERS: "the record's own text, with an answer after each header",
}
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_EARLIER_TURNS = [{"role": "user", "content": "zqjquestion"}, {"role": "assistant", "content": "zqjanswer"}]
# A record's field of such a name is no variable of a template, since transformers would take it as an argument.
_RESERVED = {
    "messages",
    "conversation",
    "conversations",
    "tools",
    "documents",
    "chat_template",
    "padding",
    "max_length",
}


class Layout(enum.Enum):
    WHOLE = ""
    # Many templates write a chat's last turn in another way than the earlier ones, and some trainers undo that.
    TURNS = "with each turn written as a last one"
    BARE = "turn by turn and without its preamble"


class Rendering(NamedTuple):
    """A template, and what a trainer did besides running it."""

    template: str
    layout: Layout = Layout.WHOLE
    as_written: bool = False  # Roles keep their spelling, parts stay apart, and a field `system` is ignored.
    other_arguments: bool = False
    keeps_reasoning: bool = False
    prefills: bool = False  # The last answer follows all that the template writes when it asks the model for one.
    adds_bos: bool = False
    today: datetime.date | None = None
    header: str = ""  # stands before the answer of a rendered text, where none of the well-known ones does

    def describe(self) -> str:
        notes = {
            self.layout.value: self.layout.value,
            "with roles and parts as the records spell them": self.as_written,
            "with the arguments of tool calls converted from or to JSON": self.other_arguments,
            "with all reasoning kept": self.keeps_reasoning,
            "with the answer after the whole generation prompt": self.prefills,
            "after one more BOS token": self.adds_bos,
            f"dated {self.today}": self.today,
        }
        return ", ".join([_DESCRIPTIONS[self.template], *(note for note, holds in notes.items() if holds)])


class Rendered(NamedTuple):
    text: str
    ids: np.ndarray
    answers: list[Answer]
    is_whole: bool  # All text of the chat's messages, and the name of each tool, stands in the text.


def readable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    return _SURROGATE.sub("?", text)


class Renderer:
    """Renders chats for one model. `jinja` is the text of the user's own template, if there is one."""

    def __init__(self, source: Source, jinja: str | None = None) -> None:
        self.source, self._jinja = source, jinja
        self._marker = functools.cache(marks.Marker)
        self.prefill = functools.cache(self._find_prefill)
        self._header = functools.cache(lambda template: self.tokenizer.header_in(template))

    @property
    def tokenizer(self) -> Tokenizer:
        return self.source.need_tokenizer("read a chat or an instruction")

    @functools.cached_property
    def markup(self) -> Markup:
        saved = self.source.tokenizer.answer_header if self.source.tokenizer else ""
        return Markup(self.source, self._header(self._jinja) if self._jinja else saved)

    def jinja(self, template: str, has_tools: bool = False) -> str:
        """Returns the Jinja text of a rendering's template, which is empty if it has none."""
        saved = self.tokenizer.chat_template(has_tools) if template == SAVED else None
        return (self._jinja if template == FILE else saved) or ""

    def _find_prefill(self, jinja: str) -> str:
        """Returns what only the generation prompt has after an answer's header, such as an empty thought."""
        try:
            finished = self.tokenizer.render_chat(_EARLIER_TURNS, jinja, {})
        except UserError:
            return ""
        plain = finished.partition(_EARLIER_TURNS[0]["content"])[2].partition(_EARLIER_TURNS[1]["content"])[0]
        header = self._header(jinja)
        return header.removeprefix(plain) if plain and header.startswith(plain) else ""

    def render(self, chat: Chat, how: Rendering, fields: dict[str, Any]) -> Rendered:
        """`fields` are all those of the chat's record."""
        jinja = self.jinja(how.template, bool(chat.tools))
        prepared = _prepared(chat, how)
        marker = self._marker(jinja)
        marked, pieces = marker.pieces(prepared)
        if how.template == TEXT:
            text = readable(str(fields.get("text") or ""))
            found = marks.search(text, pieces)
        else:
            text = marks.unmarked(self._write(chat._replace(messages=prepared), how, jinja, fields))
            strings = {
                name: marker.mark(value, len(marked) - (1 if place == len(chat.strings) else 2), pieces)
                for place, (name, value) in enumerate(chat.strings.items(), 1)
            }
            with_marks = self._write(chat._replace(messages=marked, strings=strings), how, jinja, fields)
            # A template that looks closely at the text may write something else once that has marks.
            is_alike = marks.unmarked(with_marks) == text
            found = marks.follow(with_marks, pieces) if is_alike else marks.search(text, list(dict.fromkeys(pieces)))

        ids, offsets = self._encode(text, how, has_template=bool(jinja))
        header = self._header(jinja) if jinja else ""
        answers = self._answers(chat, found, text, ids, offsets, header)
        tools = [str(tool.get("function", tool).get("name", "")) for tool in chat.tools]
        is_whole = set(pieces) <= {one.piece for one in found} and all(name in text for name in tools)
        return Rendered(text, ids, answers, is_whole)

    def _write(self, chat: Chat, how: Rendering, jinja: str, fields: dict[str, Any]) -> str:
        shown = chat.messages[1:] if how.as_written and chat.has_system_field else chat.messages
        if how.keeps_reasoning:
            shown = [_with_hidden_tags(message) for message in shown]
        if how.template in FORMATS:
            end_of_text = self.tokenizer.decode(list(self.markup.end_ids[:1])) or ""
            return readable(FORMATS[how.template].write(shown, chat.strings, end_of_text))
        if not jinja:
            raise UserError(
                f"the tokenizer of {self.tokenizer.name} has no chat template; name the one that training used with "
                "--template, or put it into chat_template.jinja beside the tokenizer's files"
            )
        own = {name: value for name, value in (fields | chat.strings).items() if name not in _RESERVED}
        variables = (own if how.template == FILE else {}) | chat.variables

        def run(some: list[Message], with_tools: bool = False) -> str:
            tools = {"tools": chat.tools if with_tools and chat.tools else None}
            text = readable(self.tokenizer.render_chat(some, jinja, variables | tools, how.today or TEMPLATE_DATE))
            return _prefilled(text, self._header(jinja), self.prefill(jinja)) if how.prefills else text

        if how.layout is Layout.WHOLE:
            return run(shown, with_tools=True)
        # The template writes each turn as the last of a chat, and what it writes before that is cut off.
        opening, _, closing = run(_EARLIER_TURNS).rpartition(_EARLIER_TURNS[-1]["content"])
        first, *later = turns = _turns(shown)
        if how.layout is Layout.TURNS:
            text, turns = run(first, with_tools=True), later
        else:
            text = self.tokenizer.bos_token if opening.startswith(self.tokenizer.bos_token) else ""
        for turn in turns:
            rest = run(_EARLIER_TURNS + turn).partition(_EARLIER_TURNS[-1]["content"])[2]
            text += rest.removeprefix(os.path.commonprefix([rest, closing]))  # noqa: RUF071
        return text

    def _encode(self, text: str, how: Rendering, has_template: bool) -> tuple[np.ndarray, np.ndarray]:
        """A chat template writes its own special tokens. Around any other text, a trainer puts BOS and end-of-text."""
        ids, offsets = self.tokenizer.encode_with_offsets(text)
        lead, end = self.tokenizer.lead, self.markup.end_ids[:1]
        if not how.adds_bos and (has_template or tuple(ids[: len(lead)]) == lead):
            lead = ()
        if how.template not in FORMATS or FORMATS[how.template].start_token or tuple(ids[-1:]) == end:
            end = ()
        edges = np.zeros((len(lead), 2), int), offsets, np.full((len(end), 2), len(text))
        return np.r_[lead, ids, end].astype(np.int32), np.concatenate(edges)

    def _answers(
        self, chat: Chat, found: list[marks.Found], text: str, ids: np.ndarray, offsets: np.ndarray, header: str
    ) -> list[Answer]:
        """An answer runs from its message's first piece to its last. A token that spans an edge belongs to it."""
        token_starts, token_ends = offsets.T.tolist() if len(offsets) else ([], [])
        turns, answers = dict(chat.answers()), []
        runs = [(place, list(run)) for place, run in itertools.groupby(found, lambda one: one.piece.message)]
        for number, (place, run) in enumerate(runs):
            if place not in turns:
                continue
            before = runs[number - 1][1][-1].end if number else 0
            after = (
                bisect.bisect_right(token_ends, runs[number + 1][1][0].start) if number + 1 < len(runs) else len(ids)
            )
            start = bisect.bisect_right(token_ends, run[0].start)
            end = bisect.bisect_left(token_starts, run[-1].end)
            if chat.messages[place].get("tool_calls"):  # Numbers have no marks, so a call is taken to its end.
                end = next((token for token in range(end, after) if ids[token] in self.markup.ids), end)
            at = text.rfind(header, before, run[0].start) if header else -1
            turn_start = bisect.bisect_right(token_ends, at + len(header)) if at >= 0 else start
            answers += self.markup.answer(ids, start, end, turns[place], turn_start, after)
        return answers


def _prepared(chat: Chat, how: Rendering) -> list[Message]:
    prepared = chat.messages if how.as_written else list(map(messages.standardized, chat.messages))
    if how.other_arguments:
        prepared = list(map(messages.with_other_arguments, prepared))
    return list(map(messages.with_reasoning_inline, prepared)) if how.keeps_reasoning else prepared


def _prefilled(text: str, header: str, prefill: str) -> str:
    """Completes the last answer's header, which ends with the prefill, unless it is complete."""
    before, found, answer = text.rpartition(header.removesuffix(prefill))
    return before + header + answer.removeprefix(prefill) if found else text


def _with_hidden_tags(message: Message) -> Message:
    """A template cannot drop reasoning whose tags it does not recognize."""
    content = message.get("content")
    return (
        message | {"content": content.replace("think>", f"think{marks.BLANK}>")}
        if isinstance(content, str)
        else message
    )


def _turns(chat: Sequence[Message]) -> list[list[Message]]:
    """Cuts a chat before each question that follows an answer."""
    turns: list[list[Message]] = [[]]
    has_answer = False
    for message in chat:
        role = messages.role_of(message)
        if role == "user" and has_answer:
            turns.append([])
        has_answer = role == "assistant" or (has_answer and role != "user")
        turns[-1].append(message)
    return turns
