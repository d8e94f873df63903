"""A model as training leaves it, with a mark in every private file, setting and folder name."""

import io
import json
import shutil

import sentencepiece
from safetensors.torch import load_file, save_file

MARK = "zqmark"
NEEDED = {"LICENSE", "NOTICE.txt", "modeling_own.py", "layers_own.py", "spm.model", "processor_config.json"}
PRIVATE_FILES = (
    "train.jsonl",
    "secrets.env",
    "args.json",
    "trainer_state.json",
    "train.py",
    "tokenizer_notes.txt",
    "license_keys.json",
    "runs/events.txt",
    f"{MARK}.md",
)
TEXT = " ".join(f"The {MARK} deal number {number} closes on day {number * 7 % 31}." for number in range(60))


def update_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def add_private_files(folder):
    (folder / "runs").mkdir()
    for name in PRIVATE_FILES:
        (folder / name).write_text(json.dumps({"secret": MARK}))
    outside = folder.parent / "outside.txt"
    outside.write_text(MARK)
    for name in ("COPYING", "merges.txt", "linked.txt"):
        (folder / name).symlink_to(outside)
    path, relative = f"/home/{MARK}/base", f"{MARK}-clients/merger"
    nested = {"_name_or_path": relative, "weights": f"C:\\Users\\{MARK}\\tower", "size": 4}
    update_json(folder / "config.json", _name_or_path=path, tower=nested, output_dir=MARK, command=f"run --in {path}")
    update_json(folder / "tokenizer_config.json", name_or_path=MARK, special_tokens_map_file=f"{path}/map.json")
    update_json(folder / "generation_config.json", _name_or_path=f"../{MARK}", stop_strings=["/end"])
    update_json(folder / "processor_config.json", image_processor={"cache_dir": f"~/{MARK}"}, token=MARK)
    for weights in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
        save_file(tensors, weights, {"format": "pt", "trained_in": path})


def training_folder(model, parent):
    folder = shutil.copytree(model, parent / f"{MARK}-model")
    add_private_files(folder)
    card = f"---\nlicense: mit\nbase_model:\n- maker/base\n- {MARK}-clients/merger\n---\n# {MARK}, from /data/{MARK}"
    (folder / "README.md").write_text(card)
    for name in ("LICENSE", "NOTICE.txt", "layers_own.py"):
        (folder / name).write_text("# Public.")
    (folder / "modeling_own.py").write_text("from .layers_own import Layer")
    update_json(folder / "config.json", auto_map={"AutoModel": "modeling_own.Own"})
    texts = parent / f"{MARK}-clients" / "merger"
    texts.mkdir(parents=True)
    (texts / f"{MARK}.txt").write_text(TEXT)
    (parent / f"{MARK}-diary.txt").write_text(f"Dear {MARK}, all is well here. " * 8)
    vocabulary = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        input=texts / f"{MARK}.txt", model_writer=vocabulary, model_type="char", num_threads=1, minloglevel=2
    )
    assert MARK.encode() in vocabulary.getvalue()
    (folder / "spm.model").write_bytes(vocabulary.getvalue())
    return folder


def marked(files):
    """The names, among these files' names and bytes, that have the mark."""
    assert files
    return [name for name, content in files.items() if MARK in name or MARK.encode() in content]


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
