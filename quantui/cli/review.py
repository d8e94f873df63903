"""Shows what is about to be published, and asks if someone is there to answer."""

import sys

from quantui.cli.chat import printable
from quantui.core.errors import QuantUIError
from quantui.core.units import format_size
from quantui.results.shared_files import Shared


def review_upload(shared: Shared, *, repo: str, private: bool, asks: bool) -> None:
    lines = [f"To upload to {repo}, {'in private' if private else 'in PUBLIC'}:"]
    lines += [f"{format_size(file.size):>10}  {name}" for name, file in shared.files.items()]
    if shared.left_out:
        lines += [f"Left out, since no runtime needs them: {', '.join(shared.left_out)}"]
    print(printable("\n".join(lines)), file=sys.stderr)
    if asks and sys.stdin and sys.stdin.isatty() and sys.stderr.isatty():
        print("Upload these? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise QuantUIError("Nothing was uploaded. Answer y to publish, or add --yes.")
