"""`unmask proposer` serves draft tokens to other servers, with a supervised worker per model."""

from __future__ import annotations

import logging
import signal
import sys
import time
from contextlib import ExitStack

from api.cli.options import ProposerOptions
from api.grpc.service import ProposerServer
from api.http.guards import is_loopback
from api.settings import start_logging
from engine import InvalidRequest, LLMEngine
from engine.frontend.proposer import EngineProposer
from engine.proposers.base import Proposer
from engine.proposers.ngram import NgramProposer

log = logging.getLogger("unmask.api")


def main(options: ProposerOptions) -> None:
    sources = _sources(options)
    start_logging(options.log_level)
    # Logging every proposal would write hundreds of lines per second.
    logging.getLogger("unmask.requests").disabled = options.log_level != "debug"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    shared = {
        name: getattr(options, name)
        for name in ("device", "dtype", "quantize", "kernels", "cache_tokens")
    }
    with ExitStack() as stack:
        server = ProposerServer(options.host, options.port, options.max_block_size)
        stack.callback(server.stop)
        proposers: dict[str, Proposer] = {}
        engines = []
        for name, source in sources.items():
            if source == "ngram":
                proposers[name] = NgramProposer()
                continue
            engine = stack.enter_context(LLMEngine(source, self_speculation="off", **shared))
            engines.append(engine)
            proposers[name] = EngineProposer(engine)
        server.serve(proposers, options.default_model)
        stack.callback(server.stop, grace=2)  # let in-flight calls finish before the engines stop
        print(f"unmask is listening on grpc://{server.address}", flush=True)
        if not is_loopback(options.host) and options.host != "localhost":
            log.warning(
                "anyone who can reach %s can use it, and calls are not encrypted", server.address
            )
        while True:
            time.sleep(0.5)
            server.set_healthy(all(engine.ready_event.is_set() for engine in engines))


def _sources(options: ProposerOptions) -> dict[str, str]:
    """Parse `--model ID=SOURCE` into sources by id. A bare SOURCE is also its own id."""
    sources: dict[str, str] = {}
    for spec in options.model:
        name, source = spec.split("=", 1) if "=" in spec else (spec, spec)
        name = name.strip()
        source = source.strip()
        if not name or not source:
            raise InvalidRequest(f"--model must be ID=SOURCE, not {spec!r}")
        if name in sources:
            raise InvalidRequest(f"--model gives the id {name!r} twice")
        sources[name] = source
    if not sources:
        raise InvalidRequest("--model is required, such as --model small=demo --model lookup=ngram")
    if options.default_model not in (None, *sources):
        raise InvalidRequest(f"--default-model must be one of {', '.join(sources)}")
    return sources
