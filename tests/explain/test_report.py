import io
from html.parser import HTMLParser

import pytest
from rich.console import Console

from kvblend.explain.page import render_page
from kvblend.explain.report import build_report
from kvblend.explain.terminal import print_report
from kvblend.usage import SKIP_REASON_DESCRIPTIONS, Explanation, MatchedSpan, Usage

MARKUP = '</div><script>alert("x")</script><img src=x onerror=y>&amp; [bold]a[/red] :bee: {0}'
CONTROLS = "\x1b]0;title\x07\x9b2J\r\x08\u202e"
ESCAPED_CONTROLS = r"\x1b]0;title\x07\x9b2J\r\x08\u202e"


def make_report(word="tower", scores=(9, 9, 1, 6, 1, 2), label="host"):
    segment_texts = [(1, "<s>"), (1, "The "), (1, "old "), (1, word), (2, "灯"), (1, "?")]
    explanation = Explanation(
        [MatchedSpan(2, 6, label, label)], [3, 5], list(scores), 1, {label: 0.25}
    )
    usage = Usage(prompt_tokens=7, matched_tokens=4, recomputed_tokens=2, explanation=explanation)
    return build_report(label, usage, segment_texts)


def print_to_string(report, *, is_terminal=False):
    stream = io.StringIO()
    print_report(report, Console(file=stream, force_terminal=is_terminal, width=200))
    return stream.getvalue()


class ParsedPage(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(render_page(report))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, [name for name, _ in attributes]))

    def handle_data(self, data):
        self.text += data


def test_each_segment_has_a_source_and_a_score_ratio():
    report = make_report()
    assert [(segment.source, segment.score_ratio) for segment in report.segments] == [
        ("cached", None),
        ("computed", None),
        ("reused", pytest.approx(0.1)),
        ("recomputed", pytest.approx(0.6)),
        ("recomputed", pytest.approx(0.3)),
        ("computed", None),
    ]
    assert report.span_rows == [("2-5", "host", "host", "2/4", "100%", "old tower灯")]
    assert [segment.text for segment in report.top_segments] == ["tower", "灯"]


def test_plain_output_marks_recomputed_tokens_without_color():
    output = print_to_string(make_report())
    assert output.startswith("<s>The old [[tower灯]]?\n")
    assert "'tower' at 3 (60.0%)" in output
    assert "4 of 7 tokens matched (57%), and 2 of those were recomputed (50%)." in output


@pytest.mark.parametrize("scores", [(), (0,) * 6])
def test_no_attention_is_shown_when_none_was_measured(scores):
    report = make_report(scores=scores)
    assert "Most attention" not in print_to_string(report)
    assert "svg" not in dict(ParsedPage(report).elements)


@pytest.mark.parametrize(
    ("reason", "expected_message"),
    [("no_match", "no stored chunk"), ("new", "(new)."), *SKIP_REASON_DESCRIPTIONS.items()],
)
def test_the_skip_reason_is_described(reason, expected_message):
    usage = Usage(prompt_tokens=1, matched_tokens=0, recomputed_tokens=0, reason=reason)
    report = build_report("m", usage, [(1, "Hello")])
    assert expected_message in print_to_string(report)
    assert expected_message in ParsedPage(report).text


@pytest.mark.parametrize("num_matched_tokens", [0, 1])
def test_skipped_tokens_are_shown_with_each_reason(num_matched_tokens):
    usage = Usage(
        prompt_tokens=1,
        matched_tokens=num_matched_tokens,
        recomputed_tokens=0,
        skipped_tokens={"new": 7, "look_alike": 1200},
    )
    report = build_report("m", usage, [(1, "Hello")])
    description = SKIP_REASON_DESCRIPTIONS["look_alike"]
    for output in (print_to_string(report), ParsedPage(report).text):
        assert f"1,200 stored tokens were not reused (look_alike): {description}." in output
        assert "7 stored tokens were not reused (new)." in output


def test_text_is_escaped_in_the_page():
    plain = ParsedPage(make_report())
    with_markup = ParsedPage(make_report(MARKUP + CONTROLS, label=MARKUP + CONTROLS))
    assert with_markup.elements == plain.elements
    assert f"<s>The old {MARKUP}{ESCAPED_CONTROLS}灯?" in with_markup.text


def test_the_page_has_no_external_resource():
    parsed = ParsedPage(make_report())
    assert not {"script", "link", "img"} & {tag for tag, _ in parsed.elements}
    assert "url(" not in parsed.text


@pytest.mark.parametrize("is_terminal", [False, True])
def test_text_is_escaped_in_the_terminal(is_terminal):
    report = make_report(MARKUP + CONTROLS, label=CONTROLS + MARKUP)
    output = print_to_string(report, is_terminal=is_terminal)
    assert MARKUP + ESCAPED_CONTROLS in output
    assert "\x1b]" not in output
    assert not set(output) & set("\x07\x9b\r\x08\u202e")
