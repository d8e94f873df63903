"""Guesses that a text goes on as it did when its last tokens came before."""

import sys
from bisect import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from quantui.engine.hit_rate import HitRate

_LENGTHS = (1, 2, 3, 4, 8, 16)
"""Matches are told apart by these."""
_PRIORS = {False: (0, 0.1, 0.25, 0.35, 0.55, 0.8, 0.93), True: (0.15, 0.45, 0.65, 0.75, 0.85, 0.9, 0.95)}
"""For each class of length, and by whether the match resumes a copy."""
_COPYING = 4  # Tokens that match.
_LONGEST_EDIT = 12


class _Match(NamedTuple):
    end: int
    """The place of the token that came next."""
    length: int
    resumes: bool
    """Whether it lies just past the place where a copy broke off, as it does after an edit."""


class Lookup:
    """For one sequence. Every token shows whether the guess was right, so it learns even while none is checked."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = list(tokens)
        self._text = "".join(map(_character, tokens))  # A string has a fast search.
        self._rates = {resumes: [*map(HitRate, priors)] for resumes, priors in _PRIORS.items()}
        self._copied_from = self._copied_to = -_LONGEST_EDIT
        """Where the last copy ended, in its source and in itself."""
        self._matches = self._search()
        """The likeliest first."""

    def follow(self, tokens: Sequence[int]) -> None:
        """`tokens` begin with those that it has seen."""
        for token in tokens[len(self._tokens) :]:
            for match in self._matches:
                self._rate(match).note(self._tokens[match.end] == token)
            right = [match for match in self._matches if self._tokens[match.end] == token]
            self._tokens.append(token)
            self._text += _character(token)
            if right and right[0].length + 1 >= _COPYING:
                self._matches = [_Match(right[0].end + 1, right[0].length + 1, right[0].resumes)]
                self._copied_from, self._copied_to = right[0].end + 1, len(self._tokens)
            else:
                self._matches = self._search()

    def guesses(self) -> Iterator[tuple[int, float]]:
        """Up to a picture, or without end. Each comes with its chance, given that those before it are right."""
        for end, length, resumes in self._matches[:1]:
            period = len(self._tokens) - end  # A copy may run on into itself.
            for ahead in range(sys.maxsize):
                if (token := self._tokens[end + ahead % period]) < 0:
                    return
                yield token, self._rate(_Match(end, length + ahead, resumes)).chance

    def _rate(self, match: _Match) -> HitRate:
        return self._rates[match.resumes][bisect(_LENGTHS, match.length)]

    def _search(self) -> list[_Match]:
        last, edited = len(self._text) - 1, len(self._text) - self._copied_to
        matches = [self._longest(0, last, resumes=False)]
        if edited <= _LONGEST_EDIT:
            near = self._longest(self._copied_from, min(last, self._copied_from + _LONGEST_EDIT), resumes=True)
            replaced = _Match(self._copied_from + 1, 0, True) if edited == 1 else None
            matches.append(near or replaced)
        return sorted(filter(None, matches), key=lambda match: -self._rate(match).chance)

    def _longest(self, start: int, end: int, resumes: bool) -> _Match | None:
        """The latest of the longest matches in that part of the text."""
        length = 0
        while length < _LENGTHS[-1] and (found := self._text.rfind(self._text[-length - 1 :], start, end)) >= 0:
            length += 1
            end = found + length
        return _Match(end, length, resumes) if length else None


def _character(token: int) -> str:
    return chr(token % (sys.maxunicode + 1))
