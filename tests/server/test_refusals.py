"""A bad schema, tool list or picture is refused on every route, before any model loads."""

import base64
import io
import json
import socket

import pytest
from PIL import Image

from quantui.core import pictures
from quantui.engine.constraint import MAX_CHARACTERS
from quantui.engine.pool import ModelPool
from quantui.engine.tools import MAX_TOOL_CHARACTERS, MAX_TOOLS
from quantui.server import reading
from tests.server.agent import QUESTION
from tests.server.test_server import send

PATHS = {
    "chat": ("/v1/chat/completions", "/tokenize"),
    "responses": ("/v1/responses", "/v1/responses/input_tokens"),
    "messages": ("/v1/messages", "/v1/messages/count_tokens"),
    "completions": ("/v1/completions",),
}
MESSAGES = {"messages": [QUESTION]}


@pytest.fixture(scope="module")
def client(serving, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, serving(tmp_path_factory.mktemp("none")) as client:
        patch.delattr(ModelPool, "use")  # Which would then be a 500.
        yield client


def refused(client, bodies, words, status=400):
    for dialect, body in bodies.items():
        for path in PATHS[dialect]:
            response = (connection := send(client, body | {"stream": True}, path=path)).getresponse()
            error = json.loads(response.read())
            connection.close()
            assert (path, response.status) == (path, status) and words in error["error"]["message"]
            assert ("type" in error) == (dialect == "messages")


def with_schema(schema):
    flat = {"type": "json_schema", "name": "a", "schema": schema}
    nested = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}
    return {
        "chat": MESSAGES | nested,
        "completions": {"prompt": "Hi"} | nested,
        "responses": {"input": "Hi", "text": {"format": flat}},
        "messages": MESSAGES | {"output_config": {"format": flat}},
    }


def with_tools(functions):
    blocks = [{key.replace("parameters", "input_schema"): value for key, value in each.items()} for each in functions]
    return {
        "chat": MESSAGES | {"tools": [{"type": "function", "function": each} for each in functions]},
        "responses": {"input": "Hi", "tools": [{"type": "function"} | each for each in functions]},
        "messages": MESSAGES | {"tools": blocks},
    }


def with_pictures(urls):
    def turns(part):
        return [{"role": "user", "content": list(map(part, urls))}]

    def source(url):
        inline = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        return inline if url.startswith("data:") else {"type": "url", "url": url}

    return {
        "chat": {"messages": turns(lambda url: {"type": "image_url", "image_url": {"url": url}})},
        "responses": {"input": turns(lambda url: {"type": "input_image", "image_url": url})},
        "messages": {"messages": turns(lambda url: {"type": "image", "source": source(url)})},
    }


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def png(size=(8, 8), colour=0, mode="1"):
    file = io.BytesIO()
    Image.new(mode, size, colour).save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "text"}, "cannot be enforced"),
        ({"$ref": "#/$defs/missing"}, "cannot be enforced"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "cannot be enforced"),
        ([], "Give an object"),
        ({"description": "x" * MAX_CHARACTERS}, "over 200,000 characters"),
    ],
)
def test_a_bad_schema(client, schema, words):
    refused(client, with_schema(schema), words)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"guided_regex": "("}, "regex cannot be enforced"),
        ({"grammar": "root ::= other"}, "grammar cannot be"),
        ({"guided_choice": [1]}, "one or more strings"),
        ({"guided_json": "{"}, "not JSON"),
        ({"format": "yaml"}, 'Give "json"'),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}, "no schema"),
        ({"response_format": "json"}, "json_object or json_schema"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "both regex and choice"),
        ({"regex": "a", "format": "json"}, "both regex and format"),
    ],
)
def test_another_bad_constraint(client, fields, words):
    refused(client, {"chat": MESSAGES | fields, "completions": {"prompt": "Hi"} | fields}, words)


TOOL = {"name": "f", "parameters": {"type": "object"}}


@pytest.mark.parametrize(
    ("functions", "words"),
    [
        ([TOOL, TOOL], "Two tools are named f"),
        ([TOOL | {"name": "two words"}], "cannot be named"),
        ([TOOL | {"description": 5}], "not text"),
        ([TOOL | {"parameters": {"type": "string"}}], "not an object's schema"),
        ([TOOL | {"parameters": {"properties": {"a": {"type": "text"}}}}], "no JSON schema"),
        ([TOOL | {"parameters": {"properties": {"a": {"$ref": "#/b"}}}, "strict": True}], "cannot be enforced"),
        ([TOOL | {"name": f"f{number}"} for number in range(MAX_TOOLS + 1)], "over 128 tools"),
        ([TOOL | {"description": "x" * MAX_TOOL_CHARACTERS}], "over 500,000 characters"),
    ],
)
def test_a_bad_tool_list(client, functions, words):
    refused(client, with_tools(functions), words)


@pytest.mark.parametrize(
    ("urls", "words"),
    [
        (["data:image/png;base64,!!"], "not valid base64"),
        ([data_url(png()), data_url(b"%PDF-1.7")], "Picture 2 is not a PNG"),
        ([data_url(png((300, 300))[:-30])], "cut short"),
        ([data_url(png((8001, 8000)))], "limit is 64 million"),
        ([data_url(png())] * (pictures.MAX_PICTURES + 1), "takes 32"),
    ],
)
def test_a_bad_picture(client, urls, words):
    refused(client, with_pictures(urls), words)


def test_a_picture_is_never_fetched_or_read_from_the_disk(client, tmp_path):
    (file := tmp_path / "a.png").write_bytes(png())
    with socket.create_server(("127.0.0.1", 0)) as host:
        for url in (f"http://127.0.0.1:{host.getsockname()[1]}/a.png", file.as_uri(), str(file)):
            refused(client, with_pictures([url]), "Send the picture itself")
        host.setblocking(False)
        with pytest.raises(BlockingIOError):
            host.accept()


def test_a_body_may_be_long_for_its_pictures_and_for_nothing_else(client, monkeypatch):
    monkeypatch.setattr(reading, "MAX_TEXT_BYTES", 10_000)
    monkeypatch.setattr(pictures, "MAX_BYTES", 20_000)
    large = with_pictures([data_url(bytes(20_001))] * 2)
    refused(client, large, "over the limit of")
    refused(client, {name: body | {"user": [0] * 4000} for name, body in large.items()}, "pictures aside", 413)
    words = {"messages": [{"role": "user", "content": ";base64," + "word " * 3000}]}
    refused(client, {"chat": words}, "pictures aside", 413)
    refused(client, with_pictures([data_url(bytes(240_000))] * 2), "queue is full", 429)


def test_a_field_of_another_route_is_not_ignored(client):
    refused(client, {"chat": MESSAGES | {"text": {"format": {"type": "json_object"}}}}, "does not support text")
    tools = {"tools": [{"name": "a", "input_schema": {"type": "object"}}], "parallel_tool_calls": False}
    refused(client, {"messages": MESSAGES | tools | {"max_tokens": 5}}, "does not support parallel_tool_calls")
