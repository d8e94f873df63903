import json
import math
import multiprocessing
import re
import shutil
import threading
from dataclasses import replace
from itertools import groupby

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from quantui.backends.footprint import IMPORT_BYTES
from quantui.core.errors import QuantUIError
from quantui.engine.context import AUTO_CONTEXT
from quantui.engine.model import load
from quantui.engine.pool import ModelPool
from quantui.engine.processor import Processor
from quantui.engine.reply import Sampling
from quantui.engine.request import Accepted, CompletionOutput, Paused
from quantui.engine.scheduler import Scheduler
from quantui.engine.worker import ModelOptions, ModelWorker, WorkerMemory
from quantui.jobs import chat_actions
from quantui.jobs.caller import Caller, Limits
from quantui.jobs.chat import MAX_PROMPT_CHARACTERS, ChatOptions, ChatService
from quantui.jobs.chat_runner import replies_by_slice
from quantui.jobs.chat_steering import Steering
from quantui.jobs.chat_store import CONVERSATIONS, ChatStore
from quantui.jobs.conversation import LEAST_TIMED_TOKENS, ChatModel
from quantui.jobs.disagreement import LEVELS
from quantui.jobs.results import list_results
from quantui.jobs.sharing import API_CLIENT
from quantui.jobs.store import LOCAL_OWNER, add_job, models_folder
from quantui.methods.recipe import Recipe
from quantui.planning.job_spec import JobSpec
from quantui.results.record import read_record, write_record
from tests.hub_stand_in import commit_of
from tests.jobs.in_thread import run_children_in_threads
from tests.jobs.waiting import PATIENCE_SECONDS, wait_for
from tests.picture_models import PictureModel, asking, drawn

SHORT = Sampling(max_tokens=8, temperature=0)
ENDLESS = Sampling(max_tokens=100_000, temperature=0)
ADA, BOB = (Caller(name, "", Limits()) for name in ("ada", "bob"))


@pytest.fixture
def service():
    service = ChatService(ModelPool())
    yield service
    for owner in (LOCAL_OWNER, "ada", "bob"):
        service.unload(owner)
    assert workers() == set()


@pytest.fixture
def loads(monkeypatch):
    return run_children_in_threads(monkeypatch)


@pytest.fixture
def talker(tiny_model):
    return ChatModel(str(tiny_model(max_position_embeddings=65_536)), "torch", 65_536)


@pytest.fixture
def pair(tiny_model, tiny_quantized):
    """A result, and its original."""
    shutil.copytree(tiny_quantized(), models_folder() / "result")
    return [ChatModel("result", "torch"), ChatModel(str(tiny_model("llama")), "torch")]


def workers():
    return set(multiprocessing.active_children())


def finished(run):
    assert run.finished.wait(PATIENCE_SECONDS)
    return run.turns


def ask(service, prompt, sides, sampling=SHORT, earlier=(), **setup):
    [turn] = finished(service.ask(earlier, prompt, ChatOptions(sides, sampling=sampling, **setup)))
    return turn


def as_prompts(*texts):
    return [[{"role": "user", "content": text}] for text in texts]


def test_each_side_answers_from_its_own_history_and_loads_once(service, loads, tiny_model, tiny_quantized):
    sides = [ChatModel(str(tiny_quantized()), "torch"), ChatModel(f' "{tiny_model("qwen2")}" ', "torch")]
    first = ask(service, "Hello", sides, system="Be brief.")
    second = ask(service, "More", sides, earlier=[first], system="Be brief.")
    assert len(loads) == 2
    for side, folder in enumerate([tiny_quantized(), tiny_model("qwen2")]):
        texts = {"system": "Be brief.", "user": "Hello", "assistant": first.answers[side].text}
        messages = [{"role": role, "content": text} for role, text in [*texts.items(), ("user", "More")]]
        expected = load(folder, backend="torch").chat(messages, max_tokens=8, temperature=0)
        reply = second.answers[side].reply
        assert (reply.tokens, reply.prompt_tokens) == (expected.tokens, expected.prompt_tokens)


