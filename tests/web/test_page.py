import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from quantui.engine.pool import ModelPool
from quantui.formats.destination import COMMIT_FILE, PARTIAL, DamagedWorkError
from quantui.hardware.cpu import Feature
from quantui.hardware.gpu import Gpu
from quantui.hardware.machine import probe_machine
from quantui.jobs.caller import Caller, Limits
from quantui.jobs.preview import Preview
from quantui.jobs.review import Draft, review
from quantui.jobs.store import LOCAL_OWNER, State, add_job, save_job
from quantui.methods.recipe import Recipe
from quantui.planning.breakdown import MemoryUse
from quantui.planning.job_spec import JobSpec
from quantui.planning.suggestions import Offer, Offers
from quantui.sources.source import inspect_source
from quantui.web.jobs_tab import BoardState, board_of
from quantui.web.page import build_page
from quantui.web.parts import notice, render
from quantui.web.uploads import upload_again

MARKUP = '"><img src=x>'
LOCAL = Caller(LOCAL_OWNER)


@pytest.fixture
def checked(tiny_model):
    return review(Draft(JobSpec(str(tiny_model()), Recipe())), inspect_source(tiny_model()))


def test_no_handler_is_an_api_and_nothing_is_reported_to_gradio():
    page = build_page(ModelPool(), None)
    assert {handler.api_visibility for handler in page.fns.values()} == {"private"}
    assert not page.analytics_enabled


def test_names_logs_and_errors_stay_text(checked):
    job = replace(add_job(JobSpec(MARKUP, Recipe(calibration=(MARKUP,)))), state=State.FAILED, error=MARKUP)
    save_job(job)
    job.log.write_text(MARKUP)
    checked = replace(checked, command=MARKUP, plan=replace(checked.plan, model=MARKUP, problems=[MARKUP]))
    for html in (
        board_of(LOCAL, BoardState()),
        *(render(name, review=checked, shown=str, public=True) for name in ("fit", "advice", "plan")),
        render("offers", offers=Offers(MARKUP, [Offer(MARKUP)]), browse=True, problem=MARKUP),
        render("preview", preview=Preview([], [MARKUP], [MARKUP]), problem=MARKUP, busy=False, shown=str),
        notice(ValueError(MARKUP)),
    ):
        assert "&lt;img" in html
        assert "<img" not in html


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Cannot read /srv/app/data/a.txt: no.", "Cannot read a.txt: no."),
        ('File "/usr/lib/python3/x.py", line 3', 'File "x.py", line 3'),
        (r"See C:\Users\ada\a.txt", "See a.txt"),
        ("At https://huggingface.co/owner/model, 3 of 4/5 tokens/s", None),
    ],
)
def test_a_public_app_shows_no_folders(text, shown):
    assert Caller("ada", limits=Limits()).shown(text) == (shown or text)
    assert LOCAL.shown(text) == text


@pytest.mark.parametrize("words", ["Big Card", "30.0 GB of VRAM is free", "amx blocked by the system"])
def test_a_gpu_and_a_forbidden_instruction_set_are_shown(words):
    machine = probe_machine()
    cpu = replace(machine.cpu, features={"amx": Feature(present=True, permitted=False)})
    machine = replace(machine, cpu=cpu, gpus=[Gpu(0, "Big Card", 40 * 10**9, 30 * 10**9)])
    assert words in render("machine", machine=machine, names={})


def test_a_bar_that_overflows_marks_where_the_memory_ends(checked):
    assert "stacked over" not in render("fit", review=checked)
    chatting = [MemoryUse("VRAM on cuda:0", {"Weights": 300, "KV cache": 100}, available=100)]
    html = render("fit", review=replace(checked, breakdown=replace(checked.breakdown, chatting=chatting)))
    assert 'stacked over" style="--limit: 25.0%' in html
    assert 'class="weights" style="width: 75.0%' in html


@pytest.mark.parametrize("target", [None, 113_000_000])
def test_a_target_size_replaces_the_width_and_makes_plain_rounding_calibrate(target):
    add_job(JobSpec("model", Recipe(method="rtn", target_size=target)))
    html = board_of(LOCAL, BoardState())
    assert ("mixed widths, 113 MB" in html) == ("tokens of built-in text" in html) == bool(target)
    assert ("4-bit" in html) == (not target)


def test_a_queued_job_counts_other_visitors_jobs_without_naming_them():
    add_job(JobSpec("theirs", Recipe()), owner="bob")
    add_job(JobSpec("mine", Recipe()), owner="ada")
    html = board_of(Caller("ada", limits=Limits()), BoardState())
    assert "Waiting behind 1 other job." in html
    assert "theirs" not in html


def test_the_web_process_imports_neither_torch_nor_transformers(tiny_model):
    script = """
import sys
import quantui.cli.main, quantui.web.server
from quantui.engine.pool import ModelPool
from quantui.web.page import build_page
from quantui.web.hardware_tab import capacities, list_backends, measure_speed, probe_machine
from quantui.web.quantize_tab import Caller, Draft, JobSpec, Recipe, admit_source, review, submit
spec = JobSpec(sys.argv[1], Recipe())
build_page(ModelPool(), None), list_backends(), probe_machine(), capacities(10**10, [], measure_speed())
review(Draft(spec), admit_source(spec.model, None)), submit(spec, Caller(), 512)
print(sorted({"torch", "transformers"} & sys.modules.keys()))
"""
    command = [sys.executable, "-c", script, tiny_model()]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).strip() == "[]"


def test_a_jobs_settings_replace_the_wizards_only_after_a_question():
    save_job(job := replace(add_job(JobSpec("model", Recipe())), state=State.FAILED))
    assert 'data-go="quantize"' not in board_of(LOCAL, BoardState(job.id))
    assert f'data-go="quantize" data-job="{job.id}"' in board_of(LOCAL, BoardState(job.id, "ask-change"))


def test_a_jobs_upload_is_copied_once(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
    files = [tmp_path / job / "rows.txt" for job in "ab"]
    for file in files:
        file.parent.mkdir()
        file.write_text(file.parent.name)
    copies = {upload_again(file) for file in files * 2}
    assert sorted(Path(copy).read_text() for copy in copies) == ["a", "b"]


@pytest.mark.parametrize("committed", [True, False])
def test_start_over_is_advised_only_where_it_is_offered(monkeypatch, committed):
    monkeypatch.setenv("QUANTUI_FRONT_END", "page")
    save_job(job := replace(add_job(JobSpec("model", Recipe())), state=State.FAILED))
    (job.output / PARTIAL).mkdir(parents=True)
    if committed:
        (job.output / PARTIAL / COMMIT_FILE).touch()
    advice = str(DamagedWorkError(job.output / PARTIAL / "shard"))
    assert ["Start over" in text for text in (advice, board_of(LOCAL, BoardState()))] == [committed] * 2
