"""lm-eval's tasks on our engine, against its own transformers backend."""

import json
from pathlib import Path

import pytest
import yaml

import quantui
from quantui.cli.compare import in_words
from quantui.cli.main import main
from quantui.core.errors import QuantUIError

pytestmark = pytest.mark.slow

CAPITALS = {"France": "Paris", "Peru": "Lima", "Japan": "Tokyo", "Australia": "Canberra", "Bhutan": "Thimphu"}
KINDS = {
    "last_word": {"output_type": "loglikelihood", "doc_to_target": " {{city}}", "metrics": ["acc", "perplexity"]},
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": list(CAPITALS.values()),
        "doc_to_target": "label",
        "num_fewshot": 2,
        "fewshot_split": "test",
        "metrics": ["acc", "acc_norm"],
    },
    "written": {
        "output_type": "generate_until",
        "doc_to_target": " {{city}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 8},
        "metrics": ["exact_match"],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "{{(country ~ ' ') * 70}}",
        "metrics": ["bits_per_byte"],
    },
}


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    pytest.importorskip("lm_eval")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    rows = (
        {"country": country, "city": city, "label": label} for label, (country, city) in enumerate(CAPITALS.items())
    )
    (data := tmp_path / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    for name, kind in KINDS.items():
        config = common | kind | {"task": name, "doc_to_text": "The capital of {{country}} is"}
        config["metric_list"] = [{"metric": metric} for metric in config.pop("metrics")]
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(config))
    return [str(tmp_path / f"{name}.yaml") for name in KINDS]


def test_every_kind_of_request_scores_as_on_transformers(tasks, smollm):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    found = quantui.compare(smollm, source=smollm, lm_eval=tasks, windows=1, length=16)
    settings = {"pretrained": smollm, "dtype": "float32"}
    manager = TaskManager(include_defaults=False)
    theirs = simple_evaluate("hf", settings, tasks, device="cpu", task_manager=manager, bootstrap_iters=0)["results"]
    wanted = {(name, metric): theirs[name][f"{metric},none"] for name in KINDS for metric in KINDS[name]["metrics"]}
    for model in found.everyone:
        assert {(each.task, each.metric): each.value for each in model.lm_eval} == pytest.approx(wanted, rel=0.01)
    assert 0 < wanted["written", "exact_match"] < 1
    assert "choice, acc: 5 rows are too few to tell" in in_words(found)
    json.dumps(found.as_json(), allow_nan=False)


def test_a_task_that_cannot_run_is_refused(tasks, tiny_quantized, tmp_path):
    (tmp_path / "capitals.jsonl").unlink()
    for name, message in (
        ("arc_eazy", "Try arc_easy"),
        (tmp_path / "gone.yaml", "no task file"),
        (tasks[0], "cannot load"),
    ):
        with pytest.raises(QuantUIError, match=message):
            quantui.compare(tiny_quantized(), lm_eval=[name])


def test_a_group_is_reported_as_one_over_all_its_documents(tasks, tiny_quantized, tmp_path, capsys, monkeypatch):
    from lm_eval.tasks import TaskManager

    members = [yaml.safe_load(Path(tasks[1]).read_text()) | {"task": name} for name in ("one", "two")]
    group = {"group": "both", "task": members, "aggregate_metric_list": [{"metric": "acc", "aggregation": "mean"}]}
    (tmp_path / "group.yaml").write_text(yaml.safe_dump(group))
    listed = TaskManager(include_path=tmp_path, include_defaults=False)
    monkeypatch.setattr("quantui.evaluation.harness.TaskManager", lambda **_: listed)
    options = ["--lm-eval", "both", "--lm-eval-limit", "3", "--windows", "1", "--json"]
    assert main(["compare", str(tiny_quantized()), *options]) == 0
    [metric] = json.loads(capsys.readouterr().out)["models"][0]["lm_eval"]
    assert (metric["task"], metric["metric"], metric["against_original"]["rows"]) == ("both", "acc", 6)
