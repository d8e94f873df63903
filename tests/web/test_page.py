import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from quantui.hardware.cpu import Feature
from quantui.hardware.gpu import Gpu
from quantui.hardware.machine import probe_machine
from quantui.jobs.preflight import review
from quantui.jobs.results import list_results
from quantui.jobs.store import Order, State, add_job, models_folder
from quantui.recipe import Recipe
from quantui.web.page import build_page
from quantui.web.parts import notice, render

MARKUP = '"><img src=x>'


def test_no_handler_is_an_api_and_nothing_is_reported_to_gradio():
    page = build_page()
    assert {handler.api_visibility for handler in page.fns.values()} == {"private"}
    assert not page.analytics_enabled


def test_names_logs_and_errors_stay_text(tiny_quantized):
    job = replace(add_job(Order(MARKUP, Recipe(calibration=(MARKUP,)))), state=State.FAILED, error=MARKUP)
    job.log.write_text(MARKUP)
    shutil.copytree(tiny_quantized(), models_folder() / "result")
    [result] = list_results()
    result = replace(
        result, folder=models_folder() / MARKUP, record=replace(result.record, source=MARKUP, warnings=[MARKUP])
    )
    for html in (
        render("jobs", jobs=[job], job=job, result=None),
        render("models", results=[result], confirming=MARKUP),
        notice(ValueError(MARKUP)),
    ):
        assert "&lt;img" in html
        assert "<img" not in html


@pytest.mark.parametrize("words", ["Big Card", "30.0 GB of VRAM is free", "amx blocked by the system"])
def test_a_gpu_and_a_forbidden_instruction_set_are_shown(words):
    machine = probe_machine()
    cpu = replace(machine.cpu, features={"amx": Feature(present=True, permitted=False)})
    machine = replace(machine, cpu=cpu, gpus=[Gpu(0, "Big Card", 40 * 10**9, 30 * 10**9)])
    assert words in render("machine", machine=machine, names={})


def test_a_plan_that_does_not_fit_shows_its_problems(tiny_model):
    order = Order(str(tiny_model()), Recipe())
    plan = review(order, 512)
    assert "bar over" not in render("plan", plan=plan, order=order)
    html = render("plan", plan=replace(plan, available_ram_bytes=1, problems=["Use fewer samples."]), order=order)
    assert "Use fewer samples." in html
    assert 'class="bar over"' in html


@pytest.mark.parametrize("target", [None, 113_000_000])
def test_a_target_size_replaces_the_width_and_makes_plain_rounding_calibrate(target):
    job = add_job(Order("model", Recipe(method="rtn", target_size=target)))
    html = render("jobs", jobs=[job], job=job, result=None)
    assert ("mixed widths, 113 MB" in html) == ("tokens of built-in text" in html) == bool(target)
    assert ("4-bit" in html) == (not target)


def test_the_web_process_imports_neither_torch_nor_transformers(tiny_model):
    script = """
import sys
import quantui.cli, quantui.web.server
from quantui.web.page import build_page
from quantui.web.hardware_tab import list_backends, probe_machine
from quantui.web.quantize_tab import Order, Recipe, submit
build_page(), list_backends(), probe_machine(), submit(Order(sys.argv[1], Recipe()), 512)
print(sorted({"torch", "transformers"} & sys.modules.keys()))
"""
    command = [sys.executable, "-c", script, tiny_model()]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).strip() == "[]"
