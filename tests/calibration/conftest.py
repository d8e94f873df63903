import json

import pytest
from transformers import AutoTokenizer


@pytest.fixture(scope="session")
def tokenizer(smollm):
    return AutoTokenizer.from_pretrained(smollm)


@pytest.fixture
def save(tmp_path):
    """Writes bytes, text, or a list of rows as JSONL, and returns the path as a source."""

    def write(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write
