"""One message of a chat, with the keys that chat templates expect: `role`, `content` and `tool_calls`."""

import contextlib
import copy
import json
import re
from collections.abc import Iterator
from typing import Any

from memojax.data import field_names
from memojax.errors import UserError

Message = dict[str, Any]  # Its role is spelled as the record has it. Content in parts has transformers' form.

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
TEXT_KEYS = (*_REASONING_KEYS, "content", "tool_calls")  # in the order in which templates write them
KNOWN_KEYS = (*TEXT_KEYS, "role", "name", "id", "tool_call_id", "type")
_SPEAKER_KEYS = ("role", "from", "speaker", "author", "sender")
_CONTENT_KEYS = ("content", "value", "text", "parts", "message", "utterance")
_PART_LABELS = ("type", "role", "thought", "cache_control")
_ROLE_OF_SPELLING = (
    dict.fromkeys(("system", "developer"), "system")
    | dict.fromkeys(("user", "human", "prompter"), "user")
    | dict.fromkeys(("assistant", "gpt", "model", "bot", "ai", "chatbot", "chatgpt", "function_call"), "assistant")
    | dict.fromkeys(("tool", "observation", "function", "ipython", "tool_results", "function_response"), "tool")
)
_MESSAGES_AS_JSON = re.compile(rf'(?i)\s*\[\s*\{{\s*"({"|".join(_SPEAKER_KEYS + _CONTENT_KEYS)})"')


def role_of(message: Message) -> str | None:
    """Returns "system", "user", "assistant" or "tool", or None for a role that we do not know."""
    return _ROLE_OF_SPELLING.get(message["role"].strip().lower())


def is_trained_on(message: Message) -> bool:
    """Tells whether the message gets a loss. OpenAI's data and axolotl's can say that it does not."""
    return message.get("weight") != 0 and message.get("train") != 0


def are_messages(value: Any) -> bool:
    """Tells whether the value looks like a list of messages. The list, or each message, may be spelled as JSON."""
    if isinstance(value, list) and value:
        return isinstance(value[0], dict) or are_messages(f"[{value[0]}")
    return isinstance(value, str) and bool(_MESSAGES_AS_JSON.match(value))


def read_message(given: dict) -> Message:
    """Returns the message with the keys that templates expect. Any unknown key stays, since a template may print it."""
    rest = {str(key).lower(): value for key, value in given.items()}
    message = {"role": _pop_first_filled(rest, _SPEAKER_KEYS)}
    if rest.keys() & _CONTENT_KEYS:
        message["content"] = _pop_first_filled(rest, _CONTENT_KEYS)
    message |= rest
    if not isinstance(message["role"], str):
        raise UserError(f"a message has no `role` (it has {field_names.listed(given)})")

    content = message.get("content")
    if message["role"].lower() == "function_call":  # ShareGPT's form of a tool call
        calls = as_objects("function_call", content if str(content).lstrip().startswith("[") else [content])
        message |= {"content": "", "tool_calls": [{"type": "function", "function": call} for call in calls]}
    elif isinstance(content, list):
        _read_parts(content, message)
    elif isinstance(content, dict) and role_of(message) != "tool":  # A tool may return any object.
        _read_parts(content.get("parts") or [content], message)
    elif isinstance(content, int | float):
        message["content"] = str(content)
    if isinstance(message.get("function_call"), dict):  # OpenAI's older form of a tool call
        message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
    if isinstance(message.get("tool_calls"), str):
        message["tool_calls"] = as_objects("tool_calls", message["tool_calls"])
    if "content" not in message and not message.get("tool_calls"):
        raise UserError(f"a message has no `content` (it has {field_names.listed(given)})")
    return message


def _pop_first_filled(fields: dict, keys: tuple[str, ...]) -> Any:
    """Removes these keys up to the first whose value is not empty, and returns that value, or else an empty one."""
    found = None
    for key in keys:
        value = fields.pop(key, None)
        if value:
            return value
        if found is None:
            found = value
    return found


def _read_parts(parts: list, message: Message) -> None:
    """Makes the parts with text the message's content. Their reasoning and unknown keys go beside the content."""
    message["content"] = []
    for given in parts:
        part = dict(given) if isinstance(given, dict) else {"text": given}
        text = _pop_first_filled(part, _CONTENT_KEYS + _REASONING_KEYS)
        unknown = {key: value for key, value in part.items() if key not in _PART_LABELS and value is not None}
        if not isinstance(text, str) or dict in map(type, unknown.values()):
            raise UserError("a message has a part that is not text, which a language model cannot be shown")
        if unknown:
            message.setdefault("parts", []).append(unknown)
        if part.get("type") in _REASONING_KEYS or part.get("thought"):
            message["reasoning_content"] = (message.get("reasoning_content") or "") + text
        else:
            message["content"].append({"type": "text", "text": text})


def standardized(message: Message) -> Message:
    """Returns the message with its role as templates spell it, and with the parts of its content joined."""
    standard = message | {"role": role_of(message) or message["role"]}
    if isinstance(message.get("content"), list):
        standard["content"] = "".join(part["text"] for part in message["content"])
    return standard


def with_converted_arguments(message: Message) -> Message:
    """Parses the arguments of the tool calls that spell them as JSON, and spells those of the others as JSON."""
    converted = copy.deepcopy(message)
    for call in converted.get("tool_calls") or ():
        with contextlib.suppress(KeyError, TypeError, ValueError):
            arguments = call["function"]["arguments"]
            call["function"]["arguments"] = (
                json.loads(arguments) if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            )
    return converted


def has_reasoning(message: Message) -> bool:
    return any(map(message.get, _REASONING_KEYS)) or "</think>" in str(message.get("content"))


def with_reasoning_inline(message: Message, pattern: str) -> Message:
    """Moves the reasoning from its own key to the start of the content, where the `pattern` puts tags around it."""
    reasoning = next(filter(None, map(message.get, _REASONING_KEYS)), None)
    if not reasoning:
        return message
    content = pattern.format(reasoning) + (standardized(message).get("content") or "")
    return {key: value for key, value in message.items() if key not in _REASONING_KEYS} | {"content": content}


def texts_in(value: Any) -> Iterator[str]:
    """Yields the strings that are not blank, at any depth."""
    if isinstance(value, str) and value.strip():
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from texts_in(part)


def as_objects(field: str, value: Any) -> list[dict]:
    """Returns a field's value as a list of dictionaries. The list, or each of them, may be spelled as JSON."""
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        objects = list(map(parsed, parsed(value)))
        if all(isinstance(item, dict) for item in objects):
            return objects
    raise UserError(f"`{field}` is not a list of {'tools' if field == 'tools' else 'messages'}")


def parsed(value: Any) -> Any:
    """Reads a string as JSON, and leaves any other value as it is."""
    return json.loads(value) if isinstance(value, str) else value


def without_nulls(value: Any, keep: str | None = None) -> Any:
    """Drops the null keys at any depth, other than `keep`."""
    if isinstance(value, dict):
        return {key: without_nulls(part, keep) for key, part in value.items() if part is not None or key == keep}
    return [without_nulls(part, keep) for part in value] if isinstance(value, list) else value
