"""The split of a task's rows, and the interval for the share of a score that is kept."""

import json
import math
from itertools import product

import numpy as np
import pytest

from quantui.core.errors import QuantUIError
from quantui.core.search_scores import rows_to_establish
from quantui.evaluation.retention import share_interval, split_task, tally
from quantui.evaluation.task import read_task

Z = 1.959964


def task_of(folder, rows):
    (folder / "task.jsonl").write_text("".join(json.dumps({"prompt": p, "expected": e}) + "\n" for p, e in rows))
    return read_task(folder / "task.jsonl")


def test_the_split_follows_the_seed_alone_and_keeps_like_rows_together(tmp_path):
    rows = [(f"What is item {number}?", "a") for number in range(30)]
    rows += [(prompt.upper().replace(" ", "  "), "b") for prompt, _ in rows[:12]] + rows[:5]
    split = split_task(task_of(tmp_path, rows), seed=0)
    asked = [{" ".join(row.prompt.lower().split()) for row in half} for half in (split.search, split.confirmation)]
    assert not asked[0] & asked[1]
    assert (len(split.rows), split.repeats) == (42, 5)
    assert abs(len(split.search) - len(split.confirmation)) <= 2
    assert split_task(task_of(tmp_path, rows[::-1]), seed=0).digest == split.digest
    assert split_task(task_of(tmp_path, rows), seed=1).digest != split.digest


def test_repeats_do_not_make_a_task_large_enough(tmp_path):
    with pytest.raises(QuantUIError, match="has 19 different prompts, and a search needs at least 20"):
        split_task(task_of(tmp_path, [(f"Item {number}", "a") for number in range(19)] * 3), seed=0)


def score_statistic(both, gained, lost, ratio):
    """Pearson's, against the likeliest cells that have this ratio, which are found by trying them all."""
    losing = np.linspace(0, 1, 400_001)[1:-1]
    keeping = (1 - losing * (1 + ratio)) / ratio
    cells = np.stack([keeping, 1 - keeping - losing, losing])
    cells, counts = cells[:, (cells > 0).all(0)], np.array([both, gained, lost])
    expected = counts.sum() * cells[:, (counts @ np.log(cells)).argmax()]
    return math.sqrt(((counts - expected) ** 2 / expected).sum())


@pytest.mark.parametrize("counts", [(1, 1, 7), (40, 2, 5), (90, 0, 3), (50, 0, 0), (30, 4, 0)], ids=str)
def test_the_bounds_are_where_the_score_test_rejects(counts):
    for bound in share_interval(*counts):
        assert score_statistic(*counts, bound) == pytest.approx(Z, abs=0.01)


def test_a_model_that_passes_nothing_has_an_upper_bound():
    low, high = share_interval(0, 0, 20)
    assert (low, score_statistic(0, 0, 20, high)) == pytest.approx((0, Z), abs=0.01)


@pytest.mark.parametrize(("rows", "losing", "gaining"), [(200, 0.02, 0.0), (60, 0.1, 0.04), (25, 0.2, 0.1)])
def test_the_lower_bound_is_seldom_above_the_true_share(rows, losing, gaining):
    true, above = (1 - losing) / (1 - gaining), 0.0
    for lost, gained in product(range(13), range(13 if gaining else 1)):
        ways = math.comb(rows, lost) * math.comb(rows - lost, gained)
        chance = ways * losing**lost * gaining**gained * (1 - losing - gaining) ** (rows - lost - gained)
        above += chance * (share_interval(rows - lost - gained, gained, lost)[0] > true)
    assert 0.005 < above < 0.035


def test_so_many_rows_establish_a_share_and_one_fewer_does_not():
    rows = rows_to_establish(0.98)
    assert share_interval(rows - 1, 0, 0)[0] < 0.98 <= share_interval(rows, 0, 0)[0]


def test_a_share_that_is_met_exactly_is_kept_and_a_second_look_is_less_sure():
    first, second = (tally([True] * 49 + [False], [True] * 50, 0.98, look) for look in (1, 2))
    assert first.keeps
    assert (first.confidence, second.confidence) == pytest.approx((0.95, 0.975))
    assert second.low < first.low
