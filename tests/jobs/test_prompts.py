import json

import pytest

from quantui.errors import QuantUIError
from quantui.jobs.preflight import Limits
from quantui.jobs.prompts import read_prompts, read_prompts_apart

PROMPTS = ["Why, then?", "007", "Café 你好"]
QUOTED = [f'"{prompt}"' for prompt in PROMPTS]


def saved(folder, name, text):
    (folder / name).write_bytes(text.encode())
    return folder / name


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\n".join(PROMPTS)),
        ("a.TXT", "\ufeff" + " \r\n\r\n".join(PROMPTS) + "\r\n"),
        ("a.csv", "id,prompt\n" + "".join(f"1,{prompt}\n" for prompt in QUOTED)),
        ("a.csv", "\ufeffMy prompts;\r\n;\r\nID; Question \r\n" + "".join(f"1;{each}\r\n;\r\n" for each in PROMPTS)),
        ("a.csv", "anything\n" + "\n".join(QUOTED)),
        ("a.tsv", "prompt\tanswer\n" + "".join(f"{prompt}\tno\n" for prompt in PROMPTS)),
        ("a.json", json.dumps(PROMPTS)),
        ("a.json", json.dumps({"prompts": PROMPTS})),
        ("a.jsonl", "\n".join(json.dumps({"instruction": each, "input": "", "output": "no"}) for each in PROMPTS)),
    ],
)
def test_a_file_gives_the_same_prompts_however_it_was_saved(tmp_path, name, text):
    found = read_prompts(saved(tmp_path, name, text))
    assert (found.conversations, found.blank) == ([[{"role": "user", "content": each}] for each in PROMPTS], 0)


def test_a_conversation_loses_only_its_last_answer(tmp_path):
    roles = ("system", "user", "assistant", "user", "assistant")
    messages = [{"role": role, "content": str(number)} for number, role in enumerate(roles)]
    assert read_prompts(saved(tmp_path, "a.jsonl", json.dumps({"messages": messages}))).conversations == [messages[:-1]]


def test_an_instruction_keeps_its_input_and_blank_prompts_are_counted(tmp_path):
    found = read_prompts(saved(tmp_path, "a.csv", "instruction,input\nTranslate.,Bonjour\n,alone\n"))
    assert (found.conversations, found.blank) == ([[{"role": "user", "content": "Translate.\n\nBonjour"}]], 1)


def test_an_ambiguous_table_lists_its_columns_and_takes_the_one_named(tmp_path):
    path = saved(tmp_path, "a.csv", "english,french\nHello,Bonjour\n")
    with pytest.raises(QuantUIError, match="'english', 'french'"):
        read_prompts(path)
    assert read_prompts(path, " French ").conversations == [[{"role": "user", "content": "Bonjour"}]]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", " \n", "no prompts"),
        ("a.jsonl", '{"prompt": 5}', "line 1, holds 5"),
        ("a.jsonl", '{"prompt": "a"}\n{"other": "b"}', "line 2, has no 'prompt'"),
        ("a.csv", "Why is it so?\nHow?\n", "not a row of column names"),
    ],
)
def test_an_unusable_file_is_refused_with_its_cause(tmp_path, name, text, cause):
    with pytest.raises(QuantUIError, match=cause):
        read_prompts(saved(tmp_path, name, text))


@pytest.mark.parametrize(("name", "cause"), [("a.txt", "^a.txt holds more than 20 prompts"), ("a.xlsx", "Save it as")])
def test_an_upload_is_held_to_the_limits_and_named_without_its_folder(tmp_path, name, cause):
    with pytest.raises(QuantUIError, match=cause):
        read_prompts_apart(saved(tmp_path, name, "Hello\n" * 21), "", Limits())
