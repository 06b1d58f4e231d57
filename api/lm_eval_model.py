"""This module lets lm-evaluation-harness evaluate the model of a running server.

Run `python -m api.lm_eval_model --model unmask --tasks ...`. Importing the module registers the
model `unmask`, so `lm_eval.simple_evaluate` can name it too.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import requests
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from tqdm import tqdm

from engine.params.fields import DECODING_FIELDS

Json = dict[str, Any]

_DEFAULT_MAX_TOKENS = 256  # the harness's own
_CHAT = "\0chat\0"  # begins a prompt that holds messages


@register_model("unmask")
class UnmaskLM(LM):
    """This model asks a server. Further keywords are decoding fields, such as `threshold=0.8`."""

    def __init__(
        self,
        base_url: str = "http://127.0.0.1:8000",
        samples: int = 128,
        seed: int = 0,
        num_concurrent: int = 16,
        api_key: str | None = None,
        **decoding: Any,
    ) -> None:
        super().__init__()
        for name in ("batch_size", "max_batch_size", "device"):  # the server's own business
            decoding.pop(name, None)
        key = api_key or os.environ.get("UNMASK_API_KEY")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._url, self._threads = base_url.rstrip("/").removesuffix("/v1"), num_concurrent
        self._samples, self._seed, self._decoding = samples, seed, decoding

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        return self._each(self._score, requests, "loglikelihood")

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        return self._each(lambda text: self._score("", text)[0], requests, "loglikelihood_rolling")

    def generate_until(self, requests: list[Instance]) -> list[str]:
        return self._each(self._generate, requests, "generate_until")

    @property
    def tokenizer_name(self) -> str:
        return "unmask"

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Pack the chat into the prompt's place, since only the server has the chat template."""
        if not add_generation_prompt:
            raise ValueError("a task with gen_prefix cannot use --apply_chat_template here")
        return _CHAT + json.dumps(chat_history)

    def _score(self, context: str, continuation: str) -> tuple[float, bool]:
        if not continuation:
            return 0.0, True
        body = {"continuations": [continuation], "samples": self._samples}
        body |= {"cfg_scale": self._decoding.get("cfg_scale")}
        score = self._post("/score", _prompt(context) | body)["scores"][0]
        return score["log_likelihood"], score["is_greedy"]

    def _generate(self, context: str, task: Json) -> str:
        body = {name: value for name, value in task.items() if name in DECODING_FIELDS}
        body |= {
            "max_tokens": task.get("max_gen_toks", _DEFAULT_MAX_TOKENS),
            "stop": task.get("until"),
        }
        if task.get("do_sample") is False:
            body["temperature"] = 0
        return self._post(
            "/generate", _prompt(context) | body | {"open_ended": True} | self._decoding
        )["text"]

    def _post(self, path: str, body: Json) -> Json:
        response = requests.post(
            self._url + path, json={"seed": self._seed} | body, headers=self._headers
        )
        if not response.ok:
            raise RuntimeError(
                f"{self._url}{path} answered {response.status_code}: {response.text[:500]}"
            )
        return response.json()

    def _each(
        self, call: Callable[..., Any], instances: Sequence[Instance], kind: str
    ) -> list[Any]:
        def run(instance: Instance) -> Any:
            result = call(*instance.args)
            self.cache_hook.add_partial(kind, instance.args, result)
            return result

        with ThreadPoolExecutor(self._threads) as pool:
            return list(tqdm(pool.map(run, instances), desc=kind, total=len(instances)))


def _prompt(context: str) -> Json:
    if context.startswith(_CHAT):
        return {"messages": json.loads(context.removeprefix(_CHAT))}
    return {"prompt": context or None, "raw": True}


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
