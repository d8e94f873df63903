"""Damages small checkpoints at random, then plans, reads and runs each. Anything but a clear refusal is a fault.

python benchmarks/fuzz.py --minutes 10
python benchmarks/fuzz.py --first 1234 --cases 1    # one case again
"""

import argparse
import json
import logging
import multiprocessing
import os
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

CASE_CPU_SECONDS = 20
MEMORY_BYTES = 4 << 30
VALUES = [None, True, False, 0, 1, -1, 2, 3, 7, 31, 33, 64, 128, 1000, 2**24, 2**31, 2**63, -(2**63), 10**30, 0.5]
VALUES += [1e308, float("nan"), float("inf"), "", "x", "../x", "/", "re:(", "\0", "\ud800", "模", "x" * 5000]
VALUES += ["F32", "I32", "U8", "float16", "gptq", "awq", "fp8", "yarn", "llama", "mixtral", "gpt2", "Linear"]
VALUES += [[], [0], [-1, 5], [[]], ["x"], [None], [128, 128], {}, {"x": 1}, {"rope_type": "yarn"}]
KEYS = ["rope_scaling", "sliding_window", "layer_types", "quantization_config", "text_config", "auto_map", "dtype"]
KEYS += ["partial_rotary_factor", "rope_theta", "dynamic", "extra_config", "alpha_pattern", "modules_to_save", "meta"]


def make_samples(root: Path) -> None:
    import torch
    from safetensors.torch import load_file, save_file
    from transformers import AutoModelForCausalLM

    import quantui
    from tests.formats import by_hand
    from tests.tiny_models import save_tiny_model

    small = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 1}
    plain = save_tiny_model(root / "float", "qwen2", **small)
    save_tiny_model(root / "experts", "mixtral", num_local_experts=2, **small)
    save_tiny_model(root / "gemma2", "gemma2", **small)
    for format in ("compressed-tensors", "gptq", "awq", "gguf"):
        quantui.quantize(plain, root / format, method="rtn", format=format, asymmetric=True, report=False)
    by_hand.save_fp8(plain, root / "fp8")
    settings = {"quant_method": "auto-round", "bits": 3, "group_size": 32, "packing_format": "auto_round:auto_gptq"}
    by_hand.save_random(plain, root / "auto-round", settings, "gptq", bits=3, order="columns")
    for name in ("sharded", "bin", "old-bin"):
        shutil.copytree(plain, root / name, ignore=shutil.ignore_patterns("*.safetensors"))
    AutoModelForCausalLM.from_pretrained(plain).save_pretrained(root / "sharded", max_shard_size="50KB")
    tensors = {name: tensor.clone() for name, tensor in load_file(plain / "model.safetensors").items()}
    for name in ("bin", "old-bin"):
        torch.save(tensors, root / name / "pytorch_model.bin", _use_new_zipfile_serialization=name == "bin")
    (adapter := root / "adapter").mkdir()
    shapes = {"A": (4, 64), "B": (64, 4)}
    lora = {f"base_model.model.model.layers.0.mlp.up_proj.lora_{part}.weight": shapes[part] for part in shapes}
    save_file({name: torch.ones(shape) / 99 for name, shape in lora.items()}, adapter / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "lora_alpha": 8, "task_type": "CAUSAL_LM", "base_model_name_or_path": str(plain)}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))


def change_json(root: Any, rng: random.Random) -> None:
    def places(node: Any) -> list[tuple[Any, Any]]:
        keys = list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else []
        return [place for key in keys for place in [(node, key), *places(node[key])]]

    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        node, key = rng.choice(places(root) or [(root, "x")])
        how = rng.random()
        if how < 0.15 and (isinstance(node, list) or key in node):
            del node[key]
        else:
            added = how < 0.3 and isinstance(node, dict)
            node[rng.choice(KEYS) if added else key] = json.loads(json.dumps(rng.choice(VALUES)))


def change_tensor(path: Path, rng: random.Random) -> None:
    """The file stays well formed, so that the damage reaches the code behind the header's checks."""
    import torch
    from safetensors.torch import load, save

    tensors = load(path.read_bytes())
    name = rng.choice(sorted(tensors))
    old = tensors.pop(name)
    kind = rng.choice((torch.int8, torch.int32, torch.int64, torch.bool, torch.float64, torch.float8_e4m3fn))
    noise = torch.frombuffer(bytearray(rng.randbytes(old.nbytes)), dtype=old.dtype).view(old.shape)
    choices = [old.flatten(), old[None], old[:0], old[1:], old[..., 1:], old.flatten()[0], old.transpose(0, -1)]
    choices += [torch.cat([old, old], rng.choice((0, -1))), old.to(kind), noise, noise]
    if rng.random() > 0.1:
        tensors[name] = rng.choice(choices).contiguous()
    if rng.random() < 0.15:
        leaf = rng.choice(("bias", "weight", "qweight", "g_idx", "weight_g_idx", "weight_scale", "weight_zero_point"))
        tensors[f"{rng.choice((name.rpartition('.')[0], 'stray'))}.{leaf}"] = rng.choice(choices).contiguous().clone()
    path.write_bytes(save(tensors))


