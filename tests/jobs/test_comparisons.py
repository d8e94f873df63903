import json
import shutil
import time
from dataclasses import replace

import pytest

from quantui.core.errors import QuantUIError
from quantui.engine.pool import ModelPool
from quantui.evaluation.answers import Answer
from quantui.evaluation.compared import Compared, Figures, Question
from quantui.evaluation.entrants import Settings
from quantui.jobs import comparisons
from quantui.jobs.caller import Caller, Limits
from quantui.jobs.comparison_store import SavedComparison, save_comparison
from quantui.jobs.comparisons import Asked, Comparisons
from quantui.jobs.sharing import CpuSharing
from quantui.jobs.store import State, models_folder
from quantui.web.compare_plots import size_against_score
from tests.jobs.waiting import wait_for

LIMITS = Limits(task_rows=1, compared_models=2, results=1)
VISITOR, STRANGER = Caller("visitor-a", limits=LIMITS), Caller("visitor-b", limits=LIMITS)


def figures(name, size, passed):
    answers = tuple(Answer("text", each, cut_off=False) for each in passed)
    return Figures(
        name=name, model=f"/srv/models/{name}", size_bytes=size, memory_bytes=size, fits=True, answers=answers
    )


FOUND = Compared(
    original=figures("the original", 4000, [True, True]),
    models=(figures("small", 1000, [True, False]),),
    free_bytes=5000,
    text="text",
    tokens=8,
    task="t.csv",
    rows=(Question("line 2", "Hi", "x", "contains"),) * 2,
    max_tokens=4,
)


class StalledChild:
    """Gives some figures, and then works until it is stopped."""

    def __init__(self, *_, **__):
        self._messages = [FOUND]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def receive(self, timeout):
        return self._messages.pop() if self._messages else time.sleep(0.01)


@pytest.fixture
def service():
    return Comparisons(CpuSharing(ModelPool()))


def ended(service, caller):
    wait_for(lambda: not service.of(caller)[0].active)
    return service.of(caller)[0]


def test_cancelling_keeps_the_figures_and_a_later_app_has_them(service, monkeypatch):
    monkeypatch.setattr(comparisons, "Child", StalledChild)
    started, later = service.start(Asked(models=("small",)), Caller()), Comparisons(CpuSharing(ModelPool()))
    wait_for(lambda: later.of(Caller()))
    assert later.of(Caller())[0].state is State.INTERRUPTED
    for refused in (
        lambda: service.start(Asked(models=("x",)), Caller()),
        lambda: service.delete(started.id, Caller()),
    ):
        with pytest.raises(QuantUIError, match="under way"):
            refused()
    service.cancel(started.id, Caller())
    assert [ended(service, Caller())] == later.of(Caller()) == [replace(started, state=State.CANCELLED, found=FOUND)]
    assert later.of(VISITOR) == []
    later.delete(started.id, Caller())
    assert service.of(Caller()) == []


def test_a_file_that_is_damaged_or_of_a_later_version_hides_no_other(service, scratch_home):
    save_comparison(kept := SavedComparison(models=("small",), state=State.FINISHED, found=FOUND))
    stored = json.loads((scratch_home / "comparisons" / f"{kept.id}.json").read_text())
    (scratch_home / "comparisons" / "later.json").write_text(json.dumps(stored | {"version": stored["version"] + 1}))
    (scratch_home / "comparisons" / "cut.json").write_text("{")
    assert service.of(Caller()) == [kept]


def test_visitors_are_kept_apart_and_within_limits(service, scratch_home, monkeypatch):
    monkeypatch.setattr(comparisons, "Child", StalledChild)
    for asked, message in (
        (Asked(models=("a", "b", "c")), "more than the 2"),
        (Asked(models=("a",), settings=Settings(max_tokens=5000)), "up to 1,024 tokens"),
    ):
        with pytest.raises(QuantUIError, match=message):
            service.start(asked, VISITOR)
    started = service.start(Asked(models=("small",)), VISITOR)
    wait_for(lambda: service.of(VISITOR)[0].found)
    service.cancel(started.id, STRANGER)
    service.delete(started.id, STRANGER)
    assert service.of(STRANGER) == [] and not service._runs[started.id].stop.is_set()
    service.cancel(started.id, VISITOR)
    assert "/srv" not in json.dumps(ended(service, VISITOR).found.as_json())
    assert not (scratch_home / "comparisons").exists()
    with pytest.raises(QuantUIError, match="may keep 1 comparisons"):
        service.start(Asked(models=("small",)), VISITOR)

    hurried = Caller("visitor-c", limits=Limits(job_seconds=0))
    service.start(Asked(models=("small",)), hurried)
    assert "allows a comparison 0 s" in ended(service, hurried).error
    assert service.of(replace(VISITOR, limits=Limits(keep_seconds=0))) == []


def test_a_visitor_reaches_nothing_on_the_host(tiny_quantized, tmp_path):
    shutil.copytree(tiny_quantized(), models_folder(VISITOR.owner) / "mine")
    (two_rows := tmp_path / "two.csv").write_text("prompt,expected\nHi,x\nHo,y\n")
    (pictured := tmp_path / "pictured.csv").write_text(f"prompt,expected,image\nHi,x,{tmp_path / 'own.png'}\n")
    for asked, message in (
        (Asked(models=(str(tiny_quantized()),)), "only models from the Hub"),
        (Asked(models=("mine",), source=str(tiny_quantized())), "only models from the Hub"),
        (Asked(models=("mine",), uploads=(str(two_rows),)), "more than 1 rows"),
        (Asked(models=("mine",), uploads=(str(pictured),)), "Upload 'own.png' with the table"),
    ):
        with pytest.raises(QuantUIError, match=message):
            comparisons._compare(None, asked, VISITOR, tmp_path)


def test_the_plot_puts_each_score_within_its_interval():
    original, small = size_against_score(FOUND).marks
    assert small.x < original.x and original.y == 0 < small.y
    assert 0 < small.whisker[0] < small.y < small.whisker[1] < 100
