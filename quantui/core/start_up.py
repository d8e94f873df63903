"""Settings for a whole process, which must be made before it imports torch."""

import gc
import os

_YOUNG_PER_FULL_COLLECTION = 1000
_SPINS = 4000  # About a tenth of a millisecond, which spans the Python between two operations.


def limit_spinning() -> None:
    """GNU's OpenMP waits by spinning for milliseconds, often on the very core that the thread it waits for needs."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(_SPINS))


def collect_seldom() -> None:
    """For QuantUI's own processes. Imports leave a million objects, and each search of them all takes 0.3 s."""
    gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_PER_FULL_COLLECTION)