def test_both_replies_grow_together_but_only_one_model_computes_at_a_time(service, loads, pair, monkeypatch):
    step, steps, computing, most = Scheduler.step, [], set(), []

    def noted(self):
        steps.append(self)
        computing.add(self)
        events = step(self)
        most.append(len(computing))
        computing.remove(self)
        return events

    monkeypatch.setattr("quantui.jobs.chat_runner._SLICE_SECONDS", -1)
    monkeypatch.setattr(Scheduler, "step", noted)
    for run in [
        service.ask([], "Hello", ChatOptions(pair, sampling=SHORT, caller=Caller(owner))) for owner in [LOCAL_OWNER] * 2
    ]:
        finished(run)
    assert len(list(groupby(steps))) == len(steps) == 2 * 2 * 8
    assert max(most) == 1


def test_a_speed_leaves_out_the_prompt_and_a_stall():
    def tokens(*seconds):
        return [*(CompletionOutput(0, "x", [], token=5, seconds=each) for each in seconds), Paused()]

    events = [Accepted("torch", 3, SHORT, ""), *tokens(), *tokens(3), *tokens(0.1, 2), *tokens(0.1, 0.2), *tokens(0.1)]
    events[-1] = CompletionOutput(0, "", [], seconds=0.1, finish_reason="stop")
    prefilling, *replies = replies_by_slice(iter(events))
    speeds = [reply.tokens_per_second for reply in replies]
    assert prefilling is None
    assert speeds == pytest.approx([1 / 3, 1 / 1.05, 1 / 0.15, 10])


def test_a_speed_counts_every_pass_that_checked_guesses_and_gives_the_plain_one_apart():
    def token(seconds=0.0, **fields):
        return CompletionOutput(0, "x", [], token=5, seconds=seconds, **fields)

    lucky = [token(0.2, drafted=4), *[token(saved_pass=True)] * 4]
    events = [Accepted("avx2", 3, SHORT, ""), token(3), *[token(0.1)] * 4, *lucky * 2, token(0.2, drafted=4), Paused()]
    [reply] = replies_by_slice(iter(events))
    assert (reply.tokens_per_second, reply.plain_tokens_per_second) == pytest.approx((15, 10))
    assert (reply.accepted_tokens, reply.drafted_tokens) == (8, 12)


def test_a_result_drafts_for_its_original_and_is_counted_in_memory(service, loads, pair, cheap_guesses):
    sampling, turns, needs = replace(SHORT, max_tokens=40), [], []
    for options in ({"speculation": False}, {"draft": "result"}):
        turns.append(ask(service, "Hello", [replace(side, backend="auto", **options) for side in pair], sampling))
        needs.append([each.worker.facts.result().needed_bytes for each in service.cpu.pool._entries])
    plain, drafted = (turn.answers[1] for turn in turns)
    assert drafted.reply.tokens == plain.reply.tokens
    assert plain.reply.drafted_tokens == 0 < drafted.reply.accepted_tokens <= 40 - LEAST_TIMED_TOKENS
    assert drafted.speed == drafted.reply.plain_tokens_per_second
    assert needs[1] == [needs[0][0], sum(needs[0]) - IMPORT_BYTES]

    service.unload(Caller().owner)
    drafted.model = replace(drafted.model, draft="/a/draft/that/was/deleted")
    finished(service.compare([turns[1]], Caller()))
    assert turns[1].disagreement.marks


def test_a_public_app_takes_no_draft_model(service, pair):
    with pytest.raises(QuantUIError, match="runs no draft model"):
        ask(service, "Hello", [ChatModel("owner/model", context=512, draft=pair[1].model)], caller=ADA)


def test_one_seed_serves_both_sides_and_repeats_a_reply(service, loads, pair):
    twins, sampling = [pair[1], replace(pair[1], context=512)], Sampling(max_tokens=12, temperature=1.5)
    first, second = (ask(service, "Hello", twins, sampling) for _ in range(2))
    assert first.same
    assert first.answers[0].reply.tokens != second.answers[0].reply.tokens
    assert ask(service, "Hello", twins, first.sampling).answers[0].reply.tokens == first.answers[0].reply.tokens


