"""Chats and instructions in their usual forms, as the prompts and answers that a trainer makes of them."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from memojax.data.cells import field_name
from memojax.data.files import Record
from memojax.errors import UserError
from memojax.model.source import Source
from memojax.model.tokenizer import Tokenizer

MESSAGES = ("messages", "conversations", "conversation")
_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}  # ShareGPT's
_SURROGATE = re.compile(r"[\ud800-\udfff]")

Answer = tuple[int, int, int]  # its first token, the token after its last, and its turn from 1


class Exchange(NamedTuple):
    """The ids of a prompt and its answers. A chat is one exchange, unless its template rewrites earlier turns."""

    ids: np.ndarray
    answers: list[Answer]


def readable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    return _SURROGATE.sub("?", text)


def form_of(record: Record) -> str | None:
    """Returns the field that marks the record as a chat, a completion or an instruction."""
    filled = {field_name(name) for name, value in record.items() if value is not None}
    pairs = {"completion": "prompt", "response": "prompt", "output": "instruction"}
    forms = [*MESSAGES, *(answer for answer, question in pairs.items() if question in filled)]
    return next((form for form in forms if form in filled), None)


def needs_template(record: Record, form: str) -> bool:
    values = {field_name(name): value for name, value in record.items()}
    return form not in ("completion", "response") or _is_messages(values["prompt"])


def exchanges(record: Record, form: str, source: Source) -> list[Exchange]:
    """`form` is one of `form_of`'s, or any other field that holds messages."""
    values = {field_name(name): value for name, value in record.items() if value is not None}
    tokenizer, given = source.need_tokenizer("read a chat or an instruction"), 0
    if not needs_template(record, form):
        return [_joined_strings(_text(values, "prompt"), _text(values, form), tokenizer, source)]
    if form in ("completion", "response"):
        messages = _objects("prompt", values["prompt"])
        given, answer = len(messages), values[form]
        messages += (
            _objects(form, answer) if _is_messages(answer) else [{"role": "assistant", "content": _text(values, form)}]
        )
    elif form == "output":
        question = "\n".join(filter(None, (_text(values, "instruction"), _text(values, "input"))))
        turns = [
            text for pair in (*_pairs(values.get("history") or []), (question, _text(values, form))) for text in pair
        ]
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
    else:
        messages = list(map(_from_sharegpt, _objects(form, values[field_name(form)])))
    if not messages or not all(message.get("role") for message in messages):
        raise UserError(f"`{form}` is not a list of messages that each have a `role` and a `content`")
    if _text(values, "system") and messages[0]["role"] != "system":
        messages, given = [{"role": "system", "content": values["system"]}, *messages], given + 1
    return list(_rendered(messages, given, values, tokenizer))


def _joined_strings(prompt: str, completion: str, tokenizer: Tokenizer, source: Source) -> Exchange:
    """A trainer joins the two as they are, and adds what the tokenizer starts a text with, and end-of-text."""
    given, ids = tokenizer.encode([readable(prompt), readable(prompt + completion)])
    lead = tokenizer.lead if tuple(ids[: len(tokenizer.lead)]) != tokenizer.lead else ()
    end = source.architecture.end_of_text[:1] if tokenizer.end_id is None else (tokenizer.end_id,)
    whole = np.array([*lead, *ids.tolist(), *(end if tuple(ids[-1:]) != end else ())], np.int32)
    return Exchange(whole, _answer(len(lead) + _shared_length(given, ids), len(whole), 1))


