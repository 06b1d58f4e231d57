"""Rearrange a conversation for a template that would drop, misplace or refuse some of it.

Clients replay their history and cannot edit it, so each function here takes any conversation.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from engine.text.formats import TAGGED

Json = Mapping[str, Any]

_NO_RESULT = "[The call has no result.]"


def with_calls_answered(messages: Sequence[Json]) -> list[Json]:
    """Put one result after a message for each of its calls. Any other result becomes a user's."""
    arranged: list[Json] = []
    index = 0
    while index < len(messages):
        message = messages[index]
        index += 1
        arranged.append(_as_a_users(message) if message["role"] == "tool" else message)
        if calls := message.get("tool_calls"):
            first = index
            while index < len(messages) and messages[index]["role"] == "tool":
                index += 1
            arranged[-1:] = _answered(message, calls, list(messages[first:index]))
    return arranged


def _answered(message: Json, calls: Sequence[Json], results: list[Json]) -> Iterator[Json]:
    """Results go with their calls by id, and otherwise in order."""
    by_call: dict[int, Json] = {}
    for number, call in enumerate(calls):
        own = (each for each in results if each.get("tool_call_id") == call.get("id"))
        if result := next(own, None):
            by_call[number] = result
            results.remove(result)
    ids = [call.get("id") for call in calls]
    if len(set(ids) - {None}) < len(ids):  # templates find a result's tool by its id
        ids = [f"call_{number}" for number in range(len(calls))]
    yield {**message, "tool_calls": [{**c, "id": id_} for c, id_ in zip(calls, ids, strict=True)]}
    for number, id_ in enumerate(ids):
        missing = {"role": "tool", "content": _NO_RESULT}
        result = by_call.get(number) or (results.pop(0) if results else missing)
        yield {**result, "tool_call_id": id_}
    yield from map(_as_a_users, results)


def _as_a_users(result: Json) -> Json:
    return {"role": "user", "content": f"A tool has returned:\n{result['content']}"}


def with_one_call_in_a_message(messages: Sequence[Json]) -> list[Json]:
    """Give text and each call a message of its own. The calls must have been answered."""
    arranged: list[Json] = []
    waiting: list[Json] = []
    for message in messages:
        if message["role"] == "tool":
            call = {"role": "assistant", "content": "", "tool_calls": [waiting.pop(0)]}
            arranged += [call, message]
            continue
        waiting = list(message.get("tool_calls", ()))
        if message["content"] or not waiting:
            arranged.append({key: value for key, value in message.items() if key != "tool_calls"})
    return arranged


def with_runs_joined(messages: Sequence[Json], roles: Sequence[str]) -> list[Json]:
    """Join the neighbours that have the same one of those roles, unless a thought lies between."""
    joined: list[Json] = []
    for message in messages:
        last = joined[-1] if joined else {}
        is_parted = last.get("tool_calls") or message.get("reasoning_content")
        if last.get("role") == message["role"] in roles and not is_parted:
            content = "\n\n".join(filter(None, [last["content"], message["content"]]))
            joined[-1] = {**last, **message, "content": content}
        else:
            joined.append(message)
    return joined


def with_tools_as_text(messages: Sequence[Json]) -> list[Json]:
    """Write calls and their results as the text of ordinary turns, in our own format."""
    plain: list[Json] = []
    for index, message in enumerate(messages):
        content = message["content"]
        if calls := message.get("tool_calls"):
            functions = (call["function"] for call in calls)
            written = [TAGGED.write(each["name"], as_json(each["arguments"])) for each in functions]
            message = {"role": "assistant", "content": "\n".join(filter(None, [content, *written]))}
        elif message["role"] == "tool":
            content = f"<tool_response>\n{content}\n</tool_response>"
            if index and messages[index - 1]["role"] == "tool":
                content = f"{plain.pop()['content']}\n{content}"
            message = {"role": "user", "content": content}
        plain.append(message)
    return plain


def alternating(messages: Sequence[Json], has_system: bool) -> list[Json]:
    """Give what the strictest templates want: a user's turn first, and then each side in turn."""
    first = 1 if has_system and messages[0]["role"] == "system" else 0
    turns: list[Json] = [{"role": "user", "content": ""}]
    for message in messages[first:]:
        role = "user" if message["role"] == "system" else message["role"]
        turns.append({"role": role, "content": message["content"]})
    return [*messages[:first], *with_runs_joined(turns, ["user", "assistant"])]


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