@pytest.mark.parametrize("swapped", [False, True])
def test_disagreement_is_the_originals_view_of_the_quantized_reply(service, loads, tiny_model, tiny_quantized, swapped):
    folder = shutil.copytree(tiny_quantized(bits=3), models_folder() / "result")
    sides = [ChatModel("result", "torch"), ChatModel(str(tiny_model("llama")), "torch")]
    turn = ask(service, "Hello", sides[::-1] if swapped else sides, Sampling(max_tokens=40, temperature=0))
    finished(service.compare([turn], Caller()))
    answer, marks = turn.answers[swapped], turn.disagreement.marks
    assert "".join(mark.text for mark in marks) == answer.text

    tokenizer, tokens = AutoTokenizer.from_pretrained(tiny_model("llama")), torch.tensor(answer.reply.tokens)
    prompt = tokenizer.apply_chat_template(answer.messages, add_generation_prompt=True)["input_ids"]
    original = AutoModelForCausalLM.from_pretrained(tiny_model("llama"), dtype=torch.float32)
    with torch.no_grad():
        chances = original(torch.tensor([prompt + tokens.tolist()])).logits[0, len(prompt) - 1 : -1].softmax(-1)
    own = load(folder, backend="torch").logits(prompt + tokens.tolist())[len(prompt) - 1 : -1].softmax(-1)
    for mark, token, theirs, ours in zip(marks, tokens, chances, own, strict=False):
        assert mark.judge_chance == pytest.approx(float(theirs[token]), rel=0.02)
        assert mark.chance == pytest.approx(float(ours[token]), rel=0.02)
        assert mark.level == sum(mark.chance / mark.judge_chance > ratio for ratio in LEVELS)
        if not math.isclose(*theirs.topk(2).values, rel_tol=0.02):
            assert (mark.choice is None) == (theirs.argmax() == token)
    assert {mark.choice is None for mark in marks} == {mark.level > 0 for mark in marks} == {True, False}


@pytest.mark.parametrize("named", ["listed", "unlisted", "linked", "of another tool"])
def test_a_result_on_the_right_is_the_one_judged_however_it_is_named(service, loads, pair, tmp_path, named):
    folder = models_folder() / "result"
    if named == "linked":
        (tmp_path / "link").symlink_to(folder)
        folder = tmp_path / "link"
    elif named != "listed":
        folder = shutil.move(folder, tmp_path / "elsewhere")
    if named == "of another tool":
        (folder / "quantui.json").unlink()
    turn = ask(service, "Hi", [ChatModel(pair[1].model + "/", "torch"), ChatModel(f"{folder}/", "torch")])
    assert turn.judging == (turn.answers[1], turn.answers[0])
    assert turn.answers[0].original == (named != "of another tool")


def test_each_model_samples_by_its_own_defaults_but_a_result_by_its_originals(service, loads, pair, tmp_path):
    result, original = models_folder() / "result", shutil.copytree(pair[1].model, tmp_path / "original")
    write_record(result, replace(read_record(result), source=str(original)))
    own = {"do_sample": True, "max_new_tokens": 3}
    (original / "generation_config.json").write_text(json.dumps(own | {"temperature": 0.3, "top_k": 5}))
    (result / "generation_config.json").write_text(json.dumps(own | {"temperature": 1.5, "repetition_penalty": 1.2}))

    def used(right, **settings):
        turn = ask(service, "Hi", [pair[0], right], Sampling(**settings))
        return [(each.temperature, each.top_k, each.repetition_penalty) for each in turn.used]

    assert used(ChatModel(str(original), "torch")) == [(0.3, 5, 1)]
    assert used(ChatModel(str(original), "torch"), top_k=9) == [(0.3, 9, 1)]
    assert used(pair[1], max_tokens=3) == [(1.5, 50, 1.2), (0.7, 0, 1)]


