import pytest

from quantui.core.errors import QuantUIError
from quantui.engine.reply import ToolCall
from quantui.evaluation.marking import MARKERS

OSLO, LIMA = ({"name": "weather", "arguments": {"city": city, "days": 2}} for city in ("Oslo", "Lima"))
IN_OSLO, IN_LIMA = (ToolCall("1", "weather", f'{{"days": 2.0, "city": "{city}"}}') for city in ("Oslo", "Lima"))

# The way, the cell, replies that pass, and replies that fail.
CASES = [
    ("contains", "New  York", ["It is **new york**.", "NEW\nYORK", "New\xa0York's"], ["New Yorker", "York", ""]),
    ("contains", "no", ["No.", "I say no, sorry"], ["I know", "not so", "none"]),
    ("contains", "can", ["You can."], ["You can't.", "You can’t.", "cannot"]),
    (
        "contains",
        "4",
        ["4", "It is 4.", "2+2=4", "4kg", "4.0", "3, 4, 5", "2-4"],
        ["42", "14", "4.5", "0.4", "-4", "4,000"],
    ),
    ("contains", "-4", ["It is −4."], ["4", "2-4"]),
    ("contains", 1234.5, ["$1,234.50", "1234.5"], ["1,234.56", "234.5"]),
    ("contains", "1,234", ["1,234 people", "1234"], ["11,234", "1,2345"]),
    ("contains", "7", ["答案是7。", "on 7.3.2024 or 7"], ["007", "A7", "7/10", "1/7"]),
    ("contains", "A", ["A", "(A) Yes", "I pick A as it fits", "A is right"], ["B, as a whale", "B. A whale is", "An"]),
    ("contains", "D", ["**D**", "答案是D"], ["I'd say B.", "I'D SAY B", "3D"]),
    ("number", 10000, [r"$10,\!000$", "10{,}000"], ["10.000"]),
    ("contains", "2024", ["2024-03-07", "7/3/2024", "2024/25"], ["20245"]),
    ("contains", "007", ["Agent 007."], ["7", "1007"]),
    ("contains", "1.50", ["€1.50"], ["1.5", "11.50", "1.505"]),
    ("contains", "Paris.", ["Paris, of course"], ["Parisian"]),
    ("contains", "C++", ["Use c++17"], ["Use C"]),
    ("contains", "東京", ["首都は東京です"], ["京都"]),
    ("contains", "Straße", ["STRASSE"], ["Strase"]),
    ("contains", "café", ["cafe\u0301"], ["cafe"]),
    ("contains", ["USA", "United States"], ["the united states", "USA"], ["Canada"]),
    ("contains", True, ["true"], ["untrue"]),
    ("exact", "Paris", [" paris\n", "Paris.", '"Paris"', "**Paris**"], ["It is Paris", "Paris?", ""]),
    ("exact", "007", ["007"], ["7"]),
    ("exact", "*", ["*"], ["", "."]),
    ("exact", 4.0, ["4", "4."], ["-4", ".4", "44"]),
    ("number", "1,234.5", ["First 12, so $1234.50.", "1.2345e3"], ["1,234.5 or 7", "1234", "none", "-1,234.5"]),
    ("number", 18, ["#### 18", r"\boxed{18}", "18.00", "18 m²", "36/2"], ["18.4", "180", "17.99"]),
    ("number", "3.14", ["3.14159", "about 3.14."], ["3.1", "3.15"]),
    ("number", "1/2", ["0.5", ".5", r"\frac{1}{2}", "½"], ["2", "0.54"]),
    ("number", "-$5", ["-5", "−5 dollars"], ["5", "10-5"]),
    ("number", 0.1 + 0.2, ["0.3"], ["0.31"]),
    ("number", "12345678901234567890", ["12,345,678,901,234,567,890"], ["12345678901234567891", "9" * 5000]),
    (
        "json",
        '{"a": [1, 2], "b": true}',
        ['{"b":true,"a":[1.0,2]}', 'So:\n```json\n{"a": [1, 2], "b": true}\n```', 'See [1]: {"a": [1, 2], "b": true}.'],
        ['{"a": [2, 1], "b": true}', '{"a": [1, 2], "b": 1}', '{"a": [1, 2], "b": true, "c": 0}', "[" * 5000, ""],
    ),
    ("json", {"a": 1, "b": None}, ['{"a": 1}'], ['{"x": {"a": 1}, ', "{'a': 1}", '{"a": "1"}']),
    ("json", "{'a': None, 'b': 'x'}", ['{"a": null, "b": "x"}'], ['{"b": "X"}']),
    ("json", [], ["[]"], ["", "{}"]),
    ("json", "null", ["null"], ["nothing"]),
]


@pytest.mark.parametrize(("match", "cell", "right", "wrong"), CASES, ids=[f"{case[0]} {case[1]}" for case in CASES])
def test_replies_are_marked_as_a_reader_would(match, cell, right, wrong):
    marker = MARKERS[match]
    assert [text for text in (*right, *wrong) if marker.passes(marker.read(cell), text, [])] == right


@pytest.mark.parametrize(
    ("cell", "calls", "passes"),
    [
        ([OSLO, LIMA], [IN_LIMA, IN_OSLO], True),
        ([OSLO, LIMA], [IN_OSLO, IN_OSLO], False),
        ([OSLO, LIMA], [IN_OSLO], False),
        (OSLO, [IN_OSLO, IN_LIMA], False),
        (IN_OSLO.as_dict(), [IN_OSLO], True),
        (["weather", OSLO], [IN_OSLO, IN_LIMA], True),
        ("weather", [ToolCall("1", "weather", '{"city": ')], False),
        ("time", [IN_OSLO], False),
        ("None", [], True),
        ("[]", [IN_OSLO], False),
    ],
)
def test_calls_match_in_any_order(cell, calls, passes):
    assert MARKERS["tool"].passes(MARKERS["tool"].read(cell), "", calls) is passes


@pytest.mark.parametrize(
    ("match", "cell"),
    [
        ("contains", []),
        ("contains", ["yes", " "]),
        ("exact", {"a": 1}),
        ("number", "1,5"),
        ("number", "1.234,5"),
        ("number", "four"),
        ("json", "{a: 1}"),
        ("tool", {"name": "weather", "city": "Oslo"}),
    ],
)
def test_a_cell_that_cannot_be_marked_that_way_is_refused(match, cell):
    with pytest.raises(QuantUIError, match=r"^is (not|empty)"):
        MARKERS[match].read(cell)
