"""`unmask quantize` saves a quantized model, so that it need not be quantized at every start."""

from __future__ import annotations

import json
from pathlib import Path

from api.cli.child import become
from api.cli.options import QuantizeOptions
from engine import InvalidRequest


def main(options: QuantizeOptions) -> None:
    if not options.model or not options.output:
        raise InvalidRequest("give --model and -o, as in: unmask quantize --model M -o FOLDER")
    output = Path(options.output).expanduser().resolve()
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise InvalidRequest(f"{options.output} exists already. Choose another -o, or remove it")
    become("engine.worker.quantize", json.dumps(vars(options) | {"output": str(output)}))
