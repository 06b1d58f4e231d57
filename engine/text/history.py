"""Rearrange a conversation for a template that would drop, misplace or reject some of it.

Clients replay their history and cannot edit it, so these functions accept any conversation.
"""

from __future__ import annotations

import itertools
import json
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from engine.text.formats import TAGGED

Json = Mapping[str, Any]

_NO_RESULT = "[The call has no result.]"


def with_calls_answered(messages: Sequence[Json]) -> list[Json]:
    """Follow each message by exactly one result per tool call in it.

    A missing result gets a placeholder. A result without a call becomes a user message.
    """
    arranged: list[Json] = []
    index = 0
    while index < len(messages):
        message = messages[index]
        index += 1
        arranged.append(_as_user_message(message) if message["role"] == "tool" else message)
        if calls := message.get("tool_calls"):
            first = index
            while index < len(messages) and messages[index]["role"] == "tool":
                index += 1
            arranged[-1:] = _with_results(message, calls, messages[first:index])
    return arranged


def _with_results(message: Json, calls: Sequence[Json], results: Sequence[Json]) -> Iterator[Json]:
    """Yield a message and its results, matched to its calls by id or else by order."""
    unanswered: defaultdict[str | None, deque[int]] = defaultdict(deque)  # call numbers, by id
    for number, call in enumerate(calls):
        unanswered[call.get("id")].append(number)
    by_call: dict[int, Json] = {}
    unmatched: deque[Json] = deque()
    for result in results:
        if numbers := unanswered[result.get("tool_call_id")]:
            by_call[numbers.popleft()] = result
        else:
            unmatched.append(result)
    ids = [call.get("id") for call in calls]
    if len(set(ids) - {None}) < len(ids):  # templates find a result's tool by its id
        ids = [f"call_{number}" for number in range(len(calls))]
    yield {**message, "tool_calls": [{**c, "id": id_} for c, id_ in zip(calls, ids, strict=True)]}
    for number, id_ in enumerate(ids):
        missing = {"role": "tool", "content": _NO_RESULT}
        result = by_call.get(number) or (unmatched.popleft() if unmatched else missing)
        yield {**result, "tool_call_id": id_}
    yield from map(_as_user_message, unmatched)


def with_ids_that_name_tools(messages: Sequence[Json], prefix: str) -> list[Json]:
    """Rewrite call ids as the tool's name and a number, since Kimi's format renders the id.

    The messages must have been through `with_calls_answered`.
    """
    renamed: list[Json] = []
    numbers = itertools.count()
    waiting: deque[str] = deque()
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = deque(f"{prefix}{call['function']['name']}:{next(numbers)}" for call in calls)
            calls = [{**call, "id": id_} for call, id_ in zip(calls, waiting, strict=True)]
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool":
            message = {**message, "tool_call_id": waiting.popleft()}
        renamed.append(message)
    return renamed


def _as_user_message(result: Json) -> Json:
    return {"role": "user", "content": f"A tool has returned:\n{result['content']}"}


def with_one_call_in_a_message(messages: Sequence[Json]) -> list[Json]:
    """Split messages so that the text and each tool call get a message of their own.

    The messages must have been through `with_calls_answered`.
    """
    arranged: list[Json] = []
    waiting: deque[Json] = deque()
    for message in messages:
        if message["role"] == "tool":
            call = {"role": "assistant", "content": "", "tool_calls": [waiting.popleft()]}
            arranged += [call, message]
            continue
        waiting = deque(message.get("tool_calls", ()))
        if message["content"] or not waiting:
            arranged.append({key: value for key, value in message.items() if key != "tool_calls"})
    return arranged


def with_consecutive_merged(messages: Sequence[Json], roles: Sequence[str]) -> list[Json]:
    """Merge consecutive messages with the same role, if it is one of `roles`.

    Messages stay apart if tool calls or reasoning lie between their texts.
    """
    runs: list[list[Json]] = []
    for message in messages:
        last = runs[-1][-1] if runs else {}
        is_separated = last.get("tool_calls") or message.get("reasoning_content")
        if last.get("role") == message["role"] in roles and not is_separated:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_merged(run) for run in runs]


def _merged(messages: Sequence[Json]) -> Json:
    fields = {key: value for message in messages for key, value in message.items()}
    texts = (message["content"] for message in messages)
    return fields | {"content": "\n\n".join(filter(None, texts))}


def with_tools_as_text(messages: Sequence[Json]) -> list[Json]:
    """Rewrite tool calls and results as plain message text, in the fallback format."""
    plain: list[Json] = []
    for role, run in itertools.groupby(messages, lambda message: message["role"]):
        if role == "tool":
            results = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += map(_with_calls_as_text, run)
    return plain


def _with_calls_as_text(message: Json) -> Json:
    if not message.get("tool_calls"):
        return message
    functions = (call["function"] for call in message["tool_calls"])
    calls = [TAGGED.write(each["name"], as_json(each["arguments"])) for each in functions]
    return {"role": "assistant", "content": "\n".join(filter(None, [message["content"], *calls]))}


def alternating(messages: Sequence[Json], has_system: bool) -> list[Json]:
    """Return what the strictest templates need: alternating turns that start with the user's."""
    first = 1 if has_system and messages[0]["role"] == "system" else 0
    turns: list[Json] = [{"role": "user", "content": ""}]
    for message in messages[first:]:
        role = "user" if message["role"] == "system" else message["role"]
        turns.append({"role": role, "content": message["content"]})
    return [*messages[:first], *with_consecutive_merged(turns, ["user", "assistant"])]


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
