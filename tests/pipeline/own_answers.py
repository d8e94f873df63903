"""A tiny model, and a task that it passes in full."""

import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def write_task(path, rows):
    path.write_text("".join(json.dumps({"prompt": prompt, "expected": answer}) + "\n" for prompt, answer in rows))
    return path


@torch.no_grad()
def model_and_task(tiny, folder):
    """The model answers with a letter that depends on the prompt. The task expects the one that transformers gives."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny), AutoTokenizer.from_pretrained(tiny)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    model.lm_head.weight[[not "a" <= tokenizer.decode(token) <= "z" for token in range(len(tokenizer))]] = 0
    for part in (model, tokenizer):
        part.save_pretrained(folder / "speller")
    endings = torch.randint(48, 123, (100, 12), generator=torch.Generator().manual_seed(0)).tolist()
    prompts = [f"secret {bytes(ending).decode()}" for ending in endings]
    best = model.float()(tokenizer(prompts, return_tensors="pt").input_ids).logits[:, -1].topk(2)
    rows = [
        (prompt, tokenizer.decode(token))
        for prompt, (first, second), (token, _) in zip(prompts, best.values, best.indices, strict=True)
        if first - second > 0.05  # A near tie may fall either way.
    ]
    return folder / "speller", write_task(folder / "merger.jsonl", rows[:40])
