"""Whether a mixture of experts fills its size target, without passing it.

    python benchmarks/size_target.py [--size 600MB] [--format gguf] [--samples 32] [--keep FOLDER]

The size is that of the weights' files. With `--keep`, a job that stopped there goes on.
"""

import argparse
import tempfile
from pathlib import Path

from measure import QUANTUI, Target, judge_targets, run

from quantui.core.units import parse_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--size", default="600MB")
    parser.add_argument("--format", default="gguf")
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--keep", type=Path, help="a folder for the result")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        output = args.keep or Path(scratch, "result")
        options = ["--format", args.format, "--target-size", args.size, "--samples", args.samples, "--no-report"]
        run([*QUANTUI, "quantize", args.model, "-o", output, *options])
        size = sum(file.stat().st_size for file in output.iterdir() if file.suffix in (".gguf", ".safetensors"))
    judge_targets([Target(f"{size / 1e6:.1f} MB, over the target", size / parse_size(args.size), 0.95, 1)])


if __name__ == "__main__":
    main()
