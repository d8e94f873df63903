"""Settings for a whole process, which must be made before it imports torch."""

import gc

_YOUNG_PER_FULL_COLLECTION = 1000


def collect_seldom() -> None:
    """For QuantUI's own processes. Imports leave a million objects, and each search of them all takes 0.3 s."""
    gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_PER_FULL_COLLECTION)