def test_a_retry_that_is_stopped_is_saved_with_the_reply_before_it(service, loads, talker):
    def saved():
        wait_for(lambda: not chat.busy)
        [turn] = ChatStore("conversations").find(chat.id, Caller()).turns
        return turn

    chat = CONVERSATIONS.new(Caller())
    chat_actions.send(service, chat, "Hi", ChatOptions([talker], sampling=SHORT))
    first = saved()
    chat_actions.retry(service, chat, first.id, ChatOptions([talker], sampling=ENDLESS))
    wait_for(lambda: chat.turns[0].answers[0].text)
    with pytest.raises(QuantUIError, match="still being answered"):
        chat_actions.send(service, chat, "From another window", ChatOptions([talker]))
    chat.stop()
    assert (saved().versions, saved().answers[0].cut) == ([[first]], "stopped")


def test_two_sides_share_the_memory_that_is_free_for_their_contexts(service, loads, tiny_model, monkeypatch):
    def contexts(*sides):
        return [answer.context for answer in ask(service, "Hi", sides).answers.values()]

    left = ChatModel(str(tiny_model(max_position_embeddings=65_536)), context=AUTO_CONTEXT)
    right = replace(left, speculation=False)
    assert contexts(left, right) == [65_536] * 2
    needed = [each.worker.facts.result().needed_bytes for each in service.cpu.pool._entries]
    spare = 20_500 * 2 * 2 * 2 * (2 * 32 + 4) / 0.8  # The keys and values of that many tokens, and a margin.
    monkeypatch.setattr(ModelWorker, "memory", WorkerMemory())
    monkeypatch.setattr("quantui.engine.pool.available_memory", lambda: sum(needed) + spare)
    assert contexts(left, right) == [4096 + 10_240] * 2
    monkeypatch.setattr("quantui.engine.pool.available_memory", lambda: needed[0] + spare)
    assert (contexts(left), len(loads)) == ([4096 + 20_480], 2)


def test_stop_ends_a_batch_whose_file_is_still_being_read(service, talker, tmp_path):
    (tmp_path / "prompts.txt").write_text("Hi")
    batch = chat_actions.start_batch(service, tmp_path / "prompts.txt", "", ChatOptions([talker]))
    batch.stop()
    wait_for(lambda: not batch.busy)
    assert (batch.turns, batch.problem) == ([], "Reading prompts.txt was stopped.")


def test_a_reply_is_drawn_and_judged_with_its_tools_constraint_and_template(service, loads, pair, monkeypatch):
    def noted(processor, request, process=Processor.process):
        processed = process(processor, request)
        prompts.append(processor.tokenizer.decode(processed[1][0].tokens))
        return processed

    prompts, template = [], "{% for each in messages %}Said: {{ each.content }}{% endfor %}"
    monkeypatch.setattr(Processor, "process", noted)
    sides = [replace(side, chat_template=template) for side in pair]
    held = ask(service, "Hi", sides, steering=Steering(kind="regex", constraint="[ab]{5}"))
    assert all(re.fullmatch("[ab]{5}", answer.text) for answer in held.answers.values())
    prompts.clear()
    turn = ask(service, "Hi", sides, steering=Steering(tools='{"name": "weather"}'))
    finished(service.compare([turn], Caller()))
    assert turn.disagreement.marks
    assert prompts == prompts[:1] * 4
    assert re.search("weather.*Said: Hi", prompts[0], re.DOTALL)


def test_a_picture_reaches_the_model_that_can_see_and_its_judge(service, loads, talker, tmp_path):
    def sent(*sides):
        options = ChatOptions(sides, sampling=SHORT, pictures={picture.digest: picture})
        return finished(service.ask([], "What?", options, [picture.digest]))[0]

    seeing, picture = ChatModel(str(PictureModel(tmp_path, "idefics3").folder)), drawn()
    expected = load(seeing.model).chat([asking(picture, "What?")], max_tokens=8, temperature=0)
    left, right = sent(seeing, talker).answers.values()
    assert (left.reply.tokens, left.reply.prompt_tokens) == (expected.tokens, expected.prompt_tokens)
    assert "picture" in right.error
    finished(service.compare([turn := sent(seeing, seeing)], Caller(), {picture.digest: picture}))
    assert {mark.choice for mark in turn.disagreement.marks} == {None}


