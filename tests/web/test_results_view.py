import shutil
from dataclasses import replace

import pytest

from quantui.formats.sharing import SharedFile
from quantui.jobs.caller import Caller, Limits
from quantui.jobs.listings import Speed
from quantui.jobs.results import Missing, add_result
from quantui.jobs.tasks import Task
from quantui.results.record import LayerError, Passage, Report, Score
from quantui.results.shared_files import Shared
from quantui.web.models_tab import ModelsState, draw
from quantui.web.result_plots import layer_axis, size_against_kl

MARKUP = '"><img src=x>'
LOCAL = Caller("local")
PANELS = ("", "add", "convert", "publish", "score", "delete")
REPORT = Report(0.1, 0.8, 21.0, 20.0, 4096, "a text", (LayerError(0.1, 0.05), LayerError(0.3, 0.2)))


@pytest.fixture
def result(tiny_quantized, tmp_path):
    return add_result(shutil.copytree(tiny_quantized(), tmp_path / "result"))


def variant(result, size, source="maker/base", **report):
    score = Score(source, None, 1000, replace(REPORT, **report))
    record = replace(result.record, source=source, report=score.report)
    return replace(result, size_bytes=size, record=record, listing=replace(result.listing, comparison=score))


def failed_task(subject, error):
    task = Task("score", subject, error=error)
    task.finished.set()
    return task


def test_names_passages_and_errors_of_results_stay_text(result):
    passage = Passage(MARKUP, MARKUP, 1.0, MARKUP, 0.5, MARKUP, 0.4)
    result = replace(variant(result, 5, MARKUP, text=MARKUP, passages=(passage,)), name=MARKUP)
    record, listing = replace(result.record, warnings=[MARKUP]), replace(result.listing, speed=Speed(1.0, MARKUP))
    result = replace(result, record=record, listing=listing)
    shared = Shared(MARKUP, dict.fromkeys((MARKUP, "README.md"), SharedFile(MARKUP.encode())), [MARKUP])
    missing = [Missing(MARKUP, result.folder, listing, MARKUP)]
    for name in ("", MARKUP):
        for panel in PANELS:
            place = ModelsState(name, panel, MARKUP, dict.fromkeys(("model", "source", "repo"), MARKUP), shared)
            html = draw(place, [result, replace(result, size_bytes=9)], [failed_task(MARKUP, MARKUP)], LOCAL, missing)
            assert "&lt;img" in html
            assert "<img" not in html


def test_a_visitor_sees_no_folder_of_the_server(result, tmp_path):
    tasks = [failed_task(result.name, f"Cannot read {result.folder}/config.json.")]
    assert str(tmp_path) in draw(ModelsState(result.name), [result], [], LOCAL)
    for name in ("", result.name):
        for panel in PANELS:
            html = draw(ModelsState(name, panel), [variant(result, 5)], tasks, Caller("ada", limits=Limits()))
            assert str(tmp_path.parent) not in html


def test_the_plot_puts_kl_on_a_log_scale_and_joins_the_variants_that_nothing_beats(result):
    variants = [variant(result, size * 10**6, kl=kl) for size, kl in ((100, 1.0), (200, 0.1), (250, 0.5), (300, 0.01))]
    plot = size_against_kl([*variants, variant(result, 50, text="another"), result])
    assert ([point.best for point in plot.points], plot.left_out) == ([True, True, False, True], 1)
    small, middle, _, large = plot.points
    assert (middle.x, middle.y) == pytest.approx(((small.x + large.x) / 2, (small.y + large.y) / 2))
    assert {label: y for y, label in plot.y_ticks}["0.1"] == pytest.approx(middle.y)
    assert {label: x for x, label in plot.x_ticks}["200 MB"] == pytest.approx(middle.x)
    assert small.y < large.y
    assert size_against_kl(variants[:1]) is None


def test_plots_hold_a_model_with_no_error(result):
    exact = variant(result, 100, kl=0.0, layers=(LayerError(0.0, 0.0),))
    assert [(point.x, point.y) for point in size_against_kl([exact, exact]).points] == [(50, 50)] * 2
    assert layer_axis(exact.report)[1][0] == (100, "0%")
    assert "Error by layer" in draw(ModelsState(exact.name), [exact], [], LOCAL)
