"""Time and peak memory of a job with the usual calibration data and with ten times as much, under a memory limit.

python benchmarks/more_data.py [BLOCKS [LIMIT]]      the first 2 blocks of SmolLM2-135M, and 1GB, by default
"""

import os
import random
import sys
import tempfile
from pathlib import Path

from measure import QUANTUI, Target, judge_targets, print_table, run

from quantui.core.paths import bundled, home
from quantui.core.units import parse_size
from quantui.methods.recipe import Recipe

# In a process of its own, since a child's peak counts what its parent held when it forked.
CUT_MODEL = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
name, (blocks, folder) = "HuggingFaceTB/SmolLM2-135M-Instruct", sys.argv[1:]
AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=int(blocks), dtype="auto").save_pretrained(folder)
AutoTokenizer.from_pretrained(name).save_pretrained(folder)
"""


def main(blocks: str = "2", limit: str = "1GB") -> None:
    paragraphs = (bundled("assets") / "calibration" / "prose.txt").read_text(encoding="utf-8").split("\n\n")
    rows = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("QUANTUI_KERNEL_CACHE", str(home() / "kernels"))
        os.environ["QUANTUI_HOME"] = scratch  # Keeps these jobs out of the user's list.
        model, text = Path(scratch, "model"), Path(scratch, "text.txt")
        run([sys.executable, "-c", CUT_MODEL, blocks, model])
        text.write_text("\n\n".join(random.Random(0).choices(paragraphs, k=30 * len(paragraphs))), encoding="utf-8")
        for times in (1, 10):
            options = ["--calibration", text, "--samples", times * Recipe().samples, "--max-memory", limit]
            job = run([*QUANTUI, "quantize", model, "-o", Path(scratch, str(times)), *options, "--no-report", "--json"])
            # The job's own clock and no report, since fixed costs would flatter the ratio.
            seconds, tokens = job.json()["seconds"], job.json()["calibration_tokens"]
            rows[f"{times}x"] = {"k tokens": tokens / 1e3, "seconds": seconds, "peak MB": job.peak_bytes / 1e6}
    print_table(rows)
    usual, more = rows.values()
    judge_targets(
        [
            Target("tokens, 10x over 1x", more["k tokens"] / usual["k tokens"], least=10),
            Target("time, 10x over 1x", more["seconds"] / usual["seconds"], most=10),
            Target("peak MB", max(usual["peak MB"], more["peak MB"]), most=parse_size(limit) / 1e6),
        ]
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