def test_a_model_never_disagrees_with_itself_however_it_samples(service, loads, pair):
    turn = ask(service, "Hello", [pair[1]] * 2, Sampling(max_tokens=24, temperature=2, seed=1))
    finished(service.compare([turn], Caller()))
    assert {(mark.level, mark.choice) for mark in turn.disagreement.marks} == {(0, None)}


def test_models_that_do_not_fit_together_take_turns_and_a_batch_loads_each_once(service, loads, pair, monkeypatch):
    together = finished(service.ask_each(as_prompts("a", "b", "c"), ChatOptions(pair, sampling=SHORT)))
    service.unload(LOCAL_OWNER)
    loads.clear()
    start, held = ModelWorker.load, []

    def counted(*args):
        start(*args)
        held.append(sum(each.worker.in_memory for each in service.cpu.pool._entries))

    monkeypatch.setattr(ModelWorker, "load", counted)
    monkeypatch.setattr(ModelPool, "free_bytes", lambda *_: 700_000_000)
    apart = finished(service.ask_each(as_prompts("a", "b", "c"), ChatOptions(pair, sampling=SHORT)))
    assert len(loads) == 2
    for turn, expected in zip(apart, together, strict=True):
        assert expected.shortfall is None
        assert turn.shortfall[0] > turn.shortfall[1] == 700_000_000
        assert [each.text for each in turn.answers.values()] == [each.text for each in expected.answers.values()]

    finished(service.compare(apart, Caller()))
    assert all(turn.disagreement.marks for turn in apart)
    assert (len(loads), max(held)) == (3, 1)


def test_the_original_is_loaded_at_the_recorded_commit(service, loads, hub, pair, tiny_model):
    hub.models["maker/base"], hub.revisions["maker/base"] = tiny_model("qwen2"), {"old": tiny_model("llama")}
    folder = models_folder() / "result"
    write_record(folder, replace(read_record(folder), source="maker/base", revision=commit_of("old")))
    beside = ask(service, "Hello", [pair[0], ChatModel("maker/base", "torch")]).answers[1]
    alone = ask(service, "Hello", [ChatModel("maker/base", "torch")]).answers[0]
    for answer, source in ((beside, tiny_model("llama")), (alone, tiny_model("qwen2"))):
        assert answer.reply.tokens == load(source, backend="torch").chat("Hello", max_tokens=8, temperature=0).tokens
    assert (beside.original, alone.original) == (True, False)


def test_a_chat_leaves_its_speed_on_the_result_unless_the_cpu_was_shared(service, loads, pair, monkeypatch):
    def submit_beside_the_api(*args, submit=ModelWorker.submit):
        with service.cpu.pool.use(ModelOptions(str(models_folder())), API_CLIENT):
            return submit(*args)

    sides, sampling = [ChatModel("result")], Sampling(max_tokens=16, temperature=0)
    with service.cpu.untimed.hold(threading.Event()):
        assert ask(service, "Hello", sides, sampling).crowded
    with monkeypatch.context() as patch:
        patch.setattr(ModelWorker, "submit", submit_beside_the_api)
        assert ask(service, "Hello", sides, sampling).crowded
    assert list_results()[0].listing.speed is None
    speed = ask(service, "Hello", sides, sampling).answers[0].reply.tokens_per_second
    assert list_results()[0].listing.speed.tokens_per_second == speed


def test_stop_ends_both_replies_and_the_models_stay_loaded(service, loads, talker):
    sides = [talker, replace(talker, context=60_000)]
    run = service.ask([], "Hello", ChatOptions(sides, sampling=ENDLESS))
    left, right = run.turns[0].answers.values()
    wait_for(lambda: right.text or right.done)
    run.stop.set()
    finished(run)
    assert [(each.error, each.reply.finish_reason) for each in (left, right)] == [("", None)] * 2
    assert ask(service, "Hello", sides).answered


