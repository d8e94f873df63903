"""Tries a grammar with llguidance. A long one can overflow its stack or take minutes, so a child process tries that.

The child runs this file alone, which therefore imports nothing of the package.
"""

import json
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import lru_cache
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

LIMITS = LLParserLimits(verbose_errors=False)
_LONGEST_SAFE = 6000
_CPU_SECONDS = 3
_CHILD_STACK = 2 << 20  # Less than any thread has, so that what passes there is safe here.


class Trial(NamedTuple):
    lark: str
    failure: str
    """Why it cannot be enforced, or an empty string."""


@lru_cache(maxsize=32)  # An agent sends the same tools in every turn.
def tried(source: str, may_be_gbnf: bool = False) -> Trial:
    if len(source) <= _LONGEST_SAFE:
        return _tried_here(source, may_be_gbnf)
    asked = json.dumps([source, may_be_gbnf])
    child = subprocess.run([sys.executable, "-P", __file__], input=asked, capture_output=True, text=True, check=False)
    if child.returncode:
        return Trial("", "too many of its rules or references lead one to the next")
    return Trial(*json.loads(child.stdout))


def brief(message: str) -> str:
    """llguidance's messages give places in the grammar that we made, and quote it."""
    said = " ".join(line for line in map(str.strip, message.splitlines()) if not re.fullmatch(r"\d+ \|.*|[|^ ]*", line))
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", said).rstrip(".")[:300]


def _tried_here(source: str, may_be_gbnf: bool) -> Trial:
    try:
        lark = any_to_lark(source) if may_be_gbnf else source
    except Exception as error:  # Its parser raises the bare class.
        return Trial("", f"it is neither GBNF nor Lark ({error!s:.300})")
    return Trial(lark, brief(LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark), limits=LIMITS)))


def _tried_and_begun(source: str, may_be_gbnf: bool) -> Trial:
    """Some of the work is left until the first mask, and must be timed too."""
    if not (trial := _tried_here(source, may_be_gbnf)).failure:
        grammar = LLMatcher.grammar_from_lark(trial.lark)
        LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=LIMITS).compute_bitmask()
    return trial


def _as_child() -> None:
    threading.stack_size(_CHILD_STACK)
    trying = ThreadPoolExecutor().submit(_tried_and_begun, *json.load(sys.stdin))
    while not wait([trying], 0.05).done and time.process_time() < _CPU_SECONDS:
        pass
    trial = trying.result() if trying.done() else Trial("", f"it takes over {_CPU_SECONDS} seconds to compile")
    print(json.dumps(trial), flush=True)
    os._exit(0)  # Nothing else stops the thread.


if __name__ == "__main__":
    _as_child()
