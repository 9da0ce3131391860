"""The ways in which a trainer may have turned a chat into text, and the text and the answers that each way gives."""

import bisect
import datetime
import enum
import functools
import itertools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from memojax.data import marks, messages
from memojax.data.answers import Answer, Markup
from memojax.data.chats import Chat
from memojax.data.leftovers import is_prose
from memojax.data.messages import Message
from memojax.data.prompt_formats import FORMATS
from memojax.errors import UserError
from memojax.model.source import Source
from memojax.model.tokenizer import TEMPLATE_DATE, Tokenizer

# These stand beside the names of the `FORMATS`.
SAVED, FILE, TEXT, HEADERS = "saved", "file", "text", "headers"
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


class Reasoning(enum.Enum):
    TEMPLATE = ""  # The template decides what becomes of it.
    KEPT = "with all reasoning kept"
    TIGHT = "with all reasoning kept and no line breaks at its tags"


class Rendering(NamedTuple):
    """A template, and what a trainer did besides running it."""

    template: str
    layout: Layout = Layout.WHOLE
    as_written: bool = False  # Roles keep their spelling, parts stay apart, and a field `system` is ignored.
    other_arguments: bool = False
    reasoning: Reasoning = Reasoning.TEMPLATE
    prefills: bool = False  # The last answer follows all that the template writes when it asks the model for one.
    is_stripped: bool = False
    is_split: bool = False
    adds_bos: bool = False
    today: datetime.date | None = None
    ignores_weights: bool = False
    headers: tuple[str, ...] = ()  # These stand before the answers of a rendered text that has no well-known one.

    def describe(self) -> str:
        notes = {
            self.layout.value: self.layout.value,
            "with roles and parts as the records spell them": self.as_written,
            "with the arguments of tool calls converted from or to JSON": self.other_arguments,
            self.reasoning.value: self.reasoning.value,
            "with the answer after the whole generation prompt": self.prefills,
            "without the spaces around each field": self.is_stripped,
            "with each answer tokenized apart from its prompt": self.is_split,
            "after one more BOS token": self.adds_bos,
            f"dated {self.today}": self.today,
            "with the turns that are marked as not trained on": self.ignores_weights,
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
        chat = _prepared(chat, how)
        marker = self._marker(jinja)
        marked, pieces = marker.pieces(chat.messages)
        if how.template == TEXT:
            text = readable(str(fields.get("text") or ""))
            found = marks.search(text, pieces)
        else:
            text = marks.unmarked(self._write(chat, how, jinja, fields))
            strings = {
                name: marker.mark(value, len(marked) - (1 if place == len(chat.strings) else 2), pieces)
                for place, (name, value) in enumerate(chat.strings.items(), 1)
            }
            with_marks = self._write(chat._replace(messages=marked, strings=strings), how, jinja, fields)
            # A template that looks closely at the text may write something else once that has marks.
            is_alike = marks.unmarked(with_marks) == text
            found = marks.follow(with_marks, pieces) if is_alike else marks.search(text, list(dict.fromkeys(pieces)))

        ids, offsets = self._encode(text, _answer_starts(chat, found, text) if how.is_split else [], how, bool(jinja))
        header = self._header(jinja) if jinja else ""
        answers = self._answers(chat, found, text, ids, offsets, header)
        is_whole = set(pieces) <= {one.piece for one in found} and all(_name(tool) in text for tool in chat.tools)
        if how.template == TEXT and found:  # What the record's own text has after the chat would never be tested.
            is_whole &= not is_prose(text[max(one.end for one in found) :])
        return Rendered(text, ids, answers, is_whole)

    def _write(self, chat: Chat, how: Rendering, jinja: str, fields: dict[str, Any]) -> str:
        shown = chat.messages[1:] if how.as_written and chat.has_system_field else chat.messages
        if how.reasoning is not Reasoning.TEMPLATE:
            shown = [_with_hidden_tags(message) for message in shown]
        if how.template in FORMATS:
            end_of_text = self.tokenizer.decode(list(self.markup.end_ids[:1])) or ""
            return readable(FORMATS[how.template].write(shown, chat.strings, end_of_text))
        if not jinja:
            raise UserError(
                f"the tokenizer of {self.tokenizer.name} has no chat template; put the one that training used into "
                "chat_template.jinja beside the tokenizer's files, or give it to scan as --template"
            )
        own = {name: value for name, value in (fields | chat.strings).items() if name not in _RESERVED}
        variables = (own if how.template == FILE else {}) | chat.variables

        def run(some: list[Message], with_tools: bool = False) -> str:
            tools = {"tools": chat.tools if with_tools and chat.tools else None}
            text = readable(self.tokenizer.render_chat(some, jinja, variables | tools, how.today or TEMPLATE_DATE))
            return _prefilled(text, self._header(jinja), self.prefill(jinja)) if how.prefills else text

        if how.layout is Layout.WHOLE:
            return run(shown, with_tools=True)
        first, *later = turns = _turns(shown)
        if how.layout is Layout.TURNS:
            return run(first, with_tools=True) + _turn_by_turn(run, later)
        bos = self.tokenizer.bos_token
        return (bos if run(_EARLIER_TURNS).startswith(bos) else "") + _turn_by_turn(run, turns)

    def _encode(self, text: str, cuts: list[int], how: Rendering, has_template: bool) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids and their characters, with the text tokenized apart between the `cuts`.

        A chat template writes its own special tokens. Around any other text, a trainer puts BOS and end-of-text.
        """
        parts = [self.tokenizer.encode_with_offsets(text[a:b]) for a, b in itertools.pairwise([0, *cuts, len(text)])]
        ids = np.concatenate([own for own, _ in parts])
        offsets = np.concatenate([own + start for (_, own), start in zip(parts, [0, *cuts], strict=True)])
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


def _name(tool: dict) -> str:
    function = tool.get("function", tool)
    return str(function.get("name", "") if isinstance(function, dict) else function)


def _prepared(chat: Chat, how: Rendering) -> Chat:
    """Returns the chat as the trainer handed it to its template."""
    prepared, strings = chat.messages, chat.strings
    if not how.as_written:
        prepared = list(map(messages.standardized, prepared))
    if how.other_arguments:
        prepared = list(map(messages.with_other_arguments, prepared))
    if how.reasoning is not Reasoning.TEMPLATE:
        prepared = [messages.with_reasoning_inline(one, tight=how.reasoning is Reasoning.TIGHT) for one in prepared]
    if how.is_stripped and strings:
        prepared = [*prepared[:-2], *(one | {"content": one["content"].strip()} for one in prepared[-2:])]
        strings = {name: text.strip() for name, text in strings.items()}
    if how.ignores_weights:
        prepared = [one | {"weight": 1, "train": True} for one in prepared]
    return chat._replace(messages=prepared, strings=strings)


def _answer_starts(chat: Chat, found: list[marks.Found], text: str) -> list[int]:
    """Returns the character at which each answer starts, with any white space that its own content starts with."""
    firsts = {one.piece.message: one.start for one in reversed(found)}
    starts = []
    for place, _ in chat.answers():
        content = str(chat.messages[place].get("content") or "")
        spaces = content[: len(content) - len(content.lstrip())]
        if place in firsts:
            starts.append(firsts[place] - (len(spaces) if text.endswith(spaces, 0, firsts[place]) else 0))
    return sorted(starts)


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


def _turn_by_turn(run: Callable[[list[Message]], str], turns: list[list[Message]]) -> str:
    """Has a template write each turn as the last one of a chat, and cuts off what it writes before that."""
    earlier_answer = _EARLIER_TURNS[-1]["content"]
    closing = run(_EARLIER_TURNS).partition(earlier_answer)[2]
    texts = (run(_EARLIER_TURNS + turn).partition(earlier_answer)[2] for turn in turns)
    return "".join(text.removeprefix(os.path.commonprefix([text, closing])) for text in texts)  # noqa: RUF071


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
