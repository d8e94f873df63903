"""Jobs that are killed, starved of disk or cancelled at random moments, against the same jobs left alone.

python benchmarks/faults.py kills [COUNT]           50 by default
python benchmarks/faults.py disk FOLDER [COUNT]     fills FOLDER's disk 28 times, so give a small one of its own
python benchmarks/faults.py cancel [COUNT]          3 in a terminal and 3 in the app's queue

On Linux, this makes a small disk without root:
mkdir small && unshare -Urm sh -c 'mount -t tmpfs -o size=32m none small && python benchmarks/faults.py disk small'
"""

import itertools
import multiprocessing
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path

from measure import QUANTUI, Target, judge_targets

from quantui.cli import main as cli
from quantui.core import paths
from quantui.jobs.foreground import current_jobs
from quantui.jobs.queue import JobQueue
from quantui.jobs.store import Job, State, add_job, cancel_job
from quantui.methods.recipe import Recipe
from quantui.planning.job_spec import JobSpec
from quantui.results.record import read_record

CASES = (
    ("llama", "--method gptq"),
    ("llama", "--method awq --format awq"),
    ("llama", "--method rtn --format gptq"),
    ("llama", "--effort fast --format gguf"),
    ("llama", "--method awq --format float"),
    ("llama", "--effort fast --target-size 500kB"),
    ("qwen3_moe", "--effort fast"),
)
FAULTS_IN_A_JOB = 4
LARGEST_DISK = 1 << 30
# Attempts are forked from a process that has done the imports, so that faults land in the work and not before it.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["__main__", "quantui.pipeline.job", "transformers.models.llama.modeling_llama", "gguf"])
RANDOM = random.Random(0)


def make_model(folder: Path, family: str) -> None:
    sys.path.append(str(Path(__file__).parents[1]))
    from tests.models.tiny_configs import save_tiny_family
    from tests.tiny_models import save_tiny_model

    (save_tiny_model if family == "llama" else save_tiny_family)(folder, family, num_hidden_layers=4)


