import io
import json
import subprocess
import sys

import pytest

from quantui.cli.main import main
from quantui.jobs.results import list_results


def answer(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_every_command_prints_one_json_object_with_its_promised_keys(capsys, tiny_model, tmp_path):
    source = tiny_model()
    probe = answer(capsys, "probe")
    assert probe.keys() >= {"cpu", "memory", "gpus", "backends"}
    assert {"name": "torch", "available": True, "reason": "", "note": ""} in probe["backends"]
    assert all(backend["available"] or backend["reason"] for backend in probe["backends"])

    options = ["--method", "AWQ", "--bits", 8, "--group-size", 32, "--asymmetric", "--samples", 2, "--length", 64]
    plan = answer(capsys, "plan", source, *options, "--context", 128)
    assert plan.keys() >= {"quantize_peak_bytes", "chat_peak_bytes", "output_bytes", "seconds"}
    assert (plan["fits"], plan["problems"], plan["context"]) == (True, [], 128)
    assert plan["scheme"] == {"bits": 8, "group_size": 32, "symmetric": False}

    job = answer(capsys, "quantize", source, "-o", tmp_path, *options, "--threads", 1)
    assert (job["output"], job["calibration_tokens"]) == (str(tmp_path.resolve()), 128)
    assert (job["seconds"] > 0, job["resumed_blocks"]) == (True, 0)
    assert [(each["output"], each["state"]) for each in answer(capsys, "jobs")["jobs"]] == [(job["output"], "finished")]
    scores = answer(capsys, "eval", tmp_path, "--source", source, "--windows", 8)
    assert scores.keys() >= {"kl", "top1", "ppl", "source_ppl"}
    assert scores["kl"] == pytest.approx(job["report"]["kl"], rel=0.01)

    converted = answer(capsys, "convert", tmp_path, "-o", tmp_path / "gptq", "--format", "GPTQ")
    assert converted["output"] == str(tmp_path.resolve() / "gptq")

    reply = answer(capsys, "chat", tmp_path, "--prompt", "Hi", "--max-tokens", 5, "--temperature", 0)
    assert (len(reply["tokens"]), reply["finish_reason"]) == (5, "length")
    assert reply.keys() >= {"text", "backend", "tokens_per_second"}
    bench = answer(capsys, "bench", tmp_path, "--prompt-tokens", 8, "--new-tokens", 4, "--backend", "torch")
    assert bench["backend"] == "torch"
    assert min(bench[key] for key in ("prefill_tokens_per_second", "decode_tokens_per_second", "load_seconds")) > 0


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_trusted(capsys, model_copy, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    source = model_copy(config={"model_type": "own", "architectures": ["OwnModel"], "auto_map": classes})
    (source / "own.py").write_text(OWN_CODE)
    job = ["quantize", source, "-o", tmp_path / "result", "--method", "rtn", "--no-report"]
    assert main(list(map(str, job))) == 1
    assert "--trust-remote-code" in capsys.readouterr().err
    assert not (tmp_path / "modules").exists()

    result = answer(capsys, *job, "--trust-remote-code")["output"]
    assert answer(capsys, "eval", result, "--windows", 1, "--length", 32, "--trust-remote-code")["kl"] > 0
    assert answer(capsys, "convert", result, "-o", tmp_path / "gptq", "--format", "gptq", "--trust-remote-code")
    assert answer(capsys, "chat", result, "--prompt", "Hi", "--max-tokens", 2, "--trust-remote-code")["tokens"]


def test_people_get_words_on_stdout_and_progress_on_stderr(capsys, tiny_model, tmp_path):
    for arguments, words in [
        (["probe"], "Backend torch       available"),
        (["plan", tiny_model()], "It fits"),
        (["bench", tiny_model(), "--prompt-tokens", 4, "--new-tokens", 2], "tokens/s"),
        (["quantize", tiny_model(), "-o", tmp_path, "--method", "rtn"], "Top-1 agreement"),
    ]:
        assert main(list(map(str, arguments))) == 0
        printed = capsys.readouterr()
        assert words in printed.out
    assert "Quantizing: 0 of 2 blocks" in printed.err


def test_a_terminal_gets_progress_bars(capsys, monkeypatch, tiny_model, tmp_path):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert main(["quantize", str(tiny_model()), "-o", str(tmp_path), "--method", "rtn", "--no-report"]) == 0
    assert "━━━" in capsys.readouterr().err


def test_the_commands_take_a_draft_model_and_a_narrow_cache(capsys, tiny_model, tiny_quantized, cheap_guesses):
    chat = ["chat", tiny_model(), "--prompt", "Hi", "--max-tokens", 20, "--temperature", 0]
    plain, drafted = answer(capsys, *chat, "--no-speculation"), answer(capsys, *chat, "--draft", tiny_quantized())
    assert drafted["tokens"] == plain["tokens"]
    assert plain["drafted_tokens"] == 0 < drafted["accepted_tokens"]
    bench = answer(capsys, "bench", tiny_model(), "--prompt-tokens", 8, "--new-tokens", 40, "--draft", tiny_model())
    assert (bench["general_path"], bench["draft"]["drafted_tokens"] > 0) == ("", True)
    assert main([*map(str, chat), "--backend", "torch"]) == 0
    assert "by the general path through transformers. The torch backend" in capsys.readouterr().err
    assert main([*map(str, chat), "--backend", "torch", "--kv-bits", "8"]) == 1
    assert "Use a 16-bit cache" in capsys.readouterr().err
    wide, narrow = (answer(capsys, "plan", tiny_model(), "--kv-bits", bits)["chat_peak_bytes"] for bits in (16, 8))
    assert wide - narrow == pytest.approx(2 * 2 * 2 * 32 * 4096, rel=0.15)


def test_an_interactive_chat_goes_on_after_a_refusal(capsys, monkeypatch, tiny_quantized):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n\n" + "long " * 200 + "\nAgain\nexit\nUnheard\n"))
    assert main(["chat", str(tiny_quantized()), "--max-tokens", "3", "--context", "256", "--seed", "1"]) == 0
    notes = capsys.readouterr().err
    assert notes.count("first token in") == 2
    assert "256" in notes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plan", "--samples", "0"], "from 1 to 16,384"),
        (["plan", "--length", "8192"], "at most 4,096 tokens"),
        (["plan", "--max-memory", "lots"], "such as 900MB"),
        (["plan", "--target-size", "1MB", "--bits", "4"], "one or the other"),
        (["plan", "--format", "awq", "--bits", "8"], "Use 4 bits"),
        (["convert", "-o", "unwritten"], "Use `quantui quantize`"),
        (["plan", "--device", "tpu"], "Choose auto, cpu, cuda"),
        (["plan", "--device", "cuda:99"], "cuda:99 is not available"),
        (["plan", "--report-text", "nope.txt"], "nope.txt"),
        (["plan", "--threads", "0"], "number of threads"),
        (["plan", "--revision", "main"], "has no revisions"),
        (["plan", "--tensor-parallel", "0"], "tensor-parallel size"),
        (["quantize", "-o", "unwritten", "--ray", "two words"], "Ray"),
        (["chat"], "--prompt"),
        (["chat", "--prompt", "Hi", "--temperature", "-1"], "temperature"),
        (["eval", "--windows", "0"], "number of windows"),
    ],
)
def test_a_mistake_gets_its_remedy_and_no_traceback(capsys, tiny_model, arguments, message):
    assert main([*arguments, str(tiny_model()), "--json"]) == 1
    printed = capsys.readouterr()
    assert printed.out == ""
    assert printed.err.startswith("Error: ")
    assert message in printed.err