def damage(folder: Path, rng: random.Random) -> str:
    """Returns the name of the file."""
    files = sorted(path for path in folder.iterdir() if path.suffix in (".json", ".safetensors", ".bin", ".gguf"))
    files = [path for path in files if path.name not in ("tokenizer.json", "quantui.json", "quantize_config.json")]
    (path,) = rng.choices(files, [1 if file.name.startswith(("tokenizer", "generation")) else 6 for file in files])
    data, how = bytearray(path.read_bytes()), rng.random()
    if path.suffix == ".json" and how < 0.9:
        change_json(content := json.loads(data), rng)
        data = bytearray(json.dumps(content).encode())
    elif path.suffix == ".safetensors" and how < 0.6:
        change_tensor(path, rng)
        return path.name
    elif path.suffix == ".safetensors" and how < 0.8:
        end = 8 + int.from_bytes(data[:8], "little")
        change_json(content := json.loads(data[8:end]), rng)
        data[:end] = len(header := json.dumps(content).encode()).to_bytes(8, "little") + header
    elif how > 0.96:
        del data[rng.randrange(len(data)) :]
    else:
        for _ in range(rng.choice((1, 1, 2, 8))):
            # Headers lie at the start, and a zip file's directory at the end.
            span = min(len(data), rng.choice((64, 2000, 2000, 8000)))
            place = -1 - rng.randrange(span) if path.suffix == ".bin" and rng.random() < 0.3 else rng.randrange(span)
            data[place] = rng.choice((0, 255, rng.randrange(256), data[place] ^ 1 << rng.randrange(8)))
    path.write_bytes(data)
    return path.name


def use(folder: Path, rng: random.Random) -> None:
    """Each way in is taken alone, so that one's checks do not shield another."""
    import quantui
    from quantui.formats.reader import Checkpoint

    way = rng.random()
    if way < 0.35:
        options = rng.choice(({}, {"format": "gguf"}, {"tensor_parallel": 2}, {"format": "gptq", "method": "rtn"}))
        quantui.plan(folder, threads=1, **options)
    elif way < 0.55:
        checkpoint = Checkpoint.open(folder)
        for name in checkpoint.float_names():
            checkpoint.tensor(name)
    elif way < 0.85:
        quantui.load(folder, context=32, threads=1).logits([1, 2, 3])
    elif way < 0.95:
        format = rng.choice(("float", "gguf", "gptq", "compressed-tensors"))
        quantui.convert(folder, folder.with_name("result"), format=format, threads=1)
    else:
        quantui.quantize(folder, folder.with_name("result"), method="rtn", report=False, threads=1)


def work(root: Path, cases: range, channel: Connection) -> None:
    from quantui.core.errors import QuantUIError

    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    logging.disable()
    warnings.simplefilter("ignore")
    if not (root / "samples").exists():
        make_samples(root / "samples")
    samples = sorted((root / "samples").iterdir())
    for case in cases:
        rng, started = random.Random(case), time.process_time()
        shutil.rmtree(root / "case", ignore_errors=True)
        (sample,) = rng.choices(samples, [1 if each.name == "gemma2" else 3 for each in samples])
        folder = shutil.copytree(sample, root / "case" / "model")
        channel.send(f"{sample.name}/{damage(folder, rng)}")
        signal.setitimer(signal.ITIMER_PROF, CASE_CPU_SECONDS)  # Its signal ends the process.
        try:
            use(folder, rng)
            outcome, detail = "accepted", ""
        except QuantUIError as error:
            # A refusal gives a cause and then a remedy.
            clear = re.search(r"\S[.?!:]\)?\s+\S.*\.$", str(error), re.DOTALL)
            outcome, detail = ("refused", "") if clear else ("fault", f"No remedy: {error}")
        except Exception as error:
            ours = [
                frame for frame in traceback.extract_tb(error.__traceback__) if f"{os.sep}quantui" in frame.filename
            ]
            outcome, detail = "fault", f"{Path(ours[-1].filename).name}:{ours[-1].lineno}: {error!r:.200}"
        signal.setitimer(signal.ITIMER_PROF, 0)
        channel.send((outcome, detail, time.process_time() - started))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10, help="of CPU time spent on cases")
    parser.add_argument("--first", type=int, default=0, help="the first case, whose number is its seed")
    parser.add_argument("--cases", type=int, default=10**9)
    options = parser.parse_args()
    case, end, seconds, outcomes = options.first, options.first + options.cases, 0.0, Counter[str]()
    with tempfile.TemporaryDirectory() as scratch, suppress(KeyboardInterrupt):  # Ctrl-C still gives the counts.
        os.environ.setdefault("QUANTUI_KERNEL_CACHE", f"{scratch}/kernels")
        os.environ |= {"QUANTUI_HOME": f"{scratch}/home", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        worker = None
        while case < end and seconds < 60 * options.minutes:
            if worker is None:
                ours, theirs = multiprocessing.Pipe()
                worker = multiprocessing.Process(
                    target=work, args=(Path(scratch), range(case, end), theirs), daemon=True
                )
                worker.start()
                theirs.close()
            file = ours.recv()
            try:
                outcome, detail, spent = ours.recv()
            except EOFError:
                worker.join()
                outcome, detail, spent, worker = "fault", f"The process ended with {worker.exitcode}.", 0, None
            if detail:
                print(f"case {case}, {file}: {detail}", flush=True)
            outcomes[outcome] += 1
            case, seconds = case + 1, seconds + spent
        if worker:
            worker.kill()
            worker.join()
    counts = f"{outcomes['refused']:,} refused, {outcomes['accepted']:,} accepted, {outcomes['fault']:,} faults"
    print(f"{outcomes.total():,} cases in {seconds / 60:.1f} minutes: {counts}")
    return int(outcomes["fault"] > 0)


if __name__ == "__main__":
    sys.exit(main())
