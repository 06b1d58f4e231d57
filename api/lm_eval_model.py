"""An lm-evaluation-harness model that evaluates a running unmask server.

Run `python -m api.lm_eval_model --model unmask --tasks ...`. Importing the module registers the
model `unmask`, so `lm_eval.simple_evaluate` can name it too.
"""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import requests
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from tqdm import tqdm

Json = dict[str, Any]

_DEFAULT_MAX_TOKENS = 256  # the harness's default
# In order of precedence.
_LENGTH_KEYS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
_HARNESS_KEYS = (*_LENGTH_KEYS, "until", "do_sample")  # translated, not forwarded
_CHAT_PREFIX = "\0chat\0"  # marks a prompt that is really JSON-encoded chat messages


@register_model("unmask")
class UnmaskLM(LM):
    """Calls the server over HTTP. Extra keywords are decoding fields, such as `threshold=0.8`."""

    def __init__(
        self,
        base_url: str = "http://127.0.0.1:8000",
        samples: int = 128,
        seed: int = 0,
        num_concurrent: int = 16,
        api_key: str | None = None,
        model: str = "",
        **decoding: Any,
    ) -> None:
        super().__init__()
        for name in ("batch_size", "max_batch_size", "device"):  # the server decides these
            decoding.pop(name, None)
        key = api_key or os.environ.get("UNMASK_API_KEY")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._url = base_url.rstrip("/").removesuffix("/v1")
        self._model = {"model": model}  # an empty name means the server's default
        self._threads = num_concurrent
        self._samples = samples
        self._seed = seed
        self._decoding = decoding

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        return self._map_concurrently(self._score, requests, "loglikelihood")

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        return self._map_concurrently(
            lambda text: self._score("", text)[0], requests, "loglikelihood_rolling"
        )

    def generate_until(self, requests: list[Instance]) -> list[str]:
        """The harness lists an instance once per repeat, and each repeat gets a different seed."""
        seen: Counter[int] = Counter()
        repeats = []
        for instance in requests:
            repeats.append(seen[id(instance)])
            seen[id(instance)] += 1
        return self._map_concurrently(self._generate, requests, "generate_until", repeats)

    def get_model_info(self) -> Json:
        """Return the metadata that the harness records in its results."""
        health = requests.get(f"{self._url}/health", params=self._model).json()
        names = ("model", "fingerprint", "dtype", "device", "kernels", "version")
        decoding = health["defaults"] | {"seed": self._seed} | self._decoding
        served = {name: health[name] for name in names}
        return {"served": served, "decoding": decoding, "score_samples": self._samples}

    @property
    def tokenizer_name(self) -> str:
        return "unmask"

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Encode the chat as a prompt string, since only the server has the chat template."""
        chat: Json = {"messages": chat_history}
        if not add_generation_prompt:  # the last message is the task's gen_prefix
            chat["continue_final_message"] = True
        return _CHAT_PREFIX + json.dumps(chat)

    def _score(self, context: str, continuation: str) -> tuple[float, bool]:
        if not continuation:
            return 0.0, True
        body = {"continuations": [continuation], "samples": self._samples}
        body |= {"cfg_scale": self._decoding.get("cfg_scale")}
        prompt = _prompt(context)
        if "continue_final_message" in prompt:  # /score does not accept this field
            prompt = {"prompt": self._post("/tokenize", prompt)["tokens"]}
        score = self._post("/score", prompt | body | {"seed": self._seed})["scores"][0]
        return score["log_likelihood"], score["is_greedy"]

    def _generate(self, context: str, task: Json, repeat: int) -> str:
        """Unknown task settings are forwarded, so that the server rejects them by name."""
        body: Json = {"seed": self._seed, "open_ended": True, "stop": task.get("until")}
        body |= {name: value for name, value in task.items() if name not in _HARNESS_KEYS}
        lengths = (task[name] for name in _LENGTH_KEYS if task.get(name) is not None)
        body["max_tokens"] = int(next(lengths, _DEFAULT_MAX_TOKENS))
        if task.get("do_sample") is False:
            body["temperature"] = 0
        elif task.get("do_sample"):
            body.setdefault("temperature", 1.0)  # as in transformers
        if task.get("num_beams", 1) == 1:
            body.pop("num_beams", None)
        body |= self._decoding
        body["seed"] += repeat
        return self._post("/generate", _prompt(context) | body)["text"]

    def _post(self, path: str, body: Json) -> Json:
        response = requests.post(self._url + path, json=body | self._model, headers=self._headers)
        if not response.ok:
            raise RuntimeError(
                f"{self._url}{path} answered {response.status_code}: {response.text[:500]}"
            )
        return response.json()

    def _map_concurrently(
        self,
        call: Callable[..., Any],
        instances: Sequence[Instance],
        kind: str,
        *extra_args: list[int],
    ) -> list[Any]:
        """Run `call` on every instance. Each list in `extra_args` adds one argument per call."""

        def run(instance: Instance, *args: int) -> Any:
            result = call(*instance.args, *args)
            self.cache_hook.add_partial(kind, instance.args, result)
            return result

        with ThreadPoolExecutor(self._threads) as pool:
            results = pool.map(run, instances, *extra_args)
            return list(tqdm(results, desc=kind, total=len(instances)))


def _prompt(context: str) -> Json:
    if context.startswith(_CHAT_PREFIX):
        return json.loads(context.removeprefix(_CHAT_PREFIX))
    return {"prompt": context or None, "raw": True}


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
