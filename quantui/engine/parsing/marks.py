"""Control tokens as single characters, so that one that a model merely spells out stays text."""

import re
from collections.abc import Mapping

_FIRST = 0xDC00  # No decoded text has a surrogate. Stop strings use those below.
MARK = "[\udc00-\udfff]"


class Marks:
    def __init__(self, control: Mapping[str, int], special: Mapping[int, str]) -> None:
        """`control` has the ids of the tokens that may get a mark. The `special` ones add nothing to a text."""
        self._control, self._special = control, special
        self._any = re.compile("|".join(map(re.escape, sorted(control, key=len, reverse=True))) or "(?!)")
        self.by_token: dict[int, str] = {}
        self.tokens: dict[str, int] = {}
        self.names: dict[int, str] = {}
        """By the mark's code point, as `str.translate` wants."""

    def put(self, text: str) -> str:
        return self._any.sub(lambda found: self._mark(found[0]), text)

    def spelled(self, text: str) -> str:
        return text.translate(self.names)

    def shown(self, text: str) -> str:
        return re.sub(MARK, lambda mark: "" if self.tokens[mark[0]] in self._special else self.spelled(mark[0]), text)

    def _mark(self, name: str) -> str:
        if (token := self._control[name]) not in self.by_token:
            mark = self.by_token[token] = chr(_FIRST + len(self.by_token))
            self.tokens[mark], self.names[ord(mark)] = token, name
        return self.by_token[token]
