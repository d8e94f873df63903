import json
import threading

import openpyxl
import pytest

from quantui.core.errors import QuantUIError
from quantui.jobs.caller import Limits
from quantui.jobs.prompts import read_prompts, read_prompts_in_child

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
        ("a.jsonl", '{"prompt": "a"}\n{"other": "b"}', "line 2, has no column 'prompt'"),
    ],
)
def test_an_unusable_file_is_refused_with_its_cause(tmp_path, name, text, cause):
    with pytest.raises(QuantUIError, match=cause):
        read_prompts(saved(tmp_path, name, text))


@pytest.mark.parametrize(("name", "cause"), [("a.txt", "^a.txt holds more than 20 prompts"), ("a.pdf", "Save it as")])
def test_an_upload_is_held_to_the_limits_and_named_without_its_folder(tmp_path, name, cause):
    with pytest.raises(QuantUIError, match=cause):
        read_prompts_in_child(saved(tmp_path, name, "Hello\n" * 21), "", Limits())


def asked(found):
    return [conversation[-1]["content"] for conversation in found.conversations]


@pytest.mark.parametrize(
    ("text", "header"),
    [
        ("为什么天空是蓝色的\n请写一首关于秋天的诗，四句。\n", 0),
        ("你好\n为什么天空是蓝色的？\n", 0),
        ("Hello\nWhy is the sky blue?\n", 0),
        ("Summarize this text\nWhy, then, is the sky blue?\n", 0),
        ("prompt\n你好,请问\n谢谢,再见\n", 1),
        ("Prompt\n你好,请问\n谢谢,再见\n", 1),
        ("What is love?\nNext Question\nTell a joke\n", 0),
        ("标题\n为什么天空是蓝色的？\n", 1),
        ("问题\n为什么天空是蓝色的？\n", 1),
        ("Review Text\nWhy, then, is the sky blue?\n", 1),
    ],
)
def test_a_first_row_is_a_prompt_unless_it_names_the_column(tmp_path, text, header):
    assert asked(read_prompts(saved(tmp_path, "a.csv", text))) == text.splitlines()[header:]


@pytest.mark.parametrize(
    "prompts",
    [
        ['"Hello," she said. Go on.', "Next."],
        ['"Never closed', "Between.", 'A nail of 5"'],
        ['"Quoted whole"', '"Half" quoted', 'A 5" nail'],
    ],
)
@pytest.mark.parametrize("row", ["{1}", "{0}\t{1}", "{1}\t{0}"])
def test_a_quote_mark_in_a_tsv_is_text(tmp_path, prompts, row):
    if row == "{1}" and "Between." in prompts:
        prompts = prompts[:2]  # In one column, the three lines are also one well-quoted cell.
    lines = [row.format("id", "prompt"), *(row.format(*each) for each in enumerate(prompts))]
    assert asked(read_prompts(saved(tmp_path, "a.tsv", "\n".join(lines)))) == prompts


def test_a_rows_system_history_input_and_context_reach_the_model_and_the_rest_is_named(tmp_path):
    text = (
        "id,system,history,prompt,input,context,expected\n"
        """7,Be brief.,"[['Hi', 'Hello']]",Translate.,Bonjour,It is French.,Hello\n"""
        "\n8,,,,,,None\n9,,,Why?,,,\n,,,,,,\n"
    )
    found = read_prompts(saved(tmp_path, "a.csv", text))
    assert [(turn["role"], turn["content"]) for turn in found.conversations[0]] == [
        ("system", "Be brief."),
        ("user", "Hi"),
        ("assistant", "Hello"),
        ("user", "Translate.\n\nBonjour\n\nIt is French."),
    ]
    assert (found.column, found.unused) == ("prompt", ["id", "expected"])
    assert [(row.cells.get("id"), bool(row.conversation)) for row in found.rows] == [
        ("7", True),
        (None, False),
        ("8", False),
        ("9", True),
    ]


def test_a_system_prompt_beside_a_list_is_every_prompts(tmp_path):
    found = read_prompts(saved(tmp_path, "a.json", json.dumps({"system": "Be brief.", "prompts": PROMPTS})))
    assert [[turn["content"] for turn in each] for each in found.conversations] == [["Be brief.", x] for x in PROMPTS]


@pytest.mark.parametrize("row", ["q{0},{1}", "{1},fun"])
def test_a_first_row_with_an_id_or_a_label_like_the_others_is_a_prompt(tmp_path, row):
    prompts = ["Write a poem", "Explain gravity to a child", "Tell a joke about cats"]
    text = "\n".join(row.format(*each) for each in enumerate(prompts))
    assert asked(read_prompts(saved(tmp_path, "a.csv", text))) == prompts


HELLO = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    "row",
    [
        {"custom_id": "request-1", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": HELLO}},
        {"input": {"messages": HELLO}, "preferred_output": [{"role": "assistant", "content": "Hello"}]},
        {"system": [{"type": "text", "text": "Be brief."}], "messages": HELLO[1:]},
        {"system": "Be brief.", "chat": [{"sender": "human", "text": "Hi"}, {"sender": "assistant", "text": "Hello"}]},
        {"system": "Be brief.", "contents": [{"role": "user", "parts": [{"text": "Hi"}]}]},
    ],
)
def test_other_programs_requests_give_their_conversation(tmp_path, row):
    assert read_prompts(saved(tmp_path, "a.jsonl", f"{json.dumps(row)}\n" * 2)).conversations == [HELLO] * 2


@pytest.mark.parametrize("context", ["Short.", "A long passage about the sky. " * 9])
def test_squad_gives_each_question_with_its_context(tmp_path, context):
    questions = [{"id": "a", "question": each, "answers": [{"text": "Blue"}]} for each in PROMPTS]
    squad = {"version": "1.1", "data": [{"title": "Sky", "paragraphs": [{"context": context, "qas": questions}]}]}
    found = read_prompts(saved(tmp_path, "a.json", json.dumps(squad)))
    assert asked(found) == [f"{each}\n\n{context.strip()}" for each in PROMPTS]


def test_a_public_app_takes_a_workbook_only_if_it_unpacks_within_the_limit(tmp_path):
    book = openpyxl.Workbook()
    for cell in ("prompt", *PROMPTS):
        book.active.append([cell])
    book.save(path := tmp_path / "a.xlsx")
    assert asked(read_prompts(path)) == PROMPTS
    with pytest.raises(QuantUIError, match=r"^a.xlsx unpacks to"):
        read_prompts_in_child(path, "", Limits(upload_bytes=path.stat().st_size))


def test_reading_can_be_stopped(tmp_path):
    (stop := threading.Event()).set()
    with pytest.raises(QuantUIError, match="was stopped"):
        read_prompts_in_child(saved(tmp_path, "a.txt", "Hello"), "", None, stop)
