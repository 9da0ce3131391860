"""Reads the chats of a record, however its fields, keys and roles are spelled. No text is rendered here."""

import contextlib
import re
from collections.abc import Iterable
from os.path import commonprefix
from typing import NamedTuple

from memojax.data.cells import field_name
from memojax.data.files import Record
from memojax.data.messages import (
    Message,
    are_messages,
    as_objects,
    is_trained_on,
    parsed,
    read_message,
    role_of,
    without_nulls,
)
from memojax.errors import UserError

_MESSAGES = ("messages", "conversations", "conversation", "contents", "chat", "dialog", "dialogue", "turns")
_PROMPTS = ("prompt", "instruction", "question", "query", "problem", "input")
_CONTEXTS = ("input", "context")  # One of these may follow a prompt.
ANSWERS = ("completion", "response", "output", "answer", "solution", "reply", "target")
_PREFERENCES = ("chosen", "rejected")
_SYSTEMS = ("system", "system_prompt", "system_instruction", "systeminstruction")
FIELDS = _MESSAGES + _PROMPTS + ANSWERS + _PREFERENCES  # Any of these suggests that a record is a dialogue.


class Form(NamedTuple):
    """The fields that hold a record's dialogue. Without `answers`, the one field of the `prompt` has a whole chat."""

    prompt: tuple[str, ...]
    answers: tuple[str, ...] = ()  # Each of them follows the prompt in a chat of its own.

    @property
    def shown_fields(self) -> set[str]:
        """The fields whose text always reaches the template. That of a `system` beside a system message does not."""
        history = () if set(self.prompt) <= set(_MESSAGES) else ("history",)
        return {*self.prompt, *self.answers, *history, "tools", "chat_template_kwargs"}


class Chat(NamedTuple):
    record: Record  # all fields of the record that holds the chat
    messages: list[Message]
    prompt_length: int = 0  # This many messages at the start are a prompt, whoever speaks in them.
    # If the last two messages came from fields of text, these are the fields, in order.
    strings: dict[str, str] = {}  # noqa: RUF012  (A chat is never changed in place.)
    tools: list[dict] = []  # noqa: RUF012
    template_variables: Record = {}  # noqa: RUF012
    has_system_field: bool = False  # The first message came from a field of its own, which some trainers ignore.

    def answer_turns(self) -> dict[int, int]:
        """Maps the index of each message that the model was trained to write to the number of its turn, from 1."""
        indices = [index for index, message in enumerate(self.messages) if role_of(message) == "assistant"]
        return {
            index: turn
            for turn, index in enumerate(indices, 1)
            if index >= self.prompt_length and is_trained_on(self.messages[index])
        }


def has_value(cell: object) -> bool:
    """Tells whether a cell is neither null nor the NaN that pandas writes for an empty one."""
    return cell is not None and cell == cell


def by_field_name(record: Record) -> Record:
    """Spells each field as `field_name` does, which is how all functions here take a record.

    A cell without a value becomes None. Of two fields of one name, one that has a value wins.
    """
    fields = {}
    for name, value in record.items():
        if has_value(value):
            fields[field_name(name)] = value
        else:
            fields.setdefault(field_name(name), None)
    return fields


def form_of(record: Record) -> Form | None:
    """Finds the fields that hold the record's dialogue, if it has one. An answer's cell may be empty."""
    preferences = tuple(name for name in _PREFERENCES if isinstance(record.get(name), str | list | dict))
    for name in _MESSAGES:
        if are_messages(record.get(name)):
            # Some data sets repeat the chosen chat as `messages`.
            is_repeated = record[name] in map(record.get, preferences)
            return Form(() if is_repeated else (name,), preferences)

    prompt = _first_field(record, _PROMPTS)
    texts = tuple(name for name in ANSWERS if isinstance(record.get(name), str) and record[name].strip())
    answers = preferences or (texts if len(texts) > 1 else _first_field(record, ANSWERS))
    has_written_answer = any(isinstance(value, str) or are_messages(value) for value in map(record.get, answers))
    is_label = record.get("text") is not None and not has_written_answer  # such as a number beside a text
    if prompt and answers and not is_label and any(record[name] is not None for name in prompt + answers):
        context = _first_field(record, (name for name in _CONTEXTS if name not in prompt))
        return Form(prompt + context, answers)
    return Form((), preferences) if preferences else None


