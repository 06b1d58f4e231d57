"""A reply's Markdown is formatted, and all else in it stays as the model wrote it."""

import pytest

from tests.api.playground.page import (
    HTML,
    button,
    chat,
    clipboard,
    expect,
    last_reply,
    send,
)

MARKDOWN = """
# Plan
3. **one** and `a < b`
4. two

```python
print("<b>hi</b>")
```

| a | b |
|---|---|
| 1 | 2 |

"""
ELSEWHERE = "http://elsewhere.invalid"
HOSTILE = f"""
{HTML}

<iframe src="{ELSEWHERE}"></iframe><style>@import "{ELSEWHERE}";</style><svg onload="alert(1)">

![picture]({ELSEWHERE}/a.png) [script](javascript:alert(1)) [data](data:text/html,a) [own](/metrics)
<javascript:alert(1)> [page]({ELSEWHERE})

[titled]({ELSEWHERE} "a\\" onclick=\\"alert(1)")

```"><img src=x>
code
```
"""


def test_markdown_is_read_and_copied_with_the_reasoning_folded_away(visit, mock):
    page = visit(mock)
    page.get_by_role("radio", name="On", exact=True).check()
    send(page, MARKDOWN)
    card = last_reply(page)
    expect(card.get_by_role("heading", name="Plan")).to_be_visible()
    assert card.locator("li[value='3'], li[value='4']").all_text_contents() == [
        "one and a < b",
        "two",
    ]
    assert card.get_by_role("cell").all_text_contents() == ["1", "2"]
    assert clipboard(page, "Copy code") == 'print("<b>hi</b>")'
    assert clipboard(page, "Copy") == f"Mock response for: '{MARKDOWN}'"
    expect(card.locator(".thought")).to_be_hidden()
    card.get_by_text("Reasoning", exact=True).click()
    expect(card.locator(".thought")).to_have_text("Mock reasoning.")
    button(page, "Show denoising").click()
    expect(card.locator(".canvas")).to_be_visible()


def test_a_reply_full_of_html_runs_nothing_and_fetches_nothing(visit, mock):
    fetched = []
    page = visit(mock, prepare=lambda page: page.on("request", lambda r: fetched.append(r.url)))
    send(page, HOSTILE)
    reading = last_reply(page).locator(".reading")
    expect(reading).to_contain_text(HTML)
    tags = reading.locator("*").evaluate_all("nodes => nodes.map(node => node.localName)")
    assert set(tags) == {"p", "a", "figure", "figcaption", "span", "button", "pre"}
    links = reading.locator("a").evaluate_all("nodes => nodes.map(node => node.href)")
    assert links == [f"{ELSEWHERE}/a.png", f"{ELSEWHERE}/"]
    assert all(url.startswith(mock.url) for url in fetched) and page.title() == "unmask playground"


LITERAL = [
    "2*3*4 = 24",
    "2**3**4 and (a+b)*(c+d)*(e)",
    "x = a *b + c* d",
    "__init__.py, _private_ and snake_case_name",
    "src/**/tests/**/*.py, *.js and *.*",
    "f(*args, **kwargs) or g(*args, **kwargs)",
    'SELECT *, count(*), "*" and "*"',
    r"C:\Users\*\_x, \\host and \(x\)",
    "&amp; &lt; &#42;",
    "table[i](x) and handlers[0]()",
    "[1]: http://elsewhere.invalid",
    '[a](http://elsewhere.invalid "its title")',
    "def f():\n    return  1",
    "total\n=====",
    "| a | b |\n|---|---|\n| 1 | |x| + y |",
    "> " * 30 + "deep",
]


def test_code_and_arithmetic_stay_as_the_model_wrote_them(visit, mock):
    page = visit(mock)
    card = chat(page, "\n\n".join(["", *LITERAL, ""]))
    assert card.locator(".reading > *").all_inner_texts()[1:-1] == LITERAL


@pytest.mark.parametrize(
    ("text", "tag", "inside"),
    [
        ("a *word*.", "em", "word"),
        ("**Note**: this", "strong", "Note"),
        ("(**Step 1:** go)", "strong", "Step 1:"),
        ("**2*3 = 6**", "strong", "2*3 = 6"),
        ("这是**重要**的", "strong", "重要"),
    ],
)
def test_stars_around_words_are_emphasis(mock, text, tag, inside):
    (paragraph,) = mock.post({"text": text}, "/playground/markdown").json()
    assert {"tag": tag, "children": [inside]} in paragraph["children"]
