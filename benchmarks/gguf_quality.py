"""Our GGUF files beside llama-quantize's of the same names, with an importance matrix, in llama.cpp's own KL measure.

    python benchmarks/gguf_quality.py --llama DIR --converter convert_hf_to_gguf.py \\
        --calibration valid.txt --text test.txt [--model NAME] [--types NAME ...] [--time]

Both tools calibrate on the same tokens. It fails if a target is missed.
Use a llama.cpp built without BLAS, which would score with float activations where chat rounds them to 8 bits.
"""

import argparse
import inspect
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from measure import QUANTUI, Rows, Target, judge_targets, print_table, run
from quality import chat_text

LENGTH, SAMPLES = 512, 32
WINDOWS = {"prose": 16, "code": 6, "chat": 6}
GRANITE = "ibm-granite/granite-4.0-350m"
INTEGERS = "QuantUI, 4-bit integers"


class Bench:
    """Each file is made once, so a run that keeps its folder can be stopped and started again."""

    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder, self.original = args, folder, folder / f"{args.floats}.gguf"
        self.texts = {"prose": args.text, "code": Path(inspect.__file__), "chat": chat_text(args.model, folder)}
        self.shared = ["-c", LENGTH, "-b", LENGTH, "-t", args.threads]

    def make(self, output: Path, *command: object) -> Path:
        """The command ends with the option that names its output."""
        if not output.exists():
            run([*command, draft := output.with_name(f"draft.{output.name}")])
            draft.rename(output)
        return output

    def theirs(self, name: str) -> Path:
        from huggingface_hub import snapshot_download

        args, file = self.args, self.folder / f"{name}.gguf"
        if not file.exists():
            source = snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"])
            self.make(self.original, sys.executable, args.converter, source, "--outtype", args.floats, "--outfile")
            windows = ["-m", self.original, "-f", args.calibration, "--chunks", SAMPLES, "--no-ppl", *self.shared]
            matrix = self.make(self.folder / "imatrix.gguf", args.llama / "llama-imatrix", *windows, "-o")
            run([args.llama / "llama-quantize", "--imatrix", matrix, self.original, file, name, args.threads])
        return file

    def quantize(self, name: str, *settings: object) -> tuple[Path, float]:
        """Its folder, and the seconds that it took."""
        args, output, timing = self.args, self.folder / f"quantui-{name}", self.folder / f"quantui-{name}.seconds"
        if not timing.exists():
            windows = ["--calibration", args.calibration, "--samples", SAMPLES, "--length", LENGTH]
            options = ["-o", output, "--threads", args.threads, "--no-report", *windows, *settings]
            timing.write_text(str(run([*QUANTUI, "quantize", args.model, *options]).seconds))
        return output, float(timing.read_text())

    def scores(self, file: Path, label: str) -> dict[str, float]:
        row, perplexity = {"MB": file.stat().st_size / 1e6}, [self.args.llama / "llama-perplexity", *self.shared]
        for kind, text in self.texts.items():
            tokens = ["-m", self.original, "-f", text, "--chunks", WINDOWS[kind], "--kl-divergence-base"]
            logits = self.make(self.folder / f"{kind}.logits", *perplexity, *tokens)
            against = ["-m", file, "--kl-divergence", "--kl-divergence-base", logits, "--log-file"]
            log = self.make(self.folder / f"{label}.{kind}", *perplexity, *against).read_text(errors="replace")
            if re.search(r"Mean PPL.*nan", log):  # The mean KL would count those tokens as perfect.
                sys.exit(f"llama.cpp gave NaN for {file.name} or its original. Try --floats f32, in a new folder.")
            row[f"KL {kind}"] = float(re.findall(r"Mean +KLD: +([\d.]+)", log)[0])
        return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("--converter", type=Path, required=True, help="llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True, help="prose to score on")
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--types", nargs="+", default=["Q4_K_M"])
    parser.add_argument("--floats", choices=["f16", "f32"], default="f16", help="the original's type")
    parser.add_argument("--time", action="store_true", help="time a job of each type against one of 4-bit integers")
    parser.add_argument("--keep", type=Path, help="a folder for the files")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        (args.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        bench, rows = Bench(args, args.keep or Path(scratch)), Rows()
        if args.time:
            rows[INTEGERS] = {"seconds": bench.quantize("integers", "--bits", 4)[1]}
        for names in [[name] for name in args.types] if args.time else [args.types]:
            folder, seconds = bench.quantize("-".join(names), "--gguf-type", ",".join(names))
            for name in names:
                rows[f"llama-quantize {name}"] = bench.scores(bench.theirs(name), name)
                scores = bench.scores(next(folder.glob(f"*-{name}.gguf")), f"quantui-{name}")
                rows[f"QuantUI {name}"] = scores | ({"seconds": seconds} if args.time else {})
    print_table(rows)
    judge_targets(targets(rows, args))


def targets(rows: Rows, args: argparse.Namespace) -> Iterator[Target]:
    for name in args.types:
        own, peer = rows[f"QuantUI {name}"], rows[f"llama-quantize {name}"]
        yield Target(f"{name}: bytes fewer than the peer's", 1e6 * (peer["MB"] - own["MB"]), least=0)
        for kind, most in {"prose": 0.5 if args.model == GRANITE else 0.6, "code": 1, "chat": 1}.items():
            yield Target(f"{name}: KL on {kind} over the peer's", own[f"KL {kind}"] / peer[f"KL {kind}"], most=most)
        if args.time:
            yield Target(f"{name}: time over integers'", own["seconds"] / rows[INTEGERS]["seconds"], most=1.5)


if __name__ == "__main__":
    main()