def _first_field(record: Record, names: Iterable[str]) -> tuple[str, ...]:
    """Returns the first of these fields that has a value, or else the first that the record has, or else none."""
    present = [name for name in names if name in record]
    return tuple(sorted(present, key=lambda name: record[name] is None)[:1])


def read_chats(record: Record, form: Form) -> list[Chat]:
    """Returns a chat for each of the form's answers."""
    tools = as_objects("tools", record.get("tools") or [])
    (variables,) = without_nulls(as_objects("chat_template_kwargs", [record.get("chat_template_kwargs") or {}]))
    # Arrow gives each object the keys of all its like, as nulls. A template would print them or take them as set.
    # They are told from nulls that the user meant by also standing where nobody would write one.
    has_arrow_nulls = without_nulls(tools, keep="default") != tools or any(
        value is None and key != "content"
        for name in form.prompt + form.answers
        for message in _messages_in(record, name)
        for key, value in message.items()
    )
    if has_arrow_nulls:
        tools = without_nulls(tools)
    # Gemini has an object with parts here, and Bedrock a list of parts.
    system = next(filter(None, map(record.get, _SYSTEMS)), None)

    chats = []
    for answer in form.answers or ("",):
        chat = _joined(record, form.prompt, answer)
        messages = list(
            map(read_message, without_nulls(chat.messages, "content") if has_arrow_nulls else chat.messages)
        )
        if not messages:
            raise UserError(f"`{form.prompt[0]}` has no messages")
        if system and role_of(messages[0]) != "system":
            messages.insert(0, read_message({"role": "system", "content": system}))
            chat = chat._replace(prompt_length=chat.prompt_length + 1, has_system_field=True)
        chats.append(chat._replace(messages=messages, tools=tools, template_variables=variables))
    return chats


def _joined(record: Record, prompt: tuple[str, ...], answer: str) -> Chat:
    """Joins the fields of a prompt and of its answer, each of which may hold text or messages.

    The chat has its messages as the record spells them. Without an `answer`, the prompt is the whole chat.
    """
    if not answer:
        return Chat(record, as_objects(prompt[0], record[prompt[0]]))
    reply = [record[answer]] if isinstance(record[answer], dict) else _messages_in(record, answer)
    if len(reply) > 1 and role_of(read_message(reply[0])) in ("system", "user"):
        return Chat(record, reply)  # This answer repeats its prompt.
    before = prompt and _messages_in(record, prompt[0])
    if before:
        reply = reply or [{"role": "assistant", "content": _text_in(record, answer)}]
        return Chat(record, before + reply, prompt_length=0 if prompt[0] in _MESSAGES else len(before))

    shared = "" if prompt or reply else _shared_start(record)
    strings = {name: _text_in(record, name) for name in prompt} or {"prompt": shared}
    messages = [*_history(record), {"role": "user", "content": "\n".join(filter(None, strings.values()))}]
    if reply:
        return Chat(record, messages + reply)
    text = _text_in(record, answer).removeprefix(shared)
    return Chat(record, [*messages, {"role": "assistant", "content": text}], strings=strings | {answer: text})


def _messages_in(record: Record, field: str) -> list[dict]:
    """Returns the field's messages, or none if it holds something else."""
    return as_objects(field, record[field]) if are_messages(record.get(field)) else []


def _text_in(record: Record, field: str) -> str:
    value = record.get(field)
    if isinstance(value, list | dict):
        raise UserError(f"`{field}` must hold text, or a list of messages that each have a `role` and a `content`")
    return "" if value is None else str(value)


def _shared_start(record: Record) -> str:
    """Returns the whole words with which the chosen and the rejected text both start, which are their prompt."""
    words = [re.findall(r"\s*\S+", _text_in(record, name)) for name in _PREFERENCES]
    return "".join(commonprefix(words))  # noqa: RUF071


def _history(record: Record) -> list[dict]:
    """Returns the messages of the record's `history`, which lists earlier instructions with their answers."""
    with contextlib.suppress(ValueError, TypeError):
        pairs = parsed(record.get("history") or [])
        if all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs):
            roles = ("user", "assistant")
            return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
    raise UserError("`history` is not a list of pairs of an instruction and its answer")
