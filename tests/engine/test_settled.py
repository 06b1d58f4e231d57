"""The parent reads a reply by `Progress.settled`, even when the tokens after that change."""

from engine import SamplingParams
from engine.canvas import OPEN
from engine.frontend.requests.admission import make_job
from engine.frontend.requests.generation import Generation
from engine.frontend.requests.local import Host
from engine.messages import Progress
from engine.params.resolution import resolve
from engine.text.prompter import Prompter
from engine.text.tokenizer import Tokenizer
from tests.support.fixtures import DEMO, END, MASK
from tests.support.worker import model_info

TOKENIZER = Tokenizer(DEMO, MASK)
INFO = model_info(vocab_size=10**6)
APPENDS = {"stream": True, "stream_mode": "block_append"}


def generation(run_in_pool=lambda task: task(), **fields):
    params, decoding = resolve(SamplingParams(prompt="hi", **fields), {}, INFO)
    prompt = Prompter(TOKENIZER).encode(params, decoding)
    host = Host(lambda _: None, run_in_pool, lambda: False)
    return Generation("r", host, make_job(0, params, decoding, prompt, INFO), params, prompt, INFO)


def report(request, canvas, settled, finished=False, offset=0):
    """In `canvas` a character is a token, `_` is a mask and `$` is the stop token."""
    tokens = [{"_": OPEN, "$": END}.get(c) or TOKENIZER.encode_part(c)[0][0] for c in canvas]
    request.deliver(Progress(0, offset, tuple(tokens), settled, request.nfe + 1, finished))


def texts(request):
    return [event.text for event in request._read()]


def test_no_append_is_taken_back_when_unsettled_tokens_change():
    request = generation(**APPENDS)
    report(request, "abcd", 0)
    assert (texts(request), request.first_text_at) == ([], None)
    report(request, "xyc$", 1)
    assert texts(request) == ["x"] and request.first_text_at
    report(request, "xz_d", 1)
    assert texts(request) == []
    report(request, "xwvu", 4)
    assert texts(request) == ["wvu"]
    report(request, "t$ab", 8, finished=True, offset=4)
    assert texts(request) == ["t", "xwvut"]


def test_a_stop_string_or_token_counts_only_once_it_is_settled():
    request = generation(stop="bc")
    for canvas, settled in (("abcd", 0), ("a$cd", 1), ("abcd", 2), ("abxd", 3)):
        report(request, canvas, settled)
        assert request.outcome is None
    report(request, "abxbcd", 5)
    assert (request.outcome.text, request.outcome.finish_reason) == ("abx", "stop")


def test_snapshots_show_unsettled_tokens_and_an_aborted_reply_does_not():
    request = generation(stream=True)
    report(request, "abcd", 0)
    assert texts(request) == ["abcd"]
    report(request, "axyz", 2)
    assert texts(request) == ["axyz"]
    request.cancel()
    reply = request.outcome
    assert (reply.text, reply.full_text, reply.finish_reason) == ("ax", "ax", "abort")


def test_a_gap_is_streamed_once_all_of_it_is_settled():
    request = generation(parts=["1", {"tokens": 2}, "2", {"tokens": 1}, "3"], **APPENDS)
    report(request, "ab", 2, offset=1)
    assert texts(request) == ["1"]
    report(request, "ac", 3, offset=1)
    assert texts(request) == ["ac2"]
    report(request, "d", 5, finished=True, offset=4)
    assert texts(request) == ["d3", "1ac2d3"]


def test_a_reply_is_the_same_however_late_its_reports_are_taken():
    tasks = []
    request = generation(tasks.append, stop="b")
    for settled in range(1, 5):
        report(request, "abcd"[:settled], settled)
    (task,) = tasks
    task()
    assert (request.outcome.full_text, request.outcome.nfe, request.nfe) == ("ab", 2, 2)
