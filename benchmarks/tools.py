"""Measure how often SmolLM2-1.7B calls the right tool, or correctly calls none.

The expected tools are model-labelled.
"""

from __future__ import annotations

import json
from collections import Counter

from jsonschema import Draft202012Validator

from benchmarks.checkpoints import smol
from benchmarks.harness import Server, machine, post
from tests.support.schemas import INTEGER, STRING, record

CURRENCY = STRING | {"pattern": "^[A-Z]{3}$"}
TOOLS = {
    "get_weather": ("Get the current weather in a city.", record(city=STRING)),
    "convert_currency": (
        "Convert an amount of money at today's rate.",
        record(amount={"type": "number"}, source=CURRENCY, target=CURRENCY),
    ),
    "set_timer": ("Start a timer.", record(minutes=INTEGER | {"minimum": 1})),
    "send_email": ("Send an email.", record(to=STRING | {"format": "email"}, body=STRING)),
    "track_parcel": ("Find where a parcel is.", record(number=STRING)),
}
REQUESTS = {
    "get_weather": [
        "What is the weather in Oslo?",
        "Do I need an umbrella in Lima today?",
        "How hot is it in Cairo right now?",
        "Tell me whether it is snowing in Sapporo.",
    ],
    "convert_currency": [
        "Convert 250 euros to US dollars.",
        "How many yen do I get for 40 pounds?",
        "What is 125000 INR in CHF?",
        "I have 19.99 Canadian dollars. What is that in euros?",
    ],
    "set_timer": [
        "Set a timer for 12 minutes.",
        "Remind me in half an hour.",
        "The eggs need seven minutes; time them for me.",
        "Start a 90 minute countdown.",
    ],
    "send_email": [
        "Email sam@example.com that I will be late.",
        "Write to help@example.org and ask for a refund.",
        "Send 'Happy birthday!' to jo@example.net.",
        "Let team@example.com know that the build is fixed.",
    ],
    "track_parcel": [
        "Where is my parcel AB123456?",
        "Track shipment 99887766.",
        "Has package ZX-4410 arrived yet?",
        "My order, number 5521-K, is late. Can you find it?",
    ],
    None: [
        "Hello! How are you?",
        "What is the capital of Italy?",
        "Explain photosynthesis in one sentence.",
        "Translate 'good morning' into French.",
        "Who wrote Hamlet?",
        "Give me a synonym for 'quick'.",
        "What is the difference between weather and climate?",
        "Thanks, that is all.",
        "What does the word 'currency' mean?",
        "Write one line of verse about the sea.",
    ],
}

if __name__ == "__main__":
    print(machine())
    tools = [{"name": n, "description": d, "parameters": p} for n, (d, p) in TOOLS.items()]
    tally: Counter[str] = Counter()
    with Server("--model", smol("1.7B")) as server:
        for wanted, prompts in REQUESTS.items():
            for prompt in prompts:
                body = {"prompt": prompt, "tools": tools, "temperature": 0, "max_tokens": 96}
                reply = post(server, body)
                calls = reply["tool_calls"] or []
                expected = [wanted] if wanted else []
                is_right = [call["name"] for call in calls] == expected
                tally[f"{'a tool' if wanted else 'none'}: {'right' if is_right else 'wrong'}"] += 1
                for call in calls:
                    checker = Draft202012Validator(TOOLS[call["name"]][1])
                    tally[f"valid: {checker.is_valid(json.loads(call['arguments']))}"] += 1
                made = [(call["name"], call["arguments"]) for call in calls]
                print(is_right, prompt, made, repr(reply["text"][:120]), flush=True)
    print(dict(tally))
