"""Our Q4_0 against llama-quantize's Q4_0 and Q4_K_M, each with an importance matrix, in llama.cpp's own KL measure.

python benchmarks/gguf_quality.py --llama DIR --calibration valid.txt --text test.txt
"""

import argparse
import re
import tempfile
from pathlib import Path

from measure import QUANTUI, Rows, Target, judge_targets, print_table, run

LENGTH = 512
FIGURES = {
    "KL": r"Mean +KLD: +([\d.]+)",
    "top-1 %": r"Same top p: +([\d.]+)",
    "perplexity": r"Mean PPL\(Q\) +: +([\d.]+)",
    "float's perplexity": r"Mean PPL\(base\) +: +([\d.]+)",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True, help="to score on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--samples", type=int, default=32, help="calibration windows, for both tools")
    parser.add_argument("--chunks", type=int, default=16, help="windows to score")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    shared = ["-c", LENGTH, "-b", LENGTH, "-t", options.threads]

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)

        def ours(command: str, *settings: object) -> Path:
            output = ["-o", scratch / command, "--format", "gguf", "--threads", options.threads]
            run([*QUANTUI, command, options.model, *output, *settings])
            return next((scratch / command).glob("*.gguf"))

        def score(file: Path, *settings: object) -> str:
            text = ["-f", options.text, "--chunks", options.chunks, "--kl-divergence-base", scratch / "logits"]
            log = scratch / "log"
            run([options.llama / "llama-perplexity", "-m", file, *text, *shared, "--log-file", log, *settings])
            return log.read_text(encoding="utf-8", errors="replace")

        original, matrix = ours("convert"), scratch / "importance.gguf"
        score(original)
        windows = ["-f", options.calibration, "--chunks", options.samples, "--no-ppl"]
        run([options.llama / "llama-imatrix", "-m", original, "-o", matrix, *windows, *shared])
        windows = ["--calibration", options.calibration, "--samples", options.samples, "--length", LENGTH]
        files = {"QuantUI Q4_0": ours("quantize", *windows, "--no-report")}
        for kind in ("Q4_0", "Q4_K_M"):
            files[f"llama-quantize {kind}"] = file = scratch / f"{kind}.gguf"
            run([options.llama / "llama-quantize", "--imatrix", matrix, original, file, kind, options.threads])

        rows: Rows = {}
        for label, file in files.items():
            printed = score(file, "--kl-divergence")
            figures = {figure: float(re.findall(pattern, printed)[0]) for figure, pattern in FIGURES.items()}
            rows[label] = {"MB": file.stat().st_size / 1e6, **figures}

    print_table(rows)
    own, peer = rows["QuantUI Q4_0"], rows["llama-quantize Q4_0"]
    judge_targets(
        [
            Target("KL over llama-quantize's Q4_0", own["KL"] / peer["KL"], most=0.6),
            Target("size over llama-quantize's Q4_0", own["MB"] / peer["MB"], most=1.0),
        ]
    )


if __name__ == "__main__":
    main()
