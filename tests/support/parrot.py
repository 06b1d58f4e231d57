"""A model that wants to say a script, under any decoding method and chat template."""

import json
from types import SimpleNamespace

import torch
from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend

from engine import SamplingParams
from engine.frontend.requests.admission import make_job
from engine.frontend.requests.generation import Generation
from engine.frontend.requests.local import Host
from engine.messages import ModelInfo
from engine.params.resolution import resolve
from engine.text.prompter import Prompter
from engine.text.tokenizer import Tokenizer
from model.backends.torch.sampler import TorchSampler
from model.families.family import Family
from model.runtime.runner import Hidden, Runner
from model.sampling import Head
from tests.support.fixtures import DEMO, END, MASK
from tests.support.worker import Loop

CPU = torch.device("cpu")


def tokenizer_with(template=None, specials=(), tags=()):
    """Give the demo's tokenizer with more tokens. `tags` are not special, as in Qwen's."""
    backend = Backend.from_file(str(DEMO / "tokenizer.json"))
    backend.add_special_tokens(list(specials))
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    settings = json.loads((DEMO / "tokenizer_config.json").read_text())
    settings = {name: settings[name] for name in ("bos_token", "eos_token", "chat_template")}
    settings |= {"serialized": backend.to_str()} | ({"chat_template": template} if template else {})
    return Tokenizer(settings, MASK)


class Parrot(Runner):
    """Each position has its token of the script. The further right it is, the surer the model is,
    so that a diffusion model fills a block backwards.
    """

    def __init__(self, tokenizer):
        self.tokenizer, self.size = tokenizer, len(tokenizer.ids())
        self.prompter = Prompter(tokenizer, self.size)
        head = Head(self.size, [MASK])
        super().__init__(CPU, head, TorchSampler(head, CPU), lambda: None)

    def forward(self, spans):
        shift = self.family.method == "causal"
        places = [at + shift - self.first for span in spans for at in span.wanted]
        logits = torch.zeros(len(places), self.size)
        for row, place in enumerate(places):
            token = self.script[place] if 0 <= place < len(self.script) else END
            logits[row, token] = 8 + place / 100
        return Hidden(logits)

    def logits_of(self, states):
        return states.clone()

    def say(self, script, method="diffusion", **fields):
        """Give the appends and the reply, as a client would get them. `script` may be ids."""
        self.family = Family("parrot", SimpleNamespace(vocab_size=self.size), method=method)
        own = {"max_denoising_steps": 4, "t_max": 1.0, "t_min": 1.0, "entropy_bound": 0.1}
        info = ModelInfo(
            *("parrot", None, "cpu", "float32", 4096, self.size, MASK, (END,), 4096),
            method=method,
            defaults=own if method == "renoising" else {},
        )
        asked = {"stream": True, "stream_mode": "block_append", "open_ended": True} | fields
        params, decoding = resolve(SamplingParams(**{"max_tokens": 256} | asked), {}, info)
        prompt = self.prompter.encode(params, decoding)
        job = make_job(0, params, decoding, prompt, info)
        self.script = self.tokenizer.encode(script, False) if isinstance(script, str) else script
        self.first, events = len(prompt.ids), []
        host = Host(lambda _: None, lambda work: work(), lambda: False)
        request = Generation("id", host, job, params, prompt, info)
        for report in Loop(self, [job]).run().reports[0]:
            if not request.outcome:
                request.deliver(report)
                events += request._read()
        return events[:-1], events[-1]
