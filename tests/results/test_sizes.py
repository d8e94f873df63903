"""Several sizes from one job: making them, resuming, describing, listing and sharing them."""

import io
import json
import math
import re
import shutil
import zipfile
from collections import Counter
from dataclasses import replace
from itertools import combinations
from xml.etree import ElementTree

import gguf
import pytest
from gradio.routes import App
from starlette.testclient import TestClient

import quantui
from quantui.api import run_spec
from quantui.core.errors import QuantUIError
from quantui.evaluation import score
from quantui.formats.destination import PARTIAL
from quantui.jobs.caller import Caller
from quantui.jobs.chat_pairing import pair_up
from quantui.jobs.conversation import ChatModel
from quantui.jobs.listings import Speed
from quantui.jobs.results import add_result, delete_result, find_result, list_results, listed_path, note_result
from quantui.methods.recipe import Recipe
from quantui.pipeline import sensitivity
from quantui.planning.job_spec import JobSpec
from quantui.planning.plan import prepare
from quantui.planning.sizes import parse_targets
from quantui.results.publish import publish
from quantui.results.record import Score, read_record
from quantui.results.size_plot import PLOT_FILE, plot_file
from quantui.server.catalogue import Results
from quantui.web.downloads import router
from quantui.web.models_tab import ModelsState, draw
from quantui.web.visitor import Visitors
from tests.pipeline.test_resume import Stop, contents, power_cuts

SMALL, LARGE = "260kB", "310kB"
RECIPE = Recipe(format="gguf", target_size=310_000, effort="fast", samples=2, length=32)
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture(scope="module")
def made(tiny_model, tmp_path_factory):
    """The job's spec, its result, its progress, and how often it did the work that sizes share."""
    folder, seen, calls = tmp_path_factory.mktemp("sizes"), [], Counter()
    (text := folder / "diary.txt").write_text("A short text to score the result on. " * 5)
    spec = JobSpec(tiny_model(), RECIPE, report_text=str(text), more_sizes=(260_000, 310_000))
    backward, run_block = sensitivity._summed, score.Original.run_block
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sensitivity, "_summed", lambda *given: calls.update(["backward"]) or backward(*given))
        patch.setattr(score.Original, "run_block", lambda *given: calls.update(["original"]) or run_block(*given))
        return spec, run_spec(spec, folder / "both", seen.append), seen, calls


@pytest.fixture
def folder(made, tmp_path):
    return shutil.copytree(made[1].output, tmp_path / "both")


@pytest.mark.parametrize(
    ("typed", "sizes"),
    [
        ("250MB,200MB", [250e6, 200e6]),
        (" 1.5 GB, 900mb; ", [1.5e9, 900e6]),
        ("250MB 200MB", [250e6, 200e6]),
        ("250,000,000B,200,000,000 B", [250e6, 200e6]),
        ("1,500MB，2GB", [1.5e9, 2e9]),
        (["1GB,2GB", 5], [1e9, 2e9, 5]),
    ],
)
def test_commas_part_sizes_or_thousands(typed, sizes):
    assert parse_targets(typed) == sizes


@pytest.mark.parametrize("typed", ["250,200MB", "1,5GB", "1,500GB", "250, 200MB", ",", "25,00,000B"])
def test_a_comma_that_could_mean_either_is_refused(typed):
    with pytest.raises(QuantUIError, match=r"one size or several|not a size"):
        parse_targets(typed)


def test_only_gguf_files_share_a_result():
    with pytest.raises(QuantUIError, match="Choose the gguf format"):
        JobSpec("a/model", Recipe(target_size=1), more_sizes=(2,))


def test_a_size_is_what_a_job_of_its_own_makes_and_shared_work_is_done_once(made, tmp_path):
    spec, result, _, calls = made
    alone = run_spec(replace(spec, more_sizes=()), tmp_path)
    small, large = result.sizes
    assert (small.name, large.name, alone.sizes) == (SMALL, LARGE, ())
    assert (result.output / large.files[0]).read_bytes() == (tmp_path / large.files[0]).read_bytes()
    assert (result.output / f"Modelfile.{LARGE}").read_bytes() == (tmp_path / "Modelfile").read_bytes()
    assert large.report == alone.report
    assert small.report.kl > large.report.kl
    assert calls == {"backward": 4, "original": 2}
    assert read_record(result.output).of_size(large).types == read_record(tmp_path).types
    assert "The name gives only the size" in (tmp_path / "README.md").read_text()


