"""llama.cpp's `/infill`, which llama.vim and llama.vscode send."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import PrivateAttr

from api.http.framing import EVENTS
from api.http.protocols.adapter import Adapter, GenerationRequest, from_table
from api.http.protocols.spellings import require_neutral
from api.http.protocols.validation import Json, checked
from api.http.state import state_of
from engine import Reply, SamplingParams
from engine.frontend.requests.replies import Append, Event
from engine.params.fields import FILL_FIELDS
from engine.params.kinds import TEXT, list_of

_FillFields: Any = from_table("FillFields", GenerationRequest, FILL_FIELDS)


class InfillRequest(_FillFields):
    """`prompt` is the start of the cursor's line. With `n_predict` 0, it only warms the cache."""

    input_prefix: Annotated[str, checked(TEXT)] = ""
    input_suffix: Annotated[str, checked(TEXT)] = ""
    prompt: Annotated[str, checked(TEXT)] = ""
    response_fields: Annotated[tuple[str, ...], checked(list_of(TEXT, most=256))] = ()
    _only_warms: bool = PrivateAttr(default=False)

    @classmethod
    def read(cls, body: Json) -> Self:
        fields = {name: value for name, value in body.items() if name not in FILL_FIELDS}
        if fields.get("temperature"):  # greedy decoding is the same with any chain of samplers
            require_neutral(fields, "samplers")
        fields.pop("samplers", None)
        require_neutral(fields, "n", 1)
        only_warms = fields.get("n_predict") == 0
        request = super().read(fields | {"n_predict": 1} if only_warms else fields)
        request._only_warms = only_warms
        # Other routes refuse these fields. Here, -1 means no limit.
        own = cls.parse({name: body[name] for name in FILL_FIELDS if body.get(name, -1) != -1})
        return request.model_copy(update={name: getattr(own, name) for name in FILL_FIELDS})

    @property
    def only_warms(self) -> bool:
        return self._only_warms

    def choices(self) -> list[SamplingParams]:
        fill = {name: getattr(self, name) for name in FILL_FIELDS}
        prefix = self.input_prefix + self.prompt
        fields = self.engine_fields() | fill | {"prompt": prefix, "suffix": self.input_suffix}
        return [SamplingParams(**fields)]


class InfillReply(Adapter):
    id_prefix = "infill-"
    framing = EVENTS._replace(ending="")

    def __init__(self, request: Any, model: str) -> None:
        super().__init__(request, model)
        self._engine = state_of().pool.find(request.model)

    def full_response(self, replies: list[Reply]) -> Json:
        text = "" if self.request.only_warms else replies[0].text
        return self._chosen_fields(self._ending(replies[0]) | {"content": text})

    def chunks(self, index: int, event: Event) -> Iterator[Json]:
        if isinstance(event, Reply):
            yield self._chosen_fields(self._ending(event) | {"content": ""})
        elif isinstance(event, Append) and event.text and not self.request.only_warms:
            yield {"content": event.text, "stop": False}

    def _ending(self, reply: Reply) -> Json:
        prompt_tokens = reply.usage["prompt_tokens"]
        written = 0 if self.request.only_warms else reply.usage["completion_tokens"]
        reading = reply.timings["first_token_s"]
        writing = reply.timings["generate_s"] - reading
        stop_type = "word" if reply.stop_reason else "eos"
        return {
            "model": self.model,
            "stop": True,
            "stop_type": stop_type if reply.finish_reason == "stop" else "limit",
            "stopping_word": reply.stop_reason or "",
            "truncated": reply.truncated,
            "tokens_evaluated": prompt_tokens,
            "tokens_predicted": written,
            "tokens_cached": reply.cached_tokens,
            "generation_settings": {"n_ctx": self._engine.health()["context_length"]},
            "timings": {
                "cache_n": reply.cached_tokens,
                **_timings("prompt", prompt_tokens - reply.cached_tokens, reading),
                **_timings("predicted", written, writing),
            },
        }

    def _chosen_fields(self, reply: Json) -> Json:
        """Apply `response_fields`, in which `a/b` names a nested field and is also its key."""
        if not self.request.response_fields:
            return reply
        nested = {
            f"{name}/{key}": item
            for name, value in reply.items()
            if isinstance(value, dict)
            for key, item in value.items()
        }
        known = reply | nested
        return {path: known[path] for path in self.request.response_fields if path in known}


def _timings(name: str, tokens: int, seconds: float) -> Json:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": round(1000 * seconds, 3),
        f"{name}_per_token_ms": round(1000 * seconds / tokens, 3) if tokens else 0.0,
        f"{name}_per_second": round(tokens / seconds, 3) if seconds > 0 else 0.0,
    }
