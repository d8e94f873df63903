from html.parser import HTMLParser

import pytest

from quantui.web.markdown import MAX_CHARACTERS, Renderer
from quantui.web.markdown_worker import to_html
from tests.web.conversations import HOSTILE

TAGS = "p br em strong s code pre div span button a h4 ul ol li blockquote hr table thead tbody tr th td"
ATTRIBUTES = "class href title target rel tabindex type data-clip-code aria-label start style"


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_nothing_is_live_at_any_point_of_a_hostile_reply():
    links = set()
    for end in range(1, len(HOSTILE) + 1):
        for tag, attributes in Parsed(to_html(HOSTILE[:end], None)).tags:
            assert tag in TAGS.split()
            assert attributes.keys() <= set(ATTRIBUTES.split())
            assert attributes.get("style", "text-align:right") == "text-align:right"
            if "href" in attributes:
                links.add(attributes["href"])
                assert (attributes["target"], attributes["rel"]) == ("_blank", "noopener noreferrer nofollow")
    assert links == {"https://example.invalid/a?b=%22c", "mailto:a@example.invalid"}


@pytest.mark.parametrize("language", ["python", "HTML", "no-such-language", "raw", ""])
def test_code_is_shown_exactly_even_before_its_fence_is_closed(language):
    code = '\n\tif a < b & "c":  # </code>\n\n  é = 1'
    parsed = Parsed(to_html(f"```{language}\n{code}\n", None))
    assert parsed.text == f"{language}Copy{code}"
    assert any(each.get("class", "").startswith("hl-") for _, each in parsed.tags) == (language in ("python", "HTML"))


def test_a_formula_keeps_its_backslashes_and_stars():
    text = r"So \(a*b*c\) and $$\{x\}$$ cost $5."
    assert Parsed(to_html(text, None)).text.strip() == text


def test_what_is_too_slow_or_too_large_stays_text_and_later_replies_are_formatted():
    render = Renderer(seconds=0.5)
    slow = "<b>\n```java\n" + "a " * 50_000  # One of the lexer's patterns takes time by the square of this.
    assert render(slow).startswith('<p class="unformatted">&lt;b&gt;')
    assert render("**a** \ud83d") == "<p><strong>a</strong> \ud83d</p>\n"
    helper = render._process
    bomb = f"[a]: https://example.invalid/{'x' * 1900}\n\n" + "[a]" * 300
    for text in (slow + "and more", bomb, "*a* " * (MAX_CHARACTERS // 4 + 1)):
        assert render(text).startswith('<p class="unformatted">')
    assert render._process is helper  # It was not left to run out of time again.
    render.close()