def test_the_plan_adds_up_the_sizes_and_progress_runs_through_them_once(made):
    spec, result, seen, _ = made
    plan, alone = prepare(spec).plan, prepare(replace(spec, more_sizes=())).plan
    assert [size.name for size in plan.sizes] == [SMALL, LARGE]
    assert result.size_bytes <= plan.output_bytes == sum(size.output_bytes for size in plan.sizes)
    assert alone.seconds < plan.seconds <= alone.seconds + plan.sizes[0].seconds
    fractions = [progress.fraction for progress in seen]
    assert (fractions, fractions[-1]) == (sorted(fractions), pytest.approx(1))
    blocks = [(each.size, each.done) for each in seen if each.stage == "Quantizing" and each.unit == "blocks"]
    assert blocks == [(size, done) for size in (SMALL, LARGE) for done in range(3)]


def test_a_stopped_job_keeps_its_finished_sizes_and_blocks(made, tmp_path):
    spec, whole, uninterrupted, _ = made

    def is_the_place(progress):
        return (progress.stage, progress.size, progress.done) == ("Quantizing", LARGE, 1)

    def stop(progress):
        if is_the_place(progress):
            raise Stop

    with pytest.raises(Stop):
        run_spec(spec, tmp_path, stop)
    with pytest.raises(QuantUIError, match=f"begun for {SMALL}, {LARGE}. Give the same sizes"):
        run_spec(replace(spec, more_sizes=()), tmp_path)
    seen, reordered = [], replace(spec, recipe=spec.recipes[1], more_sizes=(310_000,))
    assert run_spec(reordered, tmp_path, seen.append).resumed_blocks == 3
    assert contents(tmp_path) == contents(whole.output)
    assert seen[0].fraction == pytest.approx(next(filter(is_the_place, uninterrupted)).fraction)


@pytest.mark.slow
def test_a_power_cut_at_any_step_ends_with_the_same_sizes(made, tmp_path):
    spec, whole = replace(made[0], report=False), tmp_path / "whole"
    with power_cuts(whole, tmp_path) as copies:
        run_spec(spec, whole)
    for copy in copies[::3]:
        if (copy / "quantui.json").exists():
            shutil.rmtree(copy / PARTIAL, ignore_errors=True)
        else:
            run_spec(spec, copy)
        assert contents(copy) == contents(whole)


def test_the_card_gives_what_the_gguf_package_finds_in_each_file(made):
    result = made[1]
    card = (result.output / "README.md").read_text()
    rows = {cells[0]: cells[1:] for line in card.splitlines() if (cells := [c.strip() for c in line.split("|")[1:-1]])}
    for column, size in enumerate(result.sizes):
        path = result.output / size.files[0]
        tensors, types = gguf.GGUFReader(path).tensors, Counter()
        for tensor in tensors:
            types[tensor.tensor_type.name] += tensor.n_bytes
        bits, report = 8 * types.total() / sum(tensor.n_elements for tensor in tensors), size.report
        assert path.stat().st_size <= size.choice
        assert rows[path.name] == [f"{path.stat().st_size:,}", f"{bits:.2f}", f"{report.kl:.4f}", f"{report.top1:.1%}"]
        assert {kind: rows[kind][column] for kind in types} == {k: f"{n / types.total():.1%}" for k, n in types.items()}
    assert f"]({PLOT_FILE})" in card
    assert "groups of" not in card


def test_the_plot_has_kl_on_a_log_scale_and_no_label_covers_another(made):
    record = read_record(made[1].output)
    size, marks = record.sizes[0], {"Q2_K": (1, 1.0), "IQ3_M": (2, 0.1), "Q3_K_M": (2, 0.1), "Q8_0": (3, 0.01)}
    sizes = [
        replace(size, choice=name, size_bytes=gigabytes * 10**9, report=replace(size.report, kl=kl))
        for name, (gigabytes, kl) in marks.items()
    ]
    plot = ElementTree.fromstring(plot_file(replace(record, sizes=tuple(sizes))))
    dots = [(float(dot.get("cx")), float(dot.get("cy"))) for dot in plot.iter(f"{SVG}circle")]
    texts = {text.text: (float(text.get("x")), float(text.get("y"))) for text in plot.iter(f"{SVG}text")}
    assert math.dist(dots[0], dots[1]) == pytest.approx(math.dist(dots[1], dots[3]), abs=0.2)
    assert dots[1] == pytest.approx((texts["2.0 GB"][0], texts["0.1"][1] - 4), abs=0.2)
    for (x, y), (other_x, other_y) in combinations(map(texts.get, marks), 2):
        assert abs(x - other_x) > 50 or abs(y - other_y) > 14


def test_they_are_published_as_one_repository_and_a_deleted_size_leaves_it(uploads, folder):
    publish(folder, "ada/sizes")
    files = uploads.repositories["ada/sizes"].files
    assert {name: files[name] for name in contents(folder)} == contents(folder)
    assert not [name for name, content in files.items() if b"diary" in content]
    small, large = read_record(folder).sizes
    assert large.report.text.endswith("diary.txt")

    (folder / small.files[0]).unlink()
    publish(folder, "ada/sizes")
    assert not {small.files[0], f"Modelfile.{SMALL}", PLOT_FILE} & files.keys()
    assert [name in files["README.md"].decode() for name in (SMALL, LARGE, PLOT_FILE)] == [False, True, False]


