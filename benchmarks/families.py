"""One model's weights as Llama and as other families, on the standard job: each should lose as little, as quickly.

    python benchmarks/families.py --calibration wikitext2-valid.txt --text wikitext2-raw-test.txt --judge judge.py

The judge is as in quality.py. Run it on an idle machine.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from measure import Rows, Target, judge_targets, planned_job, print_table, run
from quality import SMALL, STANDARD_JOB
from safetensors.torch import load_file, save_file

sys.path.append(str(Path(__file__).parents[1]))
from tests.models.rewritten import REWRITES, save_as


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(REWRITES))
    parser.add_argument("--model", default=SMALL)
    for name in ("calibration", "text", "judge"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    args = parser.parse_args()

    rows: Rows = {}
    with tempfile.TemporaryDirectory() as scratch:
        for family in ("llama", *args.families):
            source = args.model
            if rows:  # In a child, since a job would inherit this process's peak memory as its own.
                with ProcessPoolExecutor(1) as child:
                    source = child.submit(save_as, args.model, family, Path(scratch, f"{family}-source")).result()
            result = Path(scratch, family)
            rows[family] = planned_job(source, result, [*STANDARD_JOB.split(), "--calibration", args.calibration])
            if family == "mixtral":
                source = args.model
                rename_as_llama(result)
            score = run([sys.executable, args.judge, result, "--source", source, "--text", args.text]).json()
            rows[family]["KL"] = score["kl"]
            print(family, rows[family], file=sys.stderr, flush=True)
    print_table(rows)
    judge_targets(
        Target(f"{family}: {column} over Llama's", rows[family][column] / rows["llama"][column], most=most)
        for family in args.families
        for column, most in (("KL", 1.06), ("seconds", 1.2))
    )


def rename_as_llama(result: Path) -> None:
    """The judge reads no experts, and a mixture's only one is Llama's MLP."""
    tensors = load_file(result / "model.safetensors")
    for own, dense in {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}.items():
        tensors = {
            name.replace(f"block_sparse_moe.experts.0.{own}", f"mlp.{dense}"): each for name, each in tensors.items()
        }
    save_file({name: each.clone() for name, each in tensors.items()}, result / "model.safetensors")
    config = json.loads((result / "config.json").read_text())
    (result / "config.json").write_text(json.dumps(config | {"model_type": "llama"}))


if __name__ == "__main__":
    main()
