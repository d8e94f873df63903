import pytest

from quantui.core.errors import QuantUIError
from quantui.core.units import format_duration, format_size, parse_size


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("900MB", 900_000_000),
        ("2gb", 2 * 10**9),
        (" 2 GiB ", 2**31),
        ("1.5G", 1_500_000_000),
        (".5gb", 5 * 10**8),
        ("236985601B", 236_985_601),
        ("4096 bytes", 4096),
    ],
)
def test_sizes_as_people_type_them(typed, size):
    assert parse_size(typed) == size


@pytest.mark.parametrize("typed", ["", "2", "GB", "-1GB", "1,500MB", "2 apples", "0GB", "7B", "1.5B", 0, -5])
def test_an_unclear_size_is_refused(typed):
    with pytest.raises(QuantUIError, match="such as 900MB"):
        parse_size(typed)


def test_sizes_and_durations_read_naturally():
    assert [format_size(size) for size in (12_300, 113e6, 3.42e9)] == ["12 kB", "113 MB", "3.4 GB"]
    assert [format_duration(seconds) for seconds in (42, 150, 7500)] == ["42 s", "2 min", "2 h 05 min"]
