"""Tiny models whose tokenizers, templates and settings vary as published ones do, and the programs that read GGUF."""

import functools
import json
import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, Request, build_opener

import gguf
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from quantui.calibration.text import held_out_text
from tests.jobs.waiting import wait_for
from tests.kernels.paths import unavailable
from tests.tiny_models import CHAT_TEMPLATE

TEXT = (
    "It's 12345.6 km, isn't it?\n\n\tdef f(x):\r\n    return x**2  # 你好, Ünïcode 🦙 camelCase a/b\n"
    + held_out_text()[:3000]
)
VOCAB = 800  # Over what any of the tokenizers needs, so each is padded.
_LEARNT = 768
STRETCHED = {"rope_theta": 1e4, "original_max_position_embeddings": 64, "factor": 8.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | STRETCHED
CHATML = ["<|im_start|>", "<|im_end|>"]
ENDS = [f"<end{number}>" for number in range(5)]
TEMPLATES = {
    "plain": CHAT_TEMPLATE,
    "parts": "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for p in m.content %}{{ p.text }}{% endfor %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n",
    "trimmed and dated": "Today is {{ strftime_now('%d %b %Y, in %B (%m)') }}.\n"
    "{% for m in messages %}[{{ m.role }}]{{ m.content.rstrip() if m.role == 'system' else m.content | trim }}"
    "{{ eos_token }}{% endfor %}[assistant]",
    "system last": "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content + '\\n\\n' }}{% endif %}"
    "{{ m.content }}[/INST]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
    "thinking": CHAT_TEMPLATE + "<think>\n",
    "other tokens": "{{ unk_token }}" + CHAT_TEMPLATE.replace("<|im_end|>", "{{ pad_token }}"),
    "syntax": '{% raw %}"""\n{{ .X }}\u00a0\u200b\\n\nPARAMETER seed 1\n{% endraw %}' + CHAT_TEMPLATE,
}
CONVERSATIONS = [
    [{"role": role, "content": f" Words of {number},\n{{{{ .System }}}} 你好 \n"} for number, role in enumerate(roles)]
    for roles in (
        ["user"],
        ["system", "user"],
        ["user", "assistant", "user"],
        ["system", "user", "assistant", "user", "assistant", "user"],
    )
]


@functools.cache
def _learnt(kind):
    specials = ["<unk>", "<s>", "</s>"]
    if kind in ("sentencepiece", "gemma"):
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        if kind == "gemma":  # No token of its holds both a line break and something else.
            lines = pre_tokenizers.Split(Regex("\n+"), "isolated")
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([lines, pre_tokenizers.Metaspace(prepend_scheme="never")])
        bytes_ = [f"<0x{byte:02X}>" for byte in range(256)]
        trainer = trainers.BpeTrainer(vocab_size=_LEARNT, special_tokens=specials + bytes_, show_progress=False)
        tokenizer.train_from_iterator([held_out_text()], trainer)
        learnt = json.loads(tokenizer.to_str())["model"]
        merges = list(map(tuple, learnt["merges"]))
        tokenizer = Tokenizer(models.BPE(learnt["vocab"], merges, unk_token="<unk>", byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    else:
        tokenizer = Tokenizer(models.BPE(ignore_merges=kind != "qwen2"))
        # Learnt without splitting, so that its tokens straddle the places where a text should be split.
        tokenizer.pre_tokenizer = in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        options = {"special_tokens": specials, "initial_alphabet": in_bytes.alphabet(), "show_progress": False}
        tokenizer.train_from_iterator([TEXT, TEXT[:100] * 20], trainers.BpeTrainer(vocab_size=_LEARNT, **options))
        split = pre_tokenizers.Split(Regex(GGUF_PRE_TOKENIZER_SPLITS[kind]), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, in_bytes])
        tokenizer.decoder = decoders.ByteLevel()
    if kind == "gemma":
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    if kind == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer.to_str()


def save_tokenizer(folder, kind="qwen2", added=(), around="$A", template=None, **settings):
    """In place of the folder's own. `added` are special unless they are `AddedToken`s."""
    tokenizer = Tokenizer.from_str(_learnt(kind))
    tokenizer.add_tokens([AddedToken(each, special=True) if isinstance(each, str) else each for each in added])
    tokenizer.post_processor = processors.TemplateProcessing(around, special_tokens=[("<s>", 1), ("</s>", 2)])
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **roles | settings)
    wrapped.save_pretrained(folder)
    return wrapped


def as_in_phi3():
    return [
        AddedToken("</s>", rstrip=True, special=True),
        AddedToken("<|endoftext|>", special=True),
        *(AddedToken(text, rstrip=True, special=True) for text in CHATML),
    ]


def prompt_of(tokenizer, messages):
    if tokenizer.chat_template == TEMPLATES["parts"]:
        messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def update_json(path, **settings):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def gguf_file(folder):
    (file,) = folder.glob("*.gguf")
    return file


def metadata(file):
    return {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}


def program(name, variable):
    found = shutil.which(name, path=os.environ.get(variable))
    return found or unavailable(f"{name} is neither on the PATH nor in the folder that {variable} names")


def log_of(command, reaching, check=True, **variables):
    """llama.cpp exits without waiting for the thread that logs, so a run whose log stops short is repeated."""
    for _ in range(5):
        done = subprocess.run(command, capture_output=True, errors="replace", check=False, env=os.environ | variables)
        assert done.returncode == 0 or not check, done.stderr[-3000:]
        if reaching in (log := done.stdout + done.stderr):
            break
    assert reaching in log, log[-3000:]
    return log


@contextmanager
def serving(command, port, health, log, env=None):
    """Gives a function that posts to a route, or with no body gets it."""

    def ask(route, **body):
        request = Request(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode() if body else None)
        with build_opener(ProxyHandler({})).open(request) as response:
            return json.loads(response.read().decode(errors="replace"))

    def ready():
        assert server.poll() is None, log.read_text(errors="replace")
        with suppress(OSError):
            return ask(health)

    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, env=env)
    try:
        wait_for(ready)
        yield ask
    finally:
        server.terminate()  # Ollama then ends its own children.
        server.wait()
