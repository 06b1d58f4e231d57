"""This benchmark times whole requests under --mock, to show what HTTP and the queues cost."""

from __future__ import annotations

from benchmarks.harness import Client, Server, machine
from benchmarks.timing import interleaved

if __name__ == "__main__":
    print(machine())
    with Server("--mock") as server, Client(server.port) as client:
        seconds = interleaved({"request": lambda: client.post({"prompt": "Hello"})}, 3000)
        decoding = server.metric("unmask_forward_seconds_total") / 3000
        print(
            f"ready in {server.start_seconds:.2f} s; median request "
            f"{1000 * seconds['request']:.2f} ms; mean decoding {1000 * decoding:.2f} ms"
        )
