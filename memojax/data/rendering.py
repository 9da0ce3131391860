"""The ways in which a trainer may have turned a chat into text, and the text and the answers that each way gives."""

import bisect
import datetime
import enum
import functools
import itertools
from os.path import commonprefix
from typing import NamedTuple

import numpy as np

from memojax.data import marks
from memojax.data.answers import Answer, Markup
from memojax.data.chats import Chat
from memojax.data.leftovers import is_prose
from memojax.data.messages import (
    TEXT_KEYS,
    Message,
    role_of,
    standardized,
    with_converted_arguments,
    with_reasoning_inline,
)
from memojax.data.prompt_formats import FORMATS
from memojax.errors import UserError
from memojax.model.source import Source
from memojax.model.tokenizer import TEMPLATE_DATE, Tokenizer

# A rendering's template is one of these, or the name of one of the `FORMATS`.
SAVED, FILE, TEXT, HEADERS = "saved", "file", "text", "headers"
_DESCRIPTIONS = {name: one.description for name, one in FORMATS.items()} | {
    SAVED: "the tokenizer's chat template",
    FILE: "the template that --template names",
    TEXT: "the record's own `text`",
    HEADERS: "the record's own text, with an answer after each header",
}
# A made-up turn, which shows what a template writes around a question and an answer.
_QUESTION = "zqjquestion"
_ANSWER = "zqjanswer"
_PROBE = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
# A record's field of such a name is no variable of a template, since transformers would take it as an argument.
_RESERVED = (
    "messages",
    "conversation",
    "conversations",
    "tools",
    "documents",
    "chat_template",
    "padding",
    "max_length",
)


class Habit(enum.StrEnum):
    """What a trainer may do besides running a template. The value is what the verdict says of it."""

    # Many templates write a chat's last turn in another way than the earlier ones, and some trainers undo that.
    EACH_TURN_AS_LAST = "with each turn written as a last one"
    NO_PREAMBLE = "turn by turn and without its preamble"
    AS_WRITTEN = "with roles and parts as the records spell them"  # A field `system` is then ignored too.
    CONVERTED_ARGUMENTS = "with the arguments of tool calls converted from or to JSON"
    REASONING = "with all reasoning kept"
    TIGHT_REASONING = "with all reasoning kept and no line breaks at its tags"
    PREFILL = "with the answer after the whole generation prompt"
    STRIPPED = "without the spaces around each field"
    TOKENIZED_APART = "with each answer tokenized apart from its prompt"
    EXTRA_BOS = "after one more BOS token"
    IGNORED_WEIGHTS = "with the turns that are marked as not trained on"


_THOUGHTS = {Habit.REASONING: "<think>\n{}\n</think>\n\n", Habit.TIGHT_REASONING: "<think>{}</think>"}


class Rendering(NamedTuple):
    """One way to turn a record into text: a template, and what a trainer did besides running it."""

    template: str
    habits: tuple[Habit, ...] = ()
    today: datetime.date | None = None  # for a template that writes the date
    headers: tuple[str, ...] = ()  # These stand before the answers of a rendered text that has no well-known one.

    def describe(self) -> str:
        description = ", ".join([_DESCRIPTIONS[self.template], *self.habits])
        return f"{description}, dated {self.today}" if self.today else description


class Rendered(NamedTuple):
    text: str
    ids: np.ndarray
    answers: list[Answer]
    is_whole: bool  # All text of the chat's messages, and the name of each tool, stands in the text.


def readable(text: str) -> str:
    """Replaces any half of a surrogate pair, which JSON can spell and no tokenizer takes."""
    return text.encode(errors="replace").decode()


