"""One message of a chat, with the keys that chat templates expect: `role`, `content` and `tool_calls`."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from memojax.errors import UserError

Message = dict[str, Any]  # Its role is spelled as the record has it. Content in parts has transformers' form.

REASONING = ("reasoning_content", "thinking", "reasoning")
TEXT_KEYS = ("content", *REASONING, "tool_calls")
_SPEAKER_KEYS = ("role", "from", "speaker", "author", "sender")
_CONTENT_KEYS = ("content", "value", "text", "parts", "message", "utterance")
_LABEL_KEYS = ("role", "name", "id", "tool_call_id", "type")
_PART_LABELS = ("type", "role", "thought", "cache_control")
_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "model", "bot", "ai", "chatbot", "chatgpt", "function_call"),
    "tool": ("tool", "observation", "function", "ipython", "tool_results", "function_response"),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_AS_JSON = re.compile(rf'\s*\[\s*\{{\s*"({"|".join(_SPEAKER_KEYS + _CONTENT_KEYS)})"', re.IGNORECASE)


def role_of(message: Message) -> str | None:
    """Returns "system", "user", "assistant" or "tool", or None for a role that we do not know."""
    return _ROLES.get(message["role"].strip().lower())


def is_trained_on(message: Message) -> bool:
    """OpenAI's data and axolotl's can say that a turn gets no loss."""
    return message.get("weight") != 0 and message.get("train") != 0


def are_messages(value: Any) -> bool:
    """Tells whether the value looks like a list of messages. A CSV file spells such a list as JSON."""
    if isinstance(value, list) and value:
        return isinstance(value[0], dict) or (isinstance(value[0], str) and are_messages(f"[{value[0]}"))
    return isinstance(value, str) and bool(_AS_JSON.match(value))


def read_message(given: dict) -> Message:
    """Renames a message's keys. Any key that we do not know stays, since a template may print it."""
    message = {str(key).lower(): value for key, value in given.items()}
    speaker = _take(message, _SPEAKER_KEYS)
    if not isinstance(speaker, str):
        raise UserError(f"a message has no `role` (it has {', '.join(map(str, given)):.200})")
    has_content = any(key in message for key in _CONTENT_KEYS)
    content = _take(message, _CONTENT_KEYS)
    if speaker.lower() == "function_call":  # ShareGPT's
        calls = as_objects("function_call", content if str(content).lstrip().startswith("[") else [content])
        content, message["tool_calls"] = "", [{"type": "function", "function": call} for call in calls]
    elif isinstance(content, list):
        content = _read_parts(content, message)
    elif isinstance(content, dict) and role_of({"role": speaker}) != "tool":  # A tool may return any object.
        content = _read_parts(content.get("parts") or [content], message)
    elif isinstance(content, int | float):
        content = str(content)
    if isinstance(message.get("function_call"), dict):  # OpenAI's older form
        message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
    if isinstance(message.get("tool_calls"), str):
        message["tool_calls"] = as_objects("tool_calls", message["tool_calls"])
    message = {"role": speaker, **({"content": content} if has_content else {}), **message}
    if not has_content and not message.get("tool_calls"):
        raise UserError(f"a message has no `content` (it has {', '.join(map(str, given)):.200})")
    return message


def _take(message: dict, keys: tuple[str, ...]) -> Any:
    """Removes and returns the value of the first of these keys that has one."""
    key = next((key for key in keys if message.get(key)), None) or next((key for key in keys if key in message), "")
    return message.pop(key, None)


def _read_parts(parts: list, message: Message) -> list[dict]:
    """Returns the parts that are the message's text, and gives the message their reasoning and other keys."""
    texts = []
    for given in parts:
        part = dict(given) if isinstance(given, dict) else {"text": given}
        text = _take(part, (*_CONTENT_KEYS, *REASONING))
        others = {key: value for key, value in part.items() if key not in _PART_LABELS and value is not None}
        if not isinstance(text, str) or any(isinstance(value, dict) for value in others.values()):
            raise UserError("a message has a part that is not text, which a language model cannot be shown")
        if others:
            message.setdefault("parts", []).append(others)
        if part.get("type") in REASONING or part.get("thought"):
            message["reasoning_content"] = (message.get("reasoning_content") or "") + text
        else:
            texts.append({"type": "text", "text": text})
    return texts


def joined_content(message: Message) -> Any:
    content = message.get("content")
    return "".join(part["text"] for part in content) if isinstance(content, list) else content


def standardized(message: Message) -> Message:
    """Returns the message with its role as templates spell it, and with its parts joined."""
    standard = message | {"role": role_of(message) or message["role"]}
    return standard | {"content": joined_content(message)} if "content" in message else standard


def with_other_arguments(message: Message) -> Message:
    """Parses the arguments of the tool calls that spell them as JSON, and spells those of the others as JSON."""

    def turned(call: Any) -> Any:
        function = call.get("function") if isinstance(call, dict) else None
        if isinstance(function, dict) and "arguments" in function:
            arguments = function["arguments"]
            with contextlib.suppress(ValueError, TypeError):
                other = (
                    json.loads(arguments) if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
                )
                return call | {"function": function | {"arguments": other}}
        return call

    return message | {"tool_calls": list(map(turned, message["tool_calls"]))} if message.get("tool_calls") else message


def has_reasoning(message: Message) -> bool:
    return any(message.get(key) for key in REASONING) or "</think>" in str(message.get("content"))


def with_reasoning_inline(message: Message, tight: bool) -> Message:
    """Moves the reasoning from its own key to the start of the content, where DeepSeek-R1 writes it."""
    reasoning = next((message[key] for key in REASONING if message.get(key)), None)
    if not reasoning:
        return message
    thought = f"<think>{reasoning}</think>" if tight else f"<think>\n{reasoning}\n</think>\n\n"
    content = thought + (joined_content(message) or "")
    return {key: value for key, value in message.items() if key not in REASONING} | {"content": content}


def other_texts(message: Message) -> Iterator[tuple[str, str]]:
    """Yields each text under a key that we do not know, with that key."""
    for key, value in message.items():
        if key not in TEXT_KEYS and key not in _LABEL_KEYS:
            yield from ((key, text) for text in texts_in(value))


def texts_in(value: Any) -> Iterator[str]:
    """Yields the strings that are not blank, at any depth."""
    if isinstance(value, str) and value.strip():
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from texts_in(part)


def as_objects(field: str, value: Any) -> list[dict]:
    """The list, or each object in it, may be spelled as JSON."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
        objects = [json.loads(item) if isinstance(item, str) else item for item in value]
    except (ValueError, TypeError, RecursionError):
        objects = [None]
    if not all(isinstance(item, dict) for item in objects):
        raise UserError(f"`{field}` is not a list of {'tools' if field == 'tools' else 'messages'}")
    return objects


def without_nulls(value: Any, keep: str | None = None) -> Any:
    """Drops the null keys at any depth, other than `keep`."""
    if isinstance(value, dict):
        return {key: without_nulls(part, keep) for key, part in value.items() if part is not None or key == keep}
    return [without_nulls(part, keep) for part in value] if isinstance(value, list) else value
