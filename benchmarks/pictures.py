"""Whether a quantized vision model describes pictures as its original does in transformers, and how soon."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from measure import Target, judge_targets, print_table
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

import quantui
from quantui.engine.request import request_of
from quantui.engine.sequence import sequences_of

PROMPTS = {"briefly": "Describe this picture.", "in detail": "Describe this picture in detail."}


def shapes() -> Image.Image:
    image = Image.new("RGB", (640, 160), "white")
    draw = ImageDraw.Draw(image)
    draw.ellipse((100, 20, 220, 140), "red")
    draw.rectangle((400, 20, 520, 140), "blue")
    return image


def sign() -> Image.Image:
    image = Image.new("RGB", (640, 160), "yellow")
    ImageDraw.Draw(image).text((320, 80), "ROAD CLOSED", "black", ImageFont.load_default(72), anchor="mm")
    return image


def house() -> Image.Image:
    image = Image.new("RGB", (640, 480), "skyblue")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 360, 640, 480), "green")
    draw.ellipse((500, 40, 600, 140), "yellow")
    draw.rectangle((180, 220, 400, 400), "white")
    draw.polygon([(160, 220), (290, 110), (420, 220)], "darkred")
    draw.rectangle((265, 310, 315, 400), "saddlebrown")
    return image


PICTURES = {each.__name__: each for each in (shapes, sign, house)}


@torch.no_grad()
def compare(
    original: Any, processor: Any, model: Any, floats: Any, image: Image.Image, question: str, tokens: int
) -> dict[str, float]:
    messages = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": question}]}]
    started = time.perf_counter()
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    made = original.generate(
        **inputs, do_sample=False, max_new_tokens=tokens, output_logits=True, return_dict_in_generate=True
    )
    middle = time.perf_counter()
    reply = model.chat(messages, temperature=0, repetition_penalty=1, max_tokens=tokens)
    seconds = time.perf_counter() - middle, middle - started
    theirs = made.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    print(f"transformers: {processor.decode(theirs, skip_special_tokens=True)!r}\nQuantUI:      {reply.text!r}")

    prompt = sequences_of(model._processor, 0, request_of(messages))[1][0].tokens
    wanted = torch.cat(made.logits).log_softmax(1)
    given, control = (each.logits(prompt + theirs[:-1])[len(prompt) - 1 :].log_softmax(1) for each in (model, floats))
    kl, control_kl = ((wanted.exp() * (wanted - each)).sum(1) for each in (given, control))
    ours = reply.tokens + theirs[-1:] * (reply.finish_reason == "stop")
    return {
        "prompt tokens": len(prompt),
        "reply tokens": len(theirs),
        "same until": next(
            (at for at, pair in enumerate(zip(ours, theirs, strict=False)) if len({*pair}) > 1), len(theirs)
        ),
        "top-1": float((wanted.argmax(1) == given.argmax(1)).float().mean()),
        "mean KL": float(kl.mean()),
        "median KL": float(kl.median()),
        "worst KL": float(kl.max()),
        "unquantized KL": float(control_kl.mean()),
        "time/transformers'": seconds[0] / seconds[1],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--result", type=Path, help="one that is already quantized, in place of plain 8-bit rounding")
    parser.add_argument("--pictures", nargs="+", choices=PICTURES, default=list(PICTURES))
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--tokens", type=int, default=48)
    options = parser.parse_args()

    processor = AutoProcessor.from_pretrained(options.model)
    original = AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as scratch:
        result = options.result or quantui.quantize(options.model, scratch, method="rtn", bits=8, report=False).output
        model, floats = quantui.load(result, backend=options.backend), quantui.load(options.model)
        rows = {
            f"{name}, {manner}": compare(original, processor, model, floats, PICTURES[name](), question, options.tokens)
            for name in options.pictures
            for manner, question in PROMPTS.items()
        }
    print_table(rows)
    bounds = {"mean KL": 0.01, "unquantized KL": 1e-4}
    judge_targets(Target(f"{name}, {key}", rows[name][key], most=most) for name in rows for key, most in bounds.items())


if __name__ == "__main__":
    main()