def test_probing_and_planning_do_not_import_torch(tiny_model):
    code = "import sys, quantui; quantui.probe(); quantui.plan(sys.argv[1]); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, tiny_model()], text=True).strip() == "False"


def test_a_reader_that_has_left_brings_no_traceback():
    command = [sys.executable, "-m", "quantui", "jobs", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_a_console_that_lacks_a_letter_gets_its_code(monkeypatch, tiny_model, tmp_path):
    console = io.TextIOWrapper(io.BytesIO(), encoding="cp1252")
    monkeypatch.setattr(sys, "stdout", console)
    assert main(["quantize", str(tiny_model()), "-o", str(tmp_path / "é模"), "--method", "rtn", "--no-report"]) == 0
    assert main(["jobs"]) == 0
    assert console.buffer.getvalue().decode("cp1252").count("é\\u6a21") == 2


def test_a_terminals_result_is_listed_and_found_under_its_folders_name(capsys, tiny_model, tmp_path):
    answer(capsys, "quantize", tiny_model(), "-o", tmp_path / "smol-4bit", "--method", "rtn", "--no-report")
    assert [result.name for result in list_results()] == ["smol-4bit"]
    assert answer(capsys, "chat", "smol-4bit", "--prompt", "Hi", "--max-tokens", 2, "--temperature", 0)["tokens"]