@pytest.mark.parametrize("change", [{"files": ["../other.gguf"]}, {"files": []}, {"choice": "<b>"}])
def test_a_record_names_only_real_sizes_and_files_beside_it(folder, change):
    stored = json.loads((folder / "quantui.json").read_text())
    stored["sizes"][0] |= change
    (folder / "quantui.json").write_text(json.dumps(stored))
    with pytest.raises(QuantUIError, match="is damaged"):
        read_record(folder)


def test_a_size_target_of_version_5_is_named_as_the_mix_that_it_is(folder):
    stored = json.loads((folder / "quantui.json").read_text())
    stored = {key: value for key, value in stored.items() if key not in ("types", "parameters", "sizes")}
    del stored["recipe"]["gguf_type"]
    scheme = {"bits": 5, "group_size": 32, "symmetric": True}
    (folder / "quantui.json").write_text(json.dumps(stored | {"version": 5, "scheme": scheme}))
    record = read_record(folder)
    assert (record.scheme.bits, record.sizes, record.weights) == (5, (), "a GGUF type for each tensor, to fill 310 kB")


def test_the_list_has_one_result_and_each_size_can_be_picked(folder):
    result = add_result(folder)
    small, large = (folder / size.files[0] for size in result.record.sizes)
    assert [each.name for each in list_results()] == ["both"]
    assert listed_path(f"both:{SMALL.upper()}") == small
    assert list(Results(None).offers()) == [f"both:{LARGE}", f"both:{SMALL}"]
    assert Results(None).find(f"both:{LARGE}").options.model == str(large)
    answers = pair_up({0: ChatModel(f"both:{SMALL}"), 1: ChatModel(result.source)}, Caller("local"))
    assert (answers[0].model.model, answers[1].original) == (str(small), True)
    for wrong in (lambda: listed_path("both:Q9"), lambda: pair_up({0: ChatModel("both")}, Caller("local"))):
        with pytest.raises(QuantUIError, match=f"both:{SMALL}"):
            wrong()
    for name in ("", "both", f"both:{SMALL}"):
        page = draw(ModelsState(name), [result], [], Caller("local"))
        assert f'data-go="chat" value="both:{SMALL}"' in page
        assert not re.search(r"groups of|\d-bit", page)


@pytest.mark.parametrize("at_home", [False, True])
def test_what_is_measured_later_belongs_to_one_size(folder, scratch_home, at_home):
    result = add_result(shutil.copytree(folder, scratch_home / "models" / "both") if at_home else folder)
    record, (small, large) = result.record, result.sizes
    again = replace(small.report, kl=0.7531, text="built-in held-out text")
    note_result(small.name, "local", speed=Speed(5.0, "cpu"))
    note_result(small.name, "local", score=Score(record.source, None, 1, again, record.source_digest))
    found = [(each.report, each.listing.speed) for each in find_result("both").sizes]
    assert found == [(again, Speed(5.0, "cpu")), (large.report, None)]
    assert ("0.7531" in (result.folder / "README.md").read_text()) == at_home
    with pytest.raises(QuantUIError, match="only one size"):
        delete_result(small.name)


def test_one_size_or_all_can_be_downloaded(folder):
    small, large = (size.files[0] for size in add_result(folder).record.sizes)
    app = App(routes=list(router.routes))
    app.state.visitors = Visitors(None)

    def download(name):
        return TestClient(app).get(f"/download/result/{name}").content

    def names(name):
        return {each.rpartition("/")[2] for each in zipfile.ZipFile(io.BytesIO(download(name))).namelist()}

    assert download(f"both:{LARGE}?gguf=1") == (folder / large).read_bytes()
    assert names("both") == {path.name for path in folder.iterdir()}
    assert names("both") - names(f"both:{LARGE}") == {small, f"Modelfile.{SMALL}", PLOT_FILE}


def test_one_size_is_scored_and_converted_as_a_result_of_its_own(made, tmp_path):
    spec, result, _, _ = made
    size = result.sizes[0]
    path = result.output / size.files[0]
    assert quantui.evaluate(path, text=spec.report_text, windows=8).kl == pytest.approx(size.report.kl)
    quantui.convert(path, tmp_path, format="float")
    record, card = read_record(tmp_path), (tmp_path / "README.md").read_text()
    assert (record.sizes, record.report, record.label) == ((), size.report, "mixed GGUF types")
    assert not [words for words in (LARGE, PLOT_FILE, "## Types") if words in card]
