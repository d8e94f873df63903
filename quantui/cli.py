"""The `quantui` command."""

import json
import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import quantui
from quantui.errors import QuantUIError
from quantui.runtime.reply import Sampling
from quantui.terminal import summaries
from quantui.terminal.arguments import build_parser
from quantui.terminal.bars import progress_bars
from quantui.terminal.chat import converse, printable, stream_reply
from quantui.units import format_size


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(build_parser().parse_args(arguments))
    command, host, port, auth = (options.pop(key) for key in ("command", "host", "port", "auth"))
    logging.basicConfig(format="Warning: %(message)s", level=logging.WARNING)
    try:
        if command is None:
            _serve(host, port, auth)
        else:
            _COMMANDS[command](options.pop("json"), **options)
    except QuantUIError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        return 130
    return 0


def _serve(host: str, port: int | None, auth: str | None) -> None:
    from quantui.web.server import serve

    user, _, password = (auth or "").partition(":")
    serve(host, port, None if auth is None else (user, password))


def _show(as_json: bool, result: Any, summary: Callable[[Any], str]) -> None:
    print(json.dumps(asdict(result), default=str) if as_json else printable(summary(result)))


def _probe(as_json: bool) -> None:
    _show(as_json, quantui.probe(), summaries.of_probe)


def _plan(as_json: bool, report_text: str | None = None, **options: Any) -> None:
    _show(as_json, quantui.plan(**options), summaries.of_plan)


def _quantize(as_json: bool, **options: Any) -> None:
    with progress_bars() as on_progress:
        result = quantui.quantize(**options, on_progress=on_progress)
    _show(as_json, result, summaries.of_result)


def _convert(as_json: bool, **options: Any) -> None:
    with progress_bars() as on_progress:
        result = quantui.convert(**options, on_progress=on_progress)
    _show(as_json, result, lambda done: f"Saved {format_size(done.size_bytes)} to {done.output}")


def _eval(as_json: bool, **options: Any) -> None:
    with progress_bars() as on_progress:
        report = quantui.evaluate(**options, on_progress=on_progress)
    _show(as_json, report, summaries.of_report)


def _chat(as_json: bool, prompt: str | None = None, system: str | None = None, **options: Any) -> None:
    if as_json and prompt is None:
        raise QuantUIError("--json prints a single reply. Give the message with --prompt.")
    settings = {key: options.pop(key) for key in asdict(Sampling()) if key in options}
    Sampling(**settings)  # A bad setting should not wait for the model to load.
    with progress_bars() as on_progress:
        model = quantui.load(**options, on_progress=on_progress)
    opening = [{"role": "system", "content": system}] if system else []
    if prompt is None:
        converse(model, opening, settings)
    elif as_json:
        reply = asdict(model.chat([*opening, {"role": "user", "content": prompt}], **settings))
        print(json.dumps({key: value for key, value in reply.items() if key != "delta"}))
    else:
        stream_reply(model, [*opening, {"role": "user", "content": prompt}], settings)


def _bench(as_json: bool, **options: Any) -> None:
    from quantui.runtime.bench import bench

    _show(as_json, bench(**options), summaries.of_bench)


_COMMANDS: dict[str, Callable[..., None]] = {
    "probe": _probe,
    "plan": _plan,
    "quantize": _quantize,
    "convert": _convert,
    "eval": _eval,
    "chat": _chat,
    "bench": _bench,
}
