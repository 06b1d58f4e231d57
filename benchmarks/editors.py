"""Complete held-out lines of Python's standard library, through each editor's request.

Every request stops at the end of its line. The prefix cache is too small to remember a line until
the next editor sends it.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable

from benchmarks.harness import Client, Server, machine
from benchmarks.held_out import Line, held_out_lines

MAX_TOKENS = 32
LIMITS = {"max_tokens": MAX_TOKENS, "stop": ["\n"]}


def llama_vim(client: Client, line: Line) -> str:
    above, _, start = line.prefix.rpartition("\n")
    body = {"input_prefix": above + "\n", "prompt": start, "input_suffix": line.suffix}
    sampling = {"top_k": 40, "top_p": 0.9, "samplers": ["top_k", "top_p", "infill"]}
    limits = {"n_predict": MAX_TOKENS, "stop": ["\n"], "t_max_predict_ms": 1000}
    return client.post(body | sampling | limits, "/infill")["content"]


def continue_(client: Client, line: Line) -> str:
    body = {"prompt": line.prefix, "suffix": line.suffix, "temperature": 0.01, "seed": 0}
    return client.post(body | LIMITS, "/v1/completions")["choices"][0]["text"]


def zed(client: Client, line: Line) -> str:
    prompt = f"<fim_prefix>{line.prefix}<fim_suffix>{line.suffix}<fim_middle>"
    return client.post({"prompt": prompt} | LIMITS, "/v1/completions")["choices"][0]["text"]


def inception_fim(client: Client, line: Line) -> str:
    body = {"prompt": line.prefix, "suffix": line.suffix}
    return client.post(body | LIMITS, "/v1/fim/completions")["choices"][0]["text"]


def inception_edit(client: Client, line: Line) -> str:
    region = f"<|code_to_edit|>\n{line.prefix}<|cursor|>\n<|/code_to_edit|>"
    text = f"<|current_file_content|>\n{region}{line.suffix}\n<|/current_file_content|>"
    body = {"messages": [{"role": "user", "content": text}]}
    (choice,) = client.post(body | LIMITS, "/v1/edit/completions")["choices"]
    return choice["message"]["content"].removeprefix(f"```\n{line.prefix}").removesuffix("\n```")


def ollama(client: Client, line: Line) -> str:
    options = {"num_predict": MAX_TOKENS, "stop": ["\n"]}
    body = {"prompt": line.prefix, "suffix": line.suffix, "stream": False, "options": options}
    return client.post(body, "/api/generate")["response"]


EDITORS: dict[str, Callable[[Client, Line], str]] = {
    "llama.vim": llama_vim,
    "Continue": continue_,
    "Zed": zed,
    "Inception's fim": inception_fim,
    "Inception's edit": inception_edit,
    "Ollama": ollama,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to unmask serve.")
    parser.add_argument("model")
    parser.add_argument("--lines", type=int, default=100)
    parser.add_argument(
        "--in-turn", action="store_true", help="send each line through one editor, and not all"
    )
    options, flags = parser.parse_known_args()
    lines = held_out_lines(options.lines)
    print(machine())
    served = Server("--model", options.model, "--cache-tokens", 1024, *flags)
    with served as server, Client(server.port) as client:
        for number, (name, complete) in enumerate(EDITORS.items()):
            own = lines[number :: len(EDITORS)] if options.in_turn else lines
            seconds = []
            exact = 0
            for line in own:
                began = time.perf_counter()
                exact += complete(client, line).rstrip() == line.answer.rstrip()
                seconds.append(time.perf_counter() - began)
            median = statistics.median(seconds)
            print(f"{name:18} {exact} of {len(own)} exact, median {median:.2f} s", flush=True)


if __name__ == "__main__":
    main()
