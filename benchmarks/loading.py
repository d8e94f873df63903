"""How long a model takes to load from the page cache: first with no packed weights, and then with them.

    python benchmarks/loading.py MODEL ...

Each load is in a new process, and lasts until the first token's logits. Importing QuantUI, torch and transformers
and reading the tokenizer are timed apart. Run it on an idle Linux machine. It fails if a target is missed.
"""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter

from measure import Rows, Target, empty_weight_cache, judge_targets, print_table, run

from quantui.models.registry import model_spec
from quantui.sources.source import inspect_source

MOST_SECONDS, MOST_FOR_A_MIXTURE, CONTEXT = 2, 3, 4096


def timed_load(model: Path, family: str, threads: int) -> dict[str, float]:
    started = perf_counter()
    from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer  # noqa: F401

    from quantui.backends.decoder import Step
    from quantui.backends.opening import open_decoder
    from quantui.backends.registry import choose_backend
    from quantui.formats.reader import Checkpoint

    CONFIG_MAPPING[family]  # Imports its config class, which the tokenizer needs too.
    choose_backend("auto")  # Loads the kernels, and in a new checkout builds them.
    imported = perf_counter()
    checkpoint = Checkpoint.open(model)
    open_decoder(checkpoint, "auto", CONTEXT, threads)[1].forward([Step(0, 0, [0], 1)])
    loaded = perf_counter()
    checkpoint.tokenizer()
    return {"load s": loaded - imported, "imports s": imported - started, "tokenizer s": perf_counter() - loaded}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    rows, targets = Rows(), list[Target]()
    for model in args.models:
        source = inspect_source(model)
        most = MOST_FOR_A_MIXTURE if model_spec(source).has_experts else MOST_SECONDS
        run(["cksum", *source.weight_files()])  # Brings them into the page cache.
        with empty_weight_cache():
            for name in (f"{model.name}, first load", f"{model.name}, later load"):
                os.sync()
                with ProcessPoolExecutor(1, get_context("spawn")) as child:
                    rows[name] = child.submit(timed_load, model, source.config["model_type"], args.threads).result()
                targets.append(Target(f"{name} in seconds", rows[name]["load s"], most=most))
    print_table(rows)
    judge_targets(targets)


if __name__ == "__main__":
    main()