def _rendered(messages: list[dict], given: int, values: Record, tokenizer: Tokenizer) -> Iterator[Exchange]:
    """Renders each answer after the first `given` messages with its own history, as a trainer's template gets them."""
    tools = _objects("tools", values.get("tools") or [])
    # Arrow gives each object the keys of all its like, as nulls. A template would print them or take them as set.
    # They are told from nulls that the user meant by also standing where nobody would write one.
    nulls = [key for message in messages for key, value in message.items() if value is None and key != "content"]
    if nulls or _without_nulls(tools, keep="default") != tools:
        messages, tools = _without_nulls(messages, keep="content"), _without_nulls(tools)
    messages = [
        one | {"content": _joined(one["content"])} if isinstance(one.get("content"), list) else one for one in messages
    ]
    variables = _without_nulls(_objects("chat_template_kwargs", [values.get("chat_template_kwargs") or {}])[0])

    def render(count: int, prompting: bool = False) -> str:
        more = {"tools": tools or None, "add_generation_prompt": prompting}
        return readable(tokenizer.render_chat(messages[:count], **variables | more)) if count else ""

    turns = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    so_far = Exchange(np.empty(0, np.int32), [])
    for turn, place in enumerate(turns, 1):
        if place >= given:
            prompt, ids = tokenizer.encode([render(place, prompting=True), render(place + 1)])
            start = _shared_length(prompt, ids)
            ends = start + 1 + np.flatnonzero(ids[start:] == tokenizer.end_of_turn)
            ids = ids[: ends[-1]] if ends.size else ids
            if _shared_length(so_far.ids, ids[:start]) < len(so_far.ids):
                yield so_far
                so_far = Exchange(ids, [])
            so_far = Exchange(ids, so_far.answers + _answer(start, len(ids), turn))
    yield so_far if so_far.answers else Exchange(tokenizer.encode(render(len(messages))), [])


def _answer(start: int, end: int, turn: int) -> list[Answer]:
    """A model cannot write the first token of a text, since nothing stands before it."""
    return [(max(1, start), end, turn)] if end > max(1, start) else []


def _shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """If a token spans the end of a prompt and the start of its answer, it counts as the answer's."""
    length = min(len(first), len(second))
    return int(np.argmin(np.append(first[:length] == second[:length], False)))


def _is_messages(value: Any) -> bool:
    """A CSV file spells a list of messages as JSON."""
    return isinstance(value, list) or bool(isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"(role|content)"', value))


def _text(values: Record, field: str) -> str:
    if isinstance(value := values.get(field, ""), list | dict):
        raise UserError(f"`{field}` must hold text")
    return "" if value != value else str(value)  # pandas writes NaN for an empty cell.


def _pairs(history: Any) -> list[list[str]]:
    with contextlib.suppress(ValueError, TypeError):
        pairs = json.loads(history) if isinstance(history, str) else history
        if all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs):
            return pairs
    raise UserError("`history` is not a list of pairs of an instruction and its answer")


def _from_sharegpt(message: dict) -> dict:
    if not isinstance(speaker := message.get("from"), str) or message.get("role"):
        return message
    role = _ROLES.get(speaker.lower(), speaker.lower())
    if speaker != "function_call":
        return {"role": role, "content": message.get("value")}
    calls = message.get("value")
    calls = _objects("function_call", calls if str(calls).lstrip().startswith("[") else [calls])
    return {"role": role, "content": "", "tool_calls": [{"type": "function", "function": call} for call in calls]}


def _objects(field: str, value: Any) -> list[dict]:
    """The list, or each object in it, may be spelled as JSON."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
        objects = [json.loads(item) if isinstance(item, str) else item for item in value]
    except (ValueError, TypeError, RecursionError):
        objects = [None]
    if not all(isinstance(item, dict) for item in objects):
        raise UserError(f"`{field}` is not a list of {'tools' if field == 'tools' else 'messages'}")
    return objects


def _without_nulls(value: Any, keep: str | None = None) -> Any:
    """Drops the null keys at any depth, other than `keep`."""
    if isinstance(value, dict):
        return {key: _without_nulls(part, keep) for key, part in value.items() if part is not None or key == keep}
    return [_without_nulls(part, keep) for part in value] if isinstance(value, list) else value


def _joined(parts: list[Any]) -> str:
    texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise UserError("a message has a part that is not text, which a language model cannot be shown")
    return "".join(texts)