def test_stop_while_loading_ends_the_process(service, talker):
    run = service.ask([], "Hello", ChatOptions([talker], sampling=ENDLESS))
    wait_for(workers)
    run.stop.set()
    assert finished(run)[0].answers[0].reply is None
    assert workers() == set()


def test_a_crash_becomes_a_message_and_the_next_turn_loads_it_again(service, talker):
    run = service.ask([], "Hello", ChatOptions([talker], sampling=ENDLESS))
    wait_for(workers).pop().terminate()
    assert "told to stop" in finished(run)[0].answers[0].error
    assert ask(service, "Hello", [talker]).answered


def test_a_refusal_on_one_side_leaves_the_other_answering(service, loads, talker, tmp_path):
    sides = [ChatModel(str(tmp_path)), replace(talker, context=64)]
    first = ask(service, "word " * 100, sides)
    assert "has no config.json" in first.answers[0].error
    assert "64" in first.answers[1].error
    assert ask(service, "Hi", sides, earlier=[first]).answers[1].text
    assert len(loads) == 1


def test_a_visitor_reaches_no_folder_result_or_private_model_of_another(
    service, loads, hub, tiny_model, tiny_quantized
):
    job = add_job(JobSpec("model", Recipe()), owner="ada")
    shutil.copytree(tiny_quantized(), job.output)
    hub.models["ada/secret"], hub.private["ada/secret"] = tiny_model("llama"), "hf_ada"
    sides = [ChatModel(job.name, "torch"), ChatModel("ada/secret", "torch")]
    assert ask(service, "Hi", sides, caller=replace(ADA, token="hf_ada")).answered
    for name in (job.name, str(job.output), "ada/secret"):
        answer = ask(service, "Hi", [ChatModel(name, "torch")], caller=BOB).answers[0]
        assert answer.error
        assert answer.reply is None
    service.unload("bob")
    assert ask(service, "Hi", sides, caller=replace(ADA, token="hf_ada")).answered
    assert len(loads) == 2


def test_a_public_app_holds_few_unanswered_messages(service, monkeypatch):
    def send(caller):
        return service.ask([], "Hi", ChatOptions([ChatModel("a/b")], caller=caller))

    monkeypatch.setattr("quantui.jobs.chat.PUBLIC_RUNS", 4)
    with service.cpu.timed.hold(threading.Event()):
        runs = [send(caller) for caller in (ADA, ADA, ADA, BOB)]
        for caller, cause in ((ADA, "You have 3"), (BOB, "4 chats are waiting")):
            with pytest.raises(QuantUIError, match=cause):
                send(caller)
        for run in runs:
            run.stop.set()
            finished(run)
        (last := send(ADA)).stop.set()
        finished(last)


def test_a_result_that_is_gone_is_not_taken_for_a_hub_name(service):
    with pytest.raises(QuantUIError, match="deleted"):
        ask(service, "Hi", [ChatModel(add_job(JobSpec("model", Recipe())).name)])


@pytest.mark.parametrize(
    ("prompt", "model", "sampling", "cause"),
    [
        (" \n", ChatModel("m"), SHORT, "empty"),
        ("Hi", ChatModel(" "), SHORT, "No model"),
        ("x" * (MAX_PROMPT_CHARACTERS + 1), ChatModel("m"), SHORT, "too long"),
        ("Hi", ChatModel("m"), ENDLESS, "replies of up to 1,024"),
        ("Hi", ChatModel("m", context=8192), SHORT, "up to 4,096"),
        ("Hi", ChatModel("m", trust_remote_code=True), SHORT, "own code"),
    ],
    ids=["empty", "no model", "too long", "long reply", "long context", "own code"],
)
def test_an_unusable_turn_is_refused_before_any_model_loads(service, prompt, model, sampling, cause):
    with pytest.raises(QuantUIError, match=cause):
        ask(service, prompt, [model], sampling, caller=ADA)
