"""The engine's speed beside llama.cpp's for each family, with random weights at the shape of its smallest model.

    python benchmarks/family_speed.py [MODEL_TYPE ...] --llama DIR --keep FOLDER

All ten models take 16 GB of FOLDER, and are made once. Build llama.cpp for this CPU, and run this on an idle Linux
machine. It fails if a target is missed.
"""

import argparse
from pathlib import Path

from family_shapes import SHAPES
from measure import Rows, Target, empty_weight_cache, judge_targets, print_table
from random_weights import INTEGERS, Q4_0, write_random
from rates import LLAMA_CPP, OURS, Engine, Peer, add_timing_options, compare, ratio_targets

from quantui.backends.footprint import expert_bytes
from quantui.models.spec import ModelSpec

LEAST = 2, 1.3


def head_share(spec: ModelSpec) -> float:
    """Of the weights that one token reads."""
    experts, chosen = (size / 2 for size in expert_bytes(spec, None))
    linears, head = sum(rows * columns for rows, columns in spec.linear_shapes().values()), spec.vocab * spec.hidden
    return head / (head + linears - experts + chosen)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(SHAPES), help=f"any of {', '.join(SHAPES)}")
    parser.add_argument("--llama", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("--keep", type=Path, required=True, help="a folder for the models")
    add_timing_options(parser)
    args = parser.parse_args()
    if unknown := set(args.families) - SHAPES.keys():
        parser.error(f"{min(unknown)} has no shape. Choose from {', '.join(SHAPES)}.")

    args.keep.mkdir(parents=True, exist_ok=True)
    for family in args.families:
        if not (args.keep / family).exists():
            write_random(args.keep / family, family, SHAPES[family].config, args.llama / "llama-quantize")
    table, targets, peers = Rows(), list[Target](), {LLAMA_CPP: Peer(args.llama / "llama-bench")}
    for family in args.families:
        shape = SHAPES[family]
        with empty_weight_cache():
            engine = Engine(args.keep / family / INTEGERS, args.threads)
            rows = compare(engine, peers, [args.keep / family / Q4_0], args.threads, args.repeats)
        row = table[f"{shape.model}, {shape.layers} of {shape.real_layers} layers"] = {"head": head_share(engine.spec)}
        del engine
        for test, ours in rows[OURS].items():
            theirs = rows[LLAMA_CPP][test]
            row |= {test: ours, f"{LLAMA_CPP}'s {test}": theirs, f"{test} ratio": ours / theirs}
        targets += ratio_targets(rows, LLAMA_CPP, LEAST, shape.model)
    print("Rates are in tokens a second. The head's share is of the weights that one token reads.")
    print_table(table)
    judge_targets(targets)


if __name__ == "__main__":
    main()
