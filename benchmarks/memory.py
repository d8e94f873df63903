"""Peak memory of a job against depth, against the plan, and under a limit.

python benchmarks/memory.py depth [OPTION ...]       random models of 3 and 30 blocks
python benchmarks/memory.py MODEL [OPTION ...]       one job; the options are those of `quantui quantize`
"""

import sys
import tempfile
from pathlib import Path

from measure import Target, judge_targets, plan_targets, planned_job, print_table, run

from quantui.core.units import parse_size

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B"))
# In a process of its own, since a child's peak counts what its parent held when it forked.
MAKE_MODEL = """
import sys, torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
name, blocks, folder = sys.argv[1:]
config = AutoConfig.from_pretrained(name, num_hidden_layers=int(blocks))
AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
AutoTokenizer.from_pretrained(name).save_pretrained(folder)
"""


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    model, *options = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        models: dict[str, object] = {model: model}
        if model == "depth":
            models = {f"{blocks} blocks": Path(scratch, str(blocks)) for blocks in (3, 30)}
            for name, folder in models.items():
                run([sys.executable, "-c", MAKE_MODEL, SMALL, name.split()[0], folder])
        outputs = (Path(scratch, f"result-{number}") for number in range(len(models)))
        rows = {name: planned_job(source, next(outputs), options) for name, source in models.items()}
    print_table(rows)
    peaks, targets = [row["peak MB"] for row in rows.values()], list(plan_targets(rows))
    if model == "depth":
        targets.append(Target("peak at ten times the depth", peaks[1] / peaks[0], most=1.15))
    if "--max-memory" in options:
        targets.append(Target("peak MB", max(peaks), most=parse_size(options[options.index("--max-memory") + 1]) / 1e6))
    elif model == LARGE:
        targets.append(Target("peak MB", peaks[0], most=2000))
    judge_targets(targets)


if __name__ == "__main__":
    main()
