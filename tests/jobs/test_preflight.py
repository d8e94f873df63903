import time
from dataclasses import replace

import pytest

from quantui.checkpoint.source import inspect_source
from quantui.errors import QuantUIError
from quantui.jobs.preflight import Limits, admit_source, submit, submit_again
from quantui.jobs.results import add_result, list_results
from quantui.jobs.review import Draft, review
from quantui.jobs.store import Order, State, add_job, cancel_job, list_jobs, save_job
from quantui.recipe import Recipe

ORDER = Order("owner/tiny", Recipe(samples=2))
LIMITS = Limits()


@pytest.fixture(autouse=True)
def on_hub(hub, tiny_model):
    hub.models["owner/tiny"] = tiny_model()


def ask(order=ORDER, owner="ada", uploads=(), **limits):
    return submit(order, 512, uploads, owner, "", replace(LIMITS, **limits))


def test_no_folder_is_a_model_under_limits(tiny_model, monkeypatch):
    folder = tiny_model()
    monkeypatch.chdir(folder.parent)
    for name in (str(folder), f' "{folder}" ', folder.name, f"./{folder.name}", f"{folder.name}/.", "~", "/nothing"):
        with pytest.raises(QuantUIError, match="takes only models from the Hub") as refusal:
            admit_source(name, LIMITS)
        assert str(folder.parent) not in str(refusal.value)
    assert admit_source(folder.name, None).folder == folder
    assert admit_source("https://huggingface.co/owner/tiny/tree/main", LIMITS).name == "owner/tiny"


@pytest.mark.parametrize(
    ("changes", "limits", "words"),
    [
        ({}, {"model_bytes": 1000}, "models of up to 1 kB"),
        ({}, {"calibration_tokens": 1000}, "at most 1,000 tokens"),
        ({}, {"job_seconds": 0}, "allows a job 0 s"),
        ({"trust_remote_code": True}, {}, "chooses where and how"),
        ({"ray": "local"}, {}, "chooses where and how"),
        ({"threads": 1}, {}, "chooses where and how"),
        ({"report_text": __file__}, {}, "reads only uploads"),
        ({"recipe": Recipe(calibration=(__file__,))}, {}, "reads only uploads"),
        ({"recipe": Recipe(calibration=("owner/dataset",))}, {}, "reads only uploads"),
    ],
)
def test_an_order_past_a_limit_is_refused(changes, limits, words):
    with pytest.raises(QuantUIError, match=words):
        ask(replace(ORDER, **changes), **limits)
    assert list_jobs(None) == []


def test_an_upload_is_read_only_if_it_is_plain(tmp_path):
    for name in ("rows.jsonl", "rows.gz"):
        (tmp_path / name).write_text('{"a": "One row.", "b": "Another."}\n')
    plain, packed = str(tmp_path / "rows.jsonl"), str(tmp_path / "rows.gz")
    for source, upload in ((packed, packed), (f"{plain},column=/../rows.gz", plain)):
        with pytest.raises(QuantUIError, match="reads only uploads"):
            ask(replace(ORDER, recipe=Recipe(calibration=(source,))), uploads=[upload])
    job = ask(replace(ORDER, recipe=Recipe(calibration=(f"{plain},column=b",))), uploads=[plain])
    assert job.order.recipe.calibration == (f"{job.folder}/upload-1/rows.jsonl,column=b",)


def test_the_queue_is_limited_for_each_visitor_and_for_all():
    first, _ = ask(), ask()
    with pytest.raises(QuantUIError, match="You may have 2 jobs"):
        ask()
    with pytest.raises(QuantUIError, match="queue is full"):
        ask(owner="bob", queue=2)
    cancel_job(first.id, "ada")
    with pytest.raises(QuantUIError, match="You may keep 2"):
        ask(results=2)
    ask(owner="bob", queue=2)
    with pytest.raises(QuantUIError, match="queue is full"):
        submit_again(first.id, "ada", "", replace(LIMITS, queue=2), resume=False)


def test_visitors_old_jobs_go_and_the_operators_stay():
    for owner in ("bob", "local"):
        save_job(replace(add_job(ORDER, owner=owner), state=State.FAILED, created=time.time() - 2 * 86_400))
    ask()
    assert [job.owner for job in list_jobs(None)] == ["ada", "local"]


def test_a_checkpoint_that_a_visitor_added_goes_too(tiny_model):
    for owner in ("bob", "local"):
        add_result(tiny_model(), owner)
    ask()
    assert len(list_results(None)) == 2
    ask(keep_seconds=0)
    assert [result.owner for result in list_results(None)] == ["local"]


def test_a_review_decides_what_is_open_and_names_an_upload_as_the_user_does(tiny_model, tmp_path):
    upload = tmp_path / "my notes.txt"
    upload.write_text("Some notes.")
    order = Order(str(tiny_model()), Recipe(bits=8, calibration=(str(upload),)), "cpu", str(upload))
    checked = review(Draft(order, frozenset({"method"}), uploads=(str(upload),)), inspect_source(order.model))
    assert checked.order.recipe.method == "rtn"
    assert checked.command.endswith(
        "-rtn-8bit --method rtn --bits 8 --calibration 'my notes.txt' --device cpu --report-text 'my notes.txt'"
    )
