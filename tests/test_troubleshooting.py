import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_message_that_the_page_quotes_is_one_that_the_code_gives():
    trees = (ast.parse(path.read_bytes()) for path in (ROOT / "quantui").rglob("*.py"))
    said = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    quoted = re.findall(r'"([^"]+)"', (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8"))
    assert quoted
    assert [words for words in quoted if words not in said] == []
