import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

OPENMP = next(Path(find_spec("torch").origin).parent.glob("lib/libgomp*"), None)


@pytest.mark.skipif(OPENMP is None, reason="This torch does not bring GNU's OpenMP.")
@pytest.mark.parametrize(
    ("chosen", "spins"), [({}, 4000), ({"GOMP_SPINCOUNT": "7"}, 7), ({"OMP_WAIT_POLICY": "passive"}, 0)]
)
def test_torchs_openmp_spins_briefly_unless_the_user_says_otherwise(chosen, spins):
    script = f"import quantui, ctypes; ctypes.CDLL({str(OPENMP)!r})"
    variables = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    variables |= chosen | {"OMP_DISPLAY_ENV": "verbose"}
    shown = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True, check=True)
    assert re.findall(r"GOMP_SPINCOUNT = '(\d+)'", shown.stderr) == [str(spins)]