def run_command(arguments: list[str], home: Path, printed: Path) -> None:
    os.environ["QUANTUI_HOME"] = str(home)
    with printed.open("w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    sys.exit(cli.main(arguments))


def in_fork(target: Callable[..., None], *arguments: object) -> BaseProcess:
    process = FORKS.Process(target=target, args=arguments)
    process.start()
    return process


def model_in(scratch: Path, family: str) -> Path:
    if not (scratch / family).exists():
        in_fork(make_model, scratch / family, family).join()
    return scratch / family


class Trial:
    """One command, with its own output folder and state, run as often as it takes."""

    def __init__(self, arguments: list[str], disk: Path, scratch: Path) -> None:
        self.folder, self._printed = Path(tempfile.mkdtemp(dir=disk)), scratch / "printed.txt"
        self.output, self._home = self.folder / "result", self.folder / "home"
        self._arguments = [*arguments, "-o", str(self.output)]

    def start(self) -> BaseProcess:
        return in_fork(run_command, self._arguments, self._home, self._printed)

    @property
    def printed(self) -> str:
        return self._printed.read_text()

    @property
    def finished(self) -> bool:
        return (self.output / "quantui.json").exists()

    def job(self) -> Job | None:
        os.environ["QUANTUI_HOME"] = str(self._home)
        return next(iter(current_jobs()), None)

    def files(self) -> dict[str, bytes]:
        """All but the two that hold the time taken."""
        kept = (path for path in self.output.glob("[!.]*") if path.name not in ("quantui.json", "README.md"))
        return {path.name: path.read_bytes() for path in kept}

    def findings(self) -> object:
        record = read_record(self.output)
        return record.report, record.warnings


@dataclass(frozen=True)
class Unbroken:
    arguments: list[str]
    seconds: float
    files: dict[str, bytes]
    findings: object


def unbroken_runs(scratch: Path) -> Iterator[Unbroken]:
    (text := scratch / "text.txt").write_text("A short text to score each result on. " * 40)
    for family, options in CASES:
        arguments = ["quantize", str(model_in(scratch, family)), *options.split(), "--report-text", str(text)]
        arguments += ["--samples", "8", "--length", "128", "--threads", "1"]
        trial = Trial(arguments, scratch, scratch)
        process, started = trial.start(), time.monotonic()
        process.join()
        if process.exitcode:
            sys.exit(f"{arguments} failed:\n{trial.printed}")
        yield Unbroken(arguments, time.monotonic() - started, trial.files(), trial.findings())


def kill(process: BaseProcess, trial: Trial) -> None:
    process.kill()
    process.join()


def fill_disk(process: BaseProcess, trial: Trial) -> None:
    with suppress(OSError), (trial.folder / "ballast").open("wb", buffering=0) as ballast:
        while True:
            ballast.write(bytes(1 << 20))
    process.join()
    (trial.folder / "ballast").unlink(missing_ok=True)


def break_jobs(fault: Callable[[BaseProcess, Trial], None], count: int, disk: Path, scratch: Path) -> list[Target]:
    stops, faults, jobs = Counter[str](), Counter[str](), 0
    for wanted in itertools.cycle(unbroken_runs(scratch)):
        if stops.total() >= count:
            break
        trial, jobs = Trial(wanted.arguments, disk, scratch), jobs + 1
        last_stop = min(count, stops.total() + FAULTS_IN_A_JOB)
        while not trial.finished:
            process = trial.start()
            process.join(RANDOM.uniform(0, 0.7 * wanted.seconds) if stops.total() < last_stop else None)
            if broken := process.is_alive():
                fault(process, trial)
            if not process.exitcode:
                break
            if not broken:
                print(trial.printed)
                break
            stops[
                ["Starting", *re.findall(r"^(?!Error|Warning)([A-Z][a-z ]+): ", trial.printed, re.MULTILINE)][-1]
            ] += 1
            job = trial.job()
            loadable = (trial.output / "config.json").exists()
            faults["partial results that look finished"] += loadable and trial.files() != wanted.files
            faults["stopped jobs listed as running"] += bool(job and job.active)
            if fault is fill_disk:
                told = [trial.printed, *([job.error] if job else [])]
                unclear = [text for text in told if "Traceback" in text or "space" not in text]
                faults["messages that do not name the disk"] += len(unclear)
                print(*unclear, end="")
        faults["lost results"] += not trial.finished
        if trial.finished:
            faults["wrong results"] += (trial.files(), trial.findings()) != (wanted.files, wanted.findings)
        job = trial.job()
        done = re.findall(r"Block (\d+) of", job.log_tail() if job else "")
        faults["finished blocks done again"] += len(done) - len(set(done))
        shutil.rmtree(trial.folder)
    print(f"{stops.total()} stops in {jobs} jobs:", ", ".join(f"{stage} {n}" for stage, n in stops.most_common()))
    return [Target(name, number, most=0) for name, number in faults.items()]


def cancel_jobs(count: int, scratch: Path) -> list[Target]:
    """Whole processes here, since freeing their memory is part of the wait."""
    os.environ["QUANTUI_HOME"] = str(scratch / "home")
    model, terminal, queue = model_in(scratch, "llama"), [], []
    (text := scratch / "long.txt").write_text("A long text, which keeps the job busy. " * 20_000)

    def cancel_at_work() -> float:
        while not (busy := [job for job in current_jobs() if job.active and job.progress and job.progress.fraction]):
            time.sleep(0.1)
        time.sleep(RANDOM.uniform(0, 1))
        cancel_job(busy[0].id)
        return time.monotonic()

    for number in range(count):
        options = ["-o", scratch / f"result-{number}", "--calibration", text, "--samples", "1024"]
        with subprocess.Popen([*QUANTUI, "quantize", model, *options], stderr=subprocess.DEVNULL):
            asked = cancel_at_work()
        terminal.append(time.monotonic() - asked)
    with JobQueue():
        for _ in range(count):
            add_job(JobSpec(str(model), Recipe(calibration=(str(text),), samples=1024)))
            asked = cancel_at_work()
            while any(job.active for job in current_jobs()):
                time.sleep(0.01)
            queue.append(time.monotonic() - asked)
    return [
        Target("jobs that were not cancelled", sum(job.state is not State.CANCELLED for job in current_jobs()), most=0),
        Target("longest cancel in a terminal, s", max(terminal), most=2),
        Target("longest cancel in the queue, s", max(queue), most=2),
    ]


def main() -> None:
    os.environ.setdefault("QUANTUI_KERNEL_CACHE", str(paths.home() / "kernels"))
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        match sys.argv[1:]:
            case ["kills", *count]:
                targets = break_jobs(kill, int(*count or [50]), scratch, scratch)
            case ["disk", folder, *count] if shutil.disk_usage(folder).total <= LARGEST_DISK:
                targets = break_jobs(fill_disk, int(*count or [28]), Path(folder), scratch)
            case ["cancel", *count]:
                targets = cancel_jobs(int(*count or [3]), scratch)
            case _:
                sys.exit(__doc__)
    judge_targets(targets)


if __name__ == "__main__":
    main()
