"""Reads the chats of a record, however its fields, keys and roles are spelled. No text is rendered here."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from memojax.data.cells import field_name
from memojax.data.files import Record
from memojax.data.messages import Message, are_messages, as_objects, is_trained_on, read_message, role_of, without_nulls
from memojax.errors import UserError

MESSAGES = ("messages", "conversations", "conversation", "contents", "chat", "dialog", "dialogue", "turns")
_PROMPTS = ("prompt", "instruction", "question", "query", "problem", "input")
_CONTEXTS = ("input", "context")  # One of these may follow a prompt.
ANSWERS = ("completion", "response", "output", "answer", "solution", "reply", "target")
_PREFERENCES = ("chosen", "rejected")
_SYSTEMS = ("system", "system_prompt", "system_instruction", "systeminstruction")
FIELDS = (*MESSAGES, *_PROMPTS, *ANSWERS, *_PREFERENCES)  # Any of these suggests that a record is a dialogue.


class Form(NamedTuple):
    """The fields that hold a record's dialogue. Without `answers`, the one field of the `prompt` has a whole chat."""

    prompt: tuple[str, ...]
    answers: tuple[str, ...] = ()  # Each of them follows the prompt in a chat of its own.

    @property
    def fields(self) -> set[str]:
        """The fields whose text always reaches the template. That of a `system` beside a system message does not."""
        history = () if set(self.prompt) <= set(MESSAGES) else ("history",)
        return {*self.prompt, *self.answers, *history, "tools", "chat_template_kwargs"}


class Chat(NamedTuple):
    messages: list[Message]
    given: int  # The messages before this one are a prompt, whoever speaks in them.
    tools: list[dict]
    variables: dict[str, Any]  # for the chat template
    strings: dict[str, str]  # If the last two messages came from fields of text, these are the fields, in order.
    has_system_field: bool  # The first message came from a field of its own, which some trainers ignore.

    def answers(self) -> Iterator[tuple[int, int]]:
        """Yields the place of each message that the model was trained to write, and its turn from 1."""
        places = [place for place, message in enumerate(self.messages) if role_of(message) == "assistant"]
        for turn, place in enumerate(places, 1):
            if place >= self.given and is_trained_on(self.messages[place]):
                yield place, turn


def form_of(values: Record) -> Form | None:
    """Takes a record's values by their `field_name`. A prompt may have an answer whose cell is empty."""
    filled = {name for name, value in values.items() if value is not None}
    chat = next((name for name in MESSAGES if name in filled and are_messages(values[name])), None)
    preferences = tuple(name for name in _PREFERENCES if isinstance(values.get(name), str | list | dict))
    if chat:
        # Some data sets repeat the chosen chat as `messages`.
        is_repeated = any(values[name] == values[chat] for name in preferences)
        return Form(() if is_repeated else (chat,), preferences)
    prompt = _first_of(_PROMPTS, values, filled)
    texts = tuple(name for name in ANSWERS if isinstance(values.get(name), str) and values[name].strip())
    answers = preferences or (texts if len(texts) > 1 else _first_of(ANSWERS, values, filled))
    # Beside a text, a number or a list is a label.
    is_label = "text" in filled and not any(isinstance(values[n], str) or are_messages(values[n]) for n in answers)
    if prompt and answers and not is_label and filled.intersection(prompt + answers):
        contexts = [name for name in _CONTEXTS if name not in prompt]
        return Form(prompt + _first_of(contexts, values, filled), answers)
    return Form((), preferences) if preferences else None


def _first_of(names: Sequence[str], values: Record, filled: set[str]) -> tuple[str, ...]:
    present = [name for name in names if name in values]
    return tuple(sorted(present, key=lambda name: name not in filled)[:1])


def read_chats(values: Record, form: Form) -> list[Chat]:
    """Returns a chat for each of the form's answers."""
    tools = as_objects("tools", values.get("tools") or [])
    variables = without_nulls(as_objects("chat_template_kwargs", [values.get("chat_template_kwargs") or {}])[0])
    # Arrow gives each object the keys of all its like, as nulls. A template would print them or take them as set.
    # They are told from nulls that the user meant by also standing where nobody would write one.
    has_nulls = without_nulls(tools, keep="default") != tools or _has_null_keys(values, form)
    tools = without_nulls(tools) if has_nulls else tools

    chats = []
    for answer in form.answers or (None,):
        messages, given, strings = _exchange(values, form.prompt, answer)
        messages = [read_message(one) for one in (without_nulls(messages, "content") if has_nulls else messages)]
        if not messages:
            raise UserError(f"`{form.prompt[0]}` has no messages")
        system = [] if role_of(messages[0]) == "system" else _system_messages(values)
        chats.append(Chat(system + messages, given + len(system), tools, variables, strings, bool(system)))
    return chats


