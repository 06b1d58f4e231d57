"""A model that wants to say a script, under any decoding method and chat template."""

import json
import threading
import time
from types import SimpleNamespace

import torch
from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend
from werkzeug.serving import make_server

from api.http.app import build_app
from api.settings import ServerOptions
from engine import SamplingParams
from engine.constraints.vocabulary import Vocabulary
from engine.frontend.base import Engine
from engine.frontend.pool import ModelPool
from engine.frontend.requests.admission import make_job
from engine.frontend.requests.generation import Generation
from engine.frontend.requests.local import Host
from engine.frontend.served import EMPTY_DESCRIPTION
from engine.params.options import EngineOptions
from engine.params.resolution import resolve
from engine.text.prompter import Prompter
from engine.text.tokenizer import Tokenizer
from engine.worker.methods import method_of
from model.backends.torch.sampler import TorchSampler
from model.families.family import Family
from model.runtime.runner import Hidden, Runner
from model.sampling import Head
from tests.support.fixtures import DEMO, END, MASK
from tests.support.worker import Loop, model_info

CPU = torch.device("cpu")
CONTEXT = 2**18
_DEFAULTS = {
    "renoising": {"max_denoising_steps": 4, "t_max": 1.0, "t_min": 1.0, "entropy_bound": 0.1},
    "indel": {"threshold": 0.5, "editing_threshold": 0.0},
}


def tokenizer_with(template=None, specials=(), tags=()):
    """Return the demo's tokenizer with more tokens. `tags` are not special, as in Qwen's."""
    backend = Backend.from_file(str(DEMO / "tokenizer.json"))
    backend.add_special_tokens(list(specials))
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    settings = json.loads((DEMO / "tokenizer_config.json").read_text())
    settings = {name: settings[name] for name in ("bos_token", "eos_token", "chat_template")}
    settings |= {"serialized": backend.to_str()} | ({"chat_template": template} if template else {})
    return Tokenizer(settings, MASK)


class Parrot(Runner):
    """Each position has its token of the script. The further right it is, the surer the model is,
    so that a diffusion model fills a block backwards. Its second choice is to close something.
    """

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.size = len(tokenizer.ids())
        self.prompter = Prompter(tokenizer, self.size)
        self.gapless_prompter = Prompter(tokenizer, self.size, has_gaps=False)
        self.limit = CONTEXT
        self.vocabulary = Vocabulary(tokenizer.spelling, self.size)
        self.second_choices = [tokenizer.encode(closer, False)[0] for closer in '"]}']
        head = Head(self.size, [MASK])
        super().__init__(CPU, head, TorchSampler(head, CPU), lambda: None)

    def forward(self, spans):
        shift = self.family.method == "causal"
        places = [at + shift - self.first for span in spans for at in span.wanted]
        logits = torch.zeros(len(places), self.size)
        logits[:, self.second_choices] = 1
        for row, place in enumerate(places):
            token = self.script[place] if 0 <= place < len(self.script) else END
            logits[row, token] = 8 + place % 256 / 100
        return Hidden(logits)

    def logits_of(self, states):
        return states.clone()

    def begin(self, params, script, method, id_="id", key=0):
        """Return the request, and what the worker reports of it.

        `script` is a text, token ids, or a function from the prompt's text to either.
        """
        self.family = Family(
            "parrot",
            SimpleNamespace(vocab_size=self.size),
            method=method,
            control_tokens=(2, 3),
            defaults=_DEFAULTS.get(method, {}),
        )
        info = model_info(method_of(self.family, MASK), self.size, CONTEXT)
        params, decoding = resolve(params, {}, info)
        prompter = self.prompter if "parts" in info.method.fields else self.gapless_prompter
        prompt = prompter.encode(params, decoding, self.limit)
        job = make_job(key, params, decoding, prompt, info)
        self.prompt = self.tokenizer.decode(prompt.ids, specials=True)
        script = script(self.prompt) if callable(script) else script
        self.script = self.tokenizer.encode(script, False) if isinstance(script, str) else script
        self.first = len(prompt.ids)
        host = Host(lambda _: None, lambda work: work(), lambda: False)
        cache_tokens = min(CONTEXT, 2 * (len(prompt.ids) + job.max_tokens) + 1024)
        loop = Loop(self, [job], cache_tokens, vocabulary=self.vocabulary)
        return Generation(id_, host, job, params, prompt, info), loop.run().reports[key]

    def say(self, script, method="diffusion", **fields):
        """Return the appends and the reply, as a client would get them."""
        asked = {"stream": True, "stream_mode": "block_append", "open_ended": True} | fields
        request, reports = self.begin(SamplingParams(**{"max_tokens": 256} | asked), script, method)
        events = []
        for report in reports:
            if not request.outcome:
                request.deliver(report)
                events += request._read()
        return events[:-1], events[-1]


class ParrotEngine(Engine):
    """This serves a parrot over HTTP. Set `script` before a request, and read `prompts` after."""

    def __init__(self, parrot, method="causal", **server_options):
        super().__init__(EngineOptions(mock=True))
        self.parrot = parrot
        self.method = method
        self.script = ""
        self.seconds_for_a_step = 0.001  # so that a stream reads each
        self.prompts = []
        self._one_at_a_time = threading.Lock()
        app = build_app(ModelPool([self]), ServerOptions(**server_options))
        self._server = make_server("127.0.0.1", 0, app, threaded=True)
        self.url = f"http://127.0.0.1:{self._server.port}"

    def start(self):
        self._status.begin("")
        self._status.set("ok")
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def stats(self):
        return {}

    def tokenize(self, params, adds_specials=True):
        return list(self.parrot.prompter.tokenize(resolve(params, {})[0]))

    def _describe(self):
        return EMPTY_DESCRIPTION | {"model": "parrot", "context_length": CONTEXT}

    def _submit(self, id_, key, params):
        with self._one_at_a_time:
            request, reports = self.parrot.begin(params, self.script, self.method, id_, key)
            self.prompts.append(self.parrot.prompt)

        def deliver():
            for report in reports:
                time.sleep(self.seconds_for_a_step)
                request.deliver(report)

        threading.Thread(target=deliver, daemon=True).start()
        return request
