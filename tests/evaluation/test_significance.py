import math
from functools import cache

import numpy as np
import pytest

from quantui.evaluation.significance import Paired, verdict, wilson_interval


@pytest.mark.parametrize(
    ("passed", "rows", "interval"),
    [(81, 263, (0.2553, 0.3662)), (15, 148, (0.0624, 0.1605)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))],
)
def test_wilson_gives_the_intervals_in_newcombes_paper(passed, rows, interval):
    assert wilson_interval(passed, rows) == pytest.approx(interval, abs=5e-5)


@pytest.mark.parametrize(("gained", "lost"), [(0, 0), (0, 5), (6, 0), (1, 7), (4, 4), (900, 1010)])
def test_the_p_value_is_that_of_a_fair_coin(gained, lost):
    flipped = gained + lost
    as_uneven = (heads for heads in range(flipped + 1) if abs(2 * heads - flipped) >= abs(gained - lost))
    expected = sum(math.comb(flipped, heads) for heads in as_uneven) / 2**flipped
    assert Paired(5000, gained, lost).p_value == pytest.approx(expected)


def drawn(rows, gaining, losing):
    return np.random.default_rng(0).multinomial(rows, [gaining, losing, 1 - gaining - losing], 1500)[:, :2].tolist()


@pytest.mark.parametrize(("rows", "gaining", "losing"), [(20, 0.02, 0.1), (200, 0.1, 0.2), (50, 0.6, 0.01)])
def test_the_paired_interval_holds_the_truth_as_often_as_it_says(rows, gaining, losing):
    interval = cache(lambda gained, lost: Paired(rows, gained, lost).interval())
    held = [low <= gaining - losing <= high for low, high in (interval(*each) for each in drawn(rows, gaining, losing))]
    assert np.mean(held) >= 0.95


def test_with_many_rows_the_paired_interval_is_the_textbook_one():
    spread = 1.96 * math.sqrt((0.1 + 0.2 - 0.1**2) / 10_000)
    assert Paired(10_000, 1000, 2000).interval() == pytest.approx((-0.1 - spread, -0.1 + spread), abs=2e-4)


def test_the_interval_leaves_out_zero_only_where_the_test_is_significant():
    for paired in (Paired(60, gained, lost) for gained in range(12) for lost in range(25)):
        low, high = paired.interval()
        assert -1 <= low <= paired.difference <= high <= 1
        assert low <= 0 <= high or paired.significant


@pytest.mark.parametrize("seen", [Paired(40, 1, 4), Paired(100, 0, 2), Paired(50, 8, 12)])
def test_the_rows_needed_show_such_a_gap_about_four_times_in_five(seen):
    tries = drawn(seen.rows_needed, seen.gained / seen.rows, seen.lost / seen.rows)
    assert 0.77 < np.mean([Paired(seen.rows_needed, *each).significant for each in tries]) < 0.92


def test_verdicts():
    assert Paired.of([True, False, False], [False, True, True]) == Paired(3, gained=1, lost=2)
    assert verdict(Paired(40, 0, 6), "A", "B") == "A is worse than B by 15.0 points (6 lost, 0 gained; p = 0.031)."
    assert verdict(Paired(40, 0, 5), "A", "B").startswith("40 rows are too few to tell A from B (5 lost, 0 gained)")
    assert "score the same" in verdict(Paired(40, 2, 2), "A", "B")
