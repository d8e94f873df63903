"""A search's scores in words, the same for the terminal, the page and the card."""

import math

from quantui.core.front_end import remedy
from quantui.core.search_scores import Half, SearchScores, Tally, TriedSize, rows_to_establish
from quantui.core.units import format_size

HEADINGS = ("size", "weights", "KL", "search rows", "confirmation rows", "outcome")


def verdict(scores: SearchScores) -> str:
    """Of a search that has its pick."""
    if (confirmed := scores.confirmed) is None:
        return ""
    half = scores.confirmation
    return (
        f"{scores.pick} is the smallest size tried that keeps {asked(scores.keep_score)} of the original's score on "
        f"the task. Of {half.rows:,} rows that the search did not use, it passes {confirmed.passed:,}, and the "
        f"original {half.original_passed:,} ({confirmed.lost:,} lost, {confirmed.gained:,} gained)."
    )


def certainty(scores: SearchScores) -> str:
    """How far the confirmation rows bear the verdict out."""
    if (confirmed := scores.confirmed) is None:
        return ""
    share, half, sure = asked(scores.keep_score), scores.confirmation, asked(confirmed.confidence)
    if scores.established:
        words = f"That establishes {share}: with {sure} confidence, it keeps at least {percent(confirmed.low)}."
    else:
        words = (
            f"These rows are too few to establish {share}: with {sure} confidence, it may keep as little as "
            f"{percent(confirmed.low)}."
        )
        needed = rows_to_establish(scores.keep_score, confirmed.confidence) or 0
        if needed > half.original_passed:
            rows = float(f"{2 * needed * half.rows / half.original_passed:.2g}")
            words += f" Even with no row lost, that would take a task of about {rows:,.0f} rows."
    if scores.looks > 1:
        words += (
            f" Another size was tried on these rows too, so they were used {scores.looks} times. "
            "The pick's score on them may flatter it a little, which its interval allows for."
        )
    return words


def table(scores: SearchScores) -> list[tuple[str, ...]]:
    """Under `HEADINGS`: the original, then each size tried, smallest first."""
    halves = (f"{half.original_passed:,} of {half.rows:,}" for half in (scores.search, scores.confirmation))
    return [("original", "", "", *halves, "")] + [
        (
            each.name,
            format_size(each.size_bytes),
            "" if each.kl is None else f"{each.kl:.4f}",
            _cell(each.search, scores.search),
            _cell(each.confirmation, scores.confirmation),
            outcome(each, scores),
        )
        for each in scores.smallest_first
    ]


def key(scores: SearchScores) -> str:
    """To stand under the table."""
    wider = " Each further use of the confirmation rows has a wider one." if scores.looks > 1 else ""
    return f"Rows passed, and that as a share of the original's, with a paired 95% interval.{wider}"


def outcome(size: TriedSize, scores: SearchScores) -> str:
    if size.name == scores.pick:
        return "picked"
    if not size.search.keeps:
        return "falls short"
    return "not confirmed" if size.confirmation and not size.confirmation.keeps else "keeps it"


def none_keeps(scores: SearchScores) -> str:
    def kept(size: TriedSize) -> str:
        rows, last = ("confirmation", size.confirmation) if size.confirmation else ("search", size.search)
        return f"{size.name} keeps {percent(last.share)} on the {rows} rows"

    largest = scores.smallest_first[-1]
    chance = ""
    if (last := largest.confirmation or largest.search).high >= scores.keep_score:
        chance = f" With so few rows that may be chance: {largest.name} lost {last.lost:,} and gained {last.gained:,}."
    how = remedy(command="Run it again with a lower --keep-score", page="Resume it with a lower Score to keep")
    return (
        f"No size that was tried keeps {asked(scores.keep_score)} of the original's score on the task, so there is no "
        f"result: {'; '.join(map(kept, scores.smallest_first))}.{chance} {how}, which uses the scores so far. "
        "Or start over with more rows, or use the original."
    )


def nothing_to_keep(rows: int, passed: int, cut_off: int) -> str:
    """Of an original that passes no row in one half, or in both."""
    few = (
        f"only {passed} of the task's {rows:,} rows, all in one half" if passed else f"none of the task's {rows:,} rows"
    )
    see = remedy(command="`quantui compare`", page="The Compare tab")
    return (
        f"The original passes {few}, so there is no score to keep, and nothing was quantized. Check the expected "
        f"answers and how they are marked. {see} shows its replies. "
        f"{token_limit(rows, passed, cut_off) * bool(cut_off)}"
    ).rstrip()


def token_limit(rows: int, passed: int, cut_off: int) -> str:
    how = remedy(command="Raise --max-tokens", page="Raise Longest reply")
    ended = f"The token limit ended {cut_off:,} of the original's {rows - passed:,} wrong replies."
    return f"{ended} {how} if they needed more room."


def asked(share: float) -> str:
    return f"{100 * share:g}%"


def percent(share: float) -> str:
    """Rounded down, so that a share just short of what was asked never reads as reaching it."""
    return f"{math.floor(1000 * min(share, 1e6) + 1e-9) / 10:g}%"


def _cell(tally: Tally | None, half: Half) -> str:
    if tally is None:
        return ""
    return f"{tally.passed:,} of {half.rows:,}: {percent(tally.share)} ({percent(tally.low)} to {percent(tally.high)})"
