"""Stores what a release leaves on disk: results, listings, and jobs that were killed after their first block.

    cd CHECKOUT && PYTHONPATH=. python PATH/TO/make_samples.py PATH/TO/COMMIT.tar.xz

It runs the code of that checkout, so its imports follow the layout of commit cc72d1d. The models are random.
"""

# ruff: noqa: I001
import json
import multiprocessing
import os
import signal
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch

import quantui
from quantui.jobs.foreground import run_in_foreground
from quantui.jobs.listings import Speed
from quantui.jobs.results import add_result, note_result
from quantui.jobs.store import Order, add_job
from quantui.recipe import Recipe
from tests.tiny_models import save_tiny_model

TIME = 1_700_000_000
"""Of every file. Journals and listings know weights by their times, and an archive keeps only whole seconds exactly."""
TOKENS = [40, 200, 7, 99]
SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
FAMILIES = {
    "llama": {},
    "granite": {"residual_multiplier": 0.5, "embedding_multiplier": 2.0, "attention_multiplier": 0.2},
    "mixtral": {"num_local_experts": 3, "intermediate_size": 32},
}
SMALL = {"group_size": 32, "samples": 8, "length": 32}
RESULTS = {
    "compressed-tensors": {"method": "gptq", "bits": 3, "asymmetric": True},
    "gptq": {"method": "gptq", "bits": 8},
    "awq": {"method": "awq", "asymmetric": True},
    "gguf": {"method": "rtn"},
}
KILLED = {"llama": "gptq", "granite": "gptq", "mixtral": "awq"}


def set_times(folder):
    for path in folder.rglob("*"):
        os.utime(path, (TIME, TIME))


def finish(job):
    run_in_foreground(job.order, job.output, lambda progress: None)
    set_times(job.output)
    logits = quantui.load(job.output, backend="torch").logits(TOKENS)
    np.save(f"{job.order.recipe.format}.npy", logits.float().numpy())
    note_result(job.name, "local", speed=Speed(12.5, "torch"))


def kill_after_a_block(job):
    def on_progress(progress):
        if (progress.stage, progress.done) == ("Quantizing", 1):
            signal.raise_signal(signal.SIGKILL)

    process = multiprocessing.get_context("fork").Process(
        target=run_in_foreground, args=(job.order, job.output, on_progress)
    )
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def make(root):
    for family, settings in FAMILIES.items():
        save_tiny_model(root / family, family, num_hidden_layers=3, tie_word_embeddings=True, **SHAPE | settings)
    set_times(root)
    for format, options in RESULTS.items():
        finish(add_job(Order(str(root / "llama"), Recipe(format=format, **options, **SMALL), "cpu", threads=1)))
    add_result(root / "granite", wanted_name="added")
    unbroken = {}
    for family, method in KILLED.items():
        with tempfile.TemporaryDirectory() as output:
            unbroken[family] = quantui.quantize(root / family, output, method=method, threads=1, **SMALL).report.kl
        kill_after_a_block(add_job(Order(str(root / family), Recipe(method=method, **SMALL), "cpu", threads=1)))
    Path("expected.json").write_text(json.dumps({"tokens": TOKENS, "unbroken_kl": unbroken}))


def pack(root, archive):
    """`{root}` stands for the folder that the archive is unpacked in."""
    with tarfile.open(archive, "w:xz") as tar:
        for path in sorted(filter(Path.is_file, root.rglob("*")), key=lambda path: (path.name, path)):
            if path.suffix in (".json", ".md", ".txt"):
                path.write_bytes(path.read_bytes().replace(bytes(root), b"{root}"))
            assert bytes(root) not in path.read_bytes(), path
            if path.name != "reserve":  # Random bytes, which only hold disk space.
                entry = tarfile.TarInfo(path.relative_to(root).as_posix())
                entry.size, entry.mtime = path.stat().st_size, TIME
                with path.open("rb") as file:
                    tar.addfile(entry, file)


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    torch.set_num_threads(1)  # A fork cannot use its parent's threads.
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(root := Path(folder).resolve())
        os.environ["QUANTUI_HOME"] = str(root / "home")
        make(root)
        pack(root, archive)