class Renderer:
    """Renders chats for one model. `jinja` is the text of the user's own template, if there is one."""

    def __init__(self, source: Source, jinja: str | None = None) -> None:
        self.source = source
        self._own_jinja = jinja or ""
        self.prefill = functools.cache(self._find_prefill)
        self._header = functools.cache(lambda jinja: jinja and self.tokenizer.header_in(jinja))

    @property
    def tokenizer(self) -> Tokenizer:
        return self.source.need_tokenizer("read a chat or an instruction")

    @functools.cached_property
    def markup(self) -> Markup:
        saved_header = self.source.tokenizer.answer_header if self.source.tokenizer else ""
        return Markup(self.source, self._header(self._own_jinja) if self._own_jinja else saved_header)

    def jinja(self, template: str, chat: Chat) -> str:
        """Returns the Jinja text that a rendering's template has for this chat, which is empty if it has none."""
        if template == SAVED:
            return self.tokenizer.chat_template(bool(chat.tools)) or ""
        return self._own_jinja if template == FILE else ""

    def _find_prefill(self, jinja: str) -> str:
        """Returns what follows an answer's header only in the generation prompt, such as an empty thought."""
        try:
            finished = self.tokenizer.render_chat(_PROBE, jinja, {})
        except UserError:
            return ""
        plain_header = finished.partition(_QUESTION)[2].partition(_ANSWER)[0]
        header = self._header(jinja)
        return header.removeprefix(plain_header) if plain_header and header.startswith(plain_header) else ""

    def render(self, chat: Chat, how: Rendering) -> Rendered:
        """Writes the chat out and tokenizes it, and finds its answers in the whole of that."""
        jinja = self.jinja(how.template, chat)
        chat = _as_handed_over(chat, how.habits)
        text = marks.unmarked(self._write(chat, how, jinja))

        marker = marks.Marker(jinja)
        messages = [
            message | {key: marker.mark(message[key], index) for key in TEXT_KEYS if key in message}
            for index, message in enumerate(chat.messages)
        ]
        pieces = marker.pieces.copy()  # Those of the strings only repeat the last two messages.
        strings = {
            name: marker.mark(value, len(messages) - (1 if number == len(chat.strings) else 2))
            for number, (name, value) in enumerate(chat.strings.items(), 1)
        }
        marked = self._write(chat._replace(messages=messages, strings=strings), how, jinja)
        # A template that looks closely at the text may write something else once that has marks.
        can_follow = how.template != TEXT and marks.unmarked(marked) == text
        located = marker.follow(marked) if can_follow else marks.search(text, pieces)

        is_whole = set(pieces) <= {one.piece for one in located} and all(_name(tool) in text for tool in chat.tools)
        if how.template == TEXT and located:  # What the record's own text has after the chat would never be tested.
            is_whole &= not is_prose(text[max(one.end for one in located) :])
        cuts = _answer_starts(chat, located, text) if Habit.TOKENIZED_APART in how.habits else []
        ids, offsets = self._encode(text, cuts, how, jinja)
        return Rendered(text, ids, self._answers(chat, located, text, ids, offsets, jinja), is_whole)

    def _write(self, chat: Chat, how: Rendering, jinja: str) -> str:
        """Returns the text that the rendering makes of the chat."""
        if how.template == TEXT:
            return readable(str(chat.record.get("text") or ""))
        messages = chat.messages[1:] if Habit.AS_WRITTEN in how.habits and chat.has_system_field else chat.messages
        if _THOUGHTS.keys() & how.habits:
            messages = list(map(_with_hidden_think_tags, messages))
        if how.template in FORMATS:
            end_of_text = self.tokenizer.decode(self.source.end_ids[:1]) or ""
            return readable(FORMATS[how.template].write(messages, chat.strings, end_of_text))
        if not jinja:
            raise UserError(
                f"the tokenizer of {self.tokenizer.name} has no chat template; put the one that training used into "
                "chat_template.jinja beside the tokenizer's files, or give it to scan as --template"
            )
        fields = chat.record | chat.strings if how.template == FILE else {}
        variables = {name: fields[name] for name in fields if name not in _RESERVED} | chat.template_variables

        def run(messages: list[Message], tools: list[dict] | None = None) -> str:
            today = how.today or TEMPLATE_DATE
            text = readable(self.tokenizer.render_chat(messages, jinja, variables | {"tools": tools or None}, today))
            if Habit.PREFILL not in how.habits:
                return text
            header, prefill = self._header(jinja), self.prefill(jinja)
            before, found, last_answer = text.rpartition(header.removesuffix(prefill))
            return before + header + last_answer.removeprefix(prefill) if found else text

        if Habit.EACH_TURN_AS_LAST in how.habits:
            first, *turns = _turns(messages)
            text = run(first, chat.tools)
        elif Habit.NO_PREAMBLE in how.habits:
            turns = _turns(messages)
            bos = self.tokenizer.bos_token
            text = bos if run(_PROBE).startswith(bos) else ""
        else:
            return run(messages, chat.tools)
        # The template writes each turn after the probe, and all up to the probe's closing markup is cut off.
        closing = run(_PROBE).partition(_ANSWER)[2]
        for turn in turns:
            written = run(_PROBE + turn).partition(_ANSWER)[2]
            text += written.removeprefix(commonprefix([written, closing]))  # noqa: RUF071
        return text

    def _encode(self, text: str, cuts: list[int], how: Rendering, jinja: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids, and the characters at which each starts and ends. The text is tokenized apart at the `cuts`.

        A chat template writes its own special tokens. Around any other text, a trainer puts BOS and end-of-text.
        """
        id_parts, offset_parts = [], []
        for start, stop in itertools.pairwise([0, *cuts, len(text)]):
            ids, offsets = self.tokenizer.encode_with_offsets(text[start:stop])
            id_parts.append(ids)
            offset_parts.append(offsets + start)
        ids = np.concatenate(id_parts)
        bos_ids = self.tokenizer.bos_ids
        if Habit.EXTRA_BOS not in how.habits and (jinja or tuple(ids[: len(bos_ids)]) == bos_ids):
            bos_ids = ()
        end = self.source.end_ids[:1]
        if how.template not in FORMATS or FORMATS[how.template].start_token or tuple(ids[-1:]) == end:
            end = ()
        offsets = np.concatenate([np.full((len(bos_ids), 2), 0), *offset_parts, np.full((len(end), 2), len(text))])
        return np.r_[bos_ids, ids, end].astype(np.int32), offsets

    def _answers(
        self, chat: Chat, located: list[marks.Located], text: str, ids: np.ndarray, offsets: np.ndarray, jinja: str
    ) -> list[Answer]:
        """Returns the tokens from each answer's first piece to its last. A token that spans an edge belongs to it."""
        token_starts, token_ends = offsets.T.tolist()
        token_at = functools.partial(bisect.bisect_right, token_ends)
        turns = chat.answer_turns()
        header = self._header(jinja)
        runs = [list(run) for _, run in itertools.groupby(located, lambda one: one.piece.message)]
        next_starts = [run[0].start for run in runs[1:]] + [len(text)]
        previous_end = 0
        answers = []
        for run, next_start in zip(runs, next_starts, strict=False):
            first, last = run[0], run[-1]
            index = first.piece.message
            if index in turns:
                start = token_at(first.start)
                end = bisect.bisect_left(token_starts, last.end)
                limit = token_at(next_start)
                if chat.messages[index].get("tool_calls"):  # Numbers have no marks, so a call is taken to its end.
                    end = next((token for token in range(end, limit) if ids[token] in self.markup.ids), end)
                # The turn starts after the header. An empty header is found right before the answer.
                header_start = text.rfind(header, previous_end, first.start)
                turn_start = token_at(header_start + len(header)) if header_start >= 0 else start
                answers += self.markup.answer(ids, start, end, turns[index], turn_start, limit)
            previous_end = last.end
        return answers


def _name(tool: dict) -> str:
    function = tool.get("function", tool)
    return str(function.get("name", "") if isinstance(function, dict) else function)


def _as_handed_over(chat: Chat, habits: tuple[Habit, ...]) -> Chat:
    """Returns the chat as a trainer with these habits hands it to its template."""
    messages, strings = chat.messages, chat.strings
    if Habit.AS_WRITTEN not in habits:
        messages = list(map(standardized, messages))
    if Habit.CONVERTED_ARGUMENTS in habits:
        messages = list(map(with_converted_arguments, messages))
    for habit in _THOUGHTS.keys() & habits:
        messages = [with_reasoning_inline(one, _THOUGHTS[habit]) for one in messages]
    if Habit.STRIPPED in habits and strings:
        messages = messages[:-2] + [one | {"content": one["content"].strip()} for one in messages[-2:]]
        strings = {name: text.strip() for name, text in strings.items()}
    if Habit.IGNORED_WEIGHTS in habits:
        messages = [one | {"weight": 1, "train": True} for one in messages]
    return chat._replace(messages=messages, strings=strings)


def _answer_starts(chat: Chat, located: list[marks.Located], text: str) -> list[int]:
    """Returns the character at which each answer starts, with any white space that its own content starts with."""
    first_characters = {one.piece.message: one.start for one in reversed(located)}
    starts = []
    for index in first_characters.keys() & chat.answer_turns():
        start = first_characters[index]
        content = str(chat.messages[index].get("content"))
        spaces = content.removesuffix(content.lstrip())
        starts.append(start - len(spaces) if text.endswith(spaces, 0, start) else start)
    return sorted(starts)


def _with_hidden_think_tags(message: Message) -> Message:
    """Puts a blank mark into <think> and </think>, so that a template does not see reasoning to drop."""
    if not isinstance(message.get("content"), str):
        return message
    return message | {"content": message["content"].replace("think>", f"think{marks.BLANK}>")}


def _turns(messages: list[Message]) -> list[list[Message]]:
    """Cuts a chat before each question that follows an answer."""
    turns: list[list[Message]] = [[]]
    for message in messages:
        if role_of(message) == "user" and "assistant" in map(role_of, turns[-1]):
            turns.append([])
        turns[-1].append(message)
    return turns