def _has_null_keys(values: Record, form: Form) -> bool:
    fields = [name for name in (*form.prompt, *form.answers) if are_messages(values.get(name))]
    messages = [message for name in fields for message in as_objects(name, values[name])]
    return any(value is None and key != "content" for message in messages for key, value in message.items())


class _Exchange(NamedTuple):
    """The first fields of a `Chat`, with the messages as the record has them."""

    messages: list[dict]
    given: int
    strings: dict[str, str]


def _exchange(values: Record, prompt: tuple[str, ...], answer: str | None) -> _Exchange:
    """Joins a prompt and its answer, each of which may be text or messages."""
    if answer is None:
        return _Exchange(as_objects(prompt[0], values[prompt[0]]), 0, {})
    value = values.get(answer)
    reply = [value] if isinstance(value, dict) else as_objects(answer, value) if are_messages(value) else None
    if reply and len(reply) > 1 and role_of(read_message(reply[0])) in ("system", "user"):
        return _Exchange(reply, 0, {})  # This answer repeats its prompt.
    if not prompt or not are_messages(values.get(prompt[0])):
        return _exchange_of_text(values, prompt, answer, reply)
    before = as_objects(prompt[0], values[prompt[0]])
    reply = reply or [{"role": "assistant", "content": _text(values, answer)}]
    return _Exchange(before + reply, 0 if prompt[0] in MESSAGES else len(before), {})


def _exchange_of_text(values: Record, prompt: tuple[str, ...], answer: str, reply: list[dict] | None) -> _Exchange:
    """The prompt is text, and so is the answer unless there is a `reply` of messages."""
    shared = "" if prompt or reply else _shared_start(values)
    strings = {name: _text(values, name) for name in prompt} or {"prompt": shared}
    before = [*_history(values), {"role": "user", "content": "\n".join(filter(None, strings.values()))}]
    if reply:
        return _Exchange(before + reply, 0, {})
    text = _text(values, answer).removeprefix(shared)
    return _Exchange([*before, {"role": "assistant", "content": text}], 0, strings | {answer: text})


def _shared_start(values: Record) -> str:
    """Returns the prompt of a pair of texts that has none of its own: the whole words with which both start."""
    chosen, rejected = (re.findall(r"\s*\S+", _text(values, name)) for name in _PREFERENCES)
    same = [ours == theirs for ours, theirs in zip(chosen, rejected, strict=False)]
    return "".join(chosen[: [*same, False].index(False)])


def _system_messages(values: Record) -> list[Message]:
    """Gemini has an object with parts here, and Bedrock a list of parts."""
    system = next((values[name] for name in _SYSTEMS if _is_filled(values.get(name))), None)
    return [read_message({"role": "system", "content": system})] if system else []


def _history(values: Record) -> list[dict]:
    history = values["history"] if _is_filled(values.get("history")) else []
    with contextlib.suppress(ValueError, TypeError):
        pairs = json.loads(history) if isinstance(history, str) else history
        if all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs):
            roles = ("user", "assistant")
            return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
    raise UserError("`history` is not a list of pairs of an instruction and its answer")


def _is_filled(value: Any) -> bool:
    return value is not None and value == value and value != ""  # pandas writes NaN for an empty cell.


def _text(values: Record, field: str) -> str:
    value = values.get(field)
    if isinstance(value, list | dict):
        raise UserError(f"`{field}` must hold text, or a list of messages that each have a `role` and a `content`")
    return str(value) if _is_filled(value) else ""


def by_field_name(record: Record) -> Record:
    """Of two fields whose names differ only in case or spaces, one that has a value wins."""
    ordered = sorted(record.items(), key=lambda item: item[1] is not None)
    return {field_name(name): value for name, value in ordered}
