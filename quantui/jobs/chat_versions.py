"""An edit or a retry forks a conversation. The turn at the fork holds the ways that are not shown."""

from collections.abc import Iterator, Sequence

from quantui.jobs.conversation import Turn


def forked(turns: list[Turn], place: int, new: Turn) -> list[Turn]:
    """With `new` as the latest version from `place` on. A failed attempt at the same message is not kept."""
    old, versions = turns[place], _versions(turns, place)
    asked_again = (old.prompt, old.pictures, old.results) == (new.prompt, new.pictures, new.results)
    if asked_again and old is turns[-1] and not any(answer.wrote for answer in old.answers.values()):
        del versions[old.version]
    return turns[:place] + _showing([*versions, [new]], len(versions))


def switched(turns: list[Turn], place: int, version: int) -> list[Turn]:
    versions = _versions(turns, place)
    return turns[:place] + _showing(versions, max(0, min(version, len(versions) - 1)))


def every_turn(turns: Sequence[Turn]) -> Iterator[Turn]:
    for turn in turns:
        yield turn
        for other in turn.versions:
            yield from every_turn(other)


def _versions(turns: list[Turn], place: int) -> list[list[Turn]]:
    fork = turns[place]
    return [*fork.versions[: fork.version], turns[place:], *fork.versions[fork.version :]]


def _showing(versions: list[list[Turn]], version: int) -> list[Turn]:
    for each in versions:
        each[0].versions, each[0].version = [], 0
    shown = versions[version]
    shown[0].versions, shown[0].version = [each for each in versions if each is not shown], version
    return shown
