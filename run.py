"""Sets up .venv, then runs QuantUI or its tests.

python3 run.py [ARGUMENTS]        the `quantui` command; with no arguments, the web app
python3 run.py test [ARGUMENTS]   the linters, mypy and pytest, which gets the arguments
"""

# This file keeps to the syntax of Python 3.6, so that an old Python gets as far as the message.
import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(f"QuantUI needs Python 3.11 or newer, and this is {sys.version.split()[0]}. Try: python3.11 run.py")

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
SCRIPTS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = str(SCRIPTS / "python")
PIP = [PYTHON, "-m", "pip", "--disable-pip-version-check", "--no-input"]
UNFINISHED = VENV / "first-setup-unfinished"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
LOOKUP_SECONDS = 10


def main(arguments: list[str]) -> int:
    if arguments[:1] == ["test"]:
        set_up(["app", "test"])
        return run_checks(arguments[1:])
    set_up(["app"])
    command = [str(SCRIPTS / "quantui"), *arguments]
    if os.name != "nt":
        os.execv(command[0], command)  # signals then reach the app itself
    return subprocess.call(command)


def set_up(parts: list[str]) -> None:
    inputs = [(ROOT / name).read_bytes() for name in ("requirements.txt", "pyproject.toml")]
    digest = hashlib.sha256(b"".join([os.fsencode(ROOT), *inputs])).hexdigest()
    stamps = [VENV / f"quantui-{part}.stamp" for part in parts]
    if shutil.which(PYTHON) and all(stamp.is_file() and stamp.read_text() == digest for stamp in stamps):
        return

    say(f"Setting up {VENV}. The first time takes a few minutes.")
    for stamp in VENV.glob("quantui-*.stamp"):
        stamp.unlink()
    if UNFINISHED.exists() or not shutil.which(PYTHON):
        create_environment()
    if not output([*PIP, "--version"]):
        remedy = "On Debian or Ubuntu, install python3-venv"
        require([PYTHON, "-m", "ensurepip"], f"This Python cannot install pip. {remedy}")
        install("--upgrade", "pip")
    install(*hold_torch(), "--editable", f"{ROOT}[test]" if "test" in parts else str(ROOT))
    UNFINISHED.unlink(missing_ok=True)
    for stamp in stamps:
        stamp.write_text(digest)


def create_environment() -> None:
    """A first set-up that was cut short starts afresh, since pip trusts a package that is half there."""
    VENV.mkdir(exist_ok=True)
    UNFINISHED.touch()
    for name in (SCRIPTS.name, "lib", "Lib"):
        shutil.rmtree(VENV / name, ignore_errors=True)
    require(
        [sys.executable, "-m", "venv", "--without-pip", str(VENV)], f"Could not create {VENV}. Mend the fault above"
    )


def hold_torch() -> list[str]:
    """Installs a CPU build of torch where one is called for, and returns the requirement that keeps it."""
    if sys.platform != "linux" or output(["nvidia-smi", "--list-gpus"]):  # elsewhere, PyPI's torch has no CUDA
        return []
    installed = output([PYTHON, "-c", "import importlib.metadata as m; print(m.version('torch'))"]).strip()
    if installed and is_supported(installed):
        return []
    cpu_index = ["--index-url", os.environ.get("QUANTUI_TORCH_INDEX") or CPU_INDEX]
    listed = [(version, source) for source in ([], cpu_index) for version in torch_versions(source)]
    if not listed:  # a passing fault must not end in the CUDA build
        sys.exit("pip finds no torch for this Python. Check the connection and pip's settings, then run this again.")
    offers = [(version, source) for version, source in listed if version.endswith("+cpu") and is_supported(version)]
    if not offers:
        say("No CPU build of torch is on offer, so pip will take the default build, which may bring gigabytes of CUDA.")
        return []
    version, source = max(offers, key=lambda offer: release(offer[0]))
    install("--no-deps", *source, f"torch=={version}")  # everything else comes from pip's own sources
    return [f"torch=={version}"]


def torch_versions(source: list[str]) -> list[str]:
    listing = output([*PIP, "index", "versions", "torch", "--retries=0", f"--timeout={LOOKUP_SECONDS}", *source])
    return "".join(re.findall(r"Available versions:(.*)", listing)).replace(",", " ").split()


def is_supported(version: str) -> bool:
    requirements = (ROOT / "requirements.txt").read_text(encoding="utf-8")
    lowest, beyond = re.findall(r"^torch>=([\d.]+),<([\d.]+)", requirements, re.MULTILINE)[0]
    return release(lowest) <= release(version) < release(beyond)


def release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version.partition("+")[0])]


def run_checks(pytest_arguments: list[str]) -> int:
    if not (os.environ.get("QUANTUI_TEST_BROWSER") or any(map(shutil.which, ("chromium-headless-shell", "chromium")))):
        remedy = "Install chromium, or set QUANTUI_TEST_BROWSER to the path of Chrome"
        require([PYTHON, "-m", "playwright", "install", "chromium"], f"The tests' browser did not download. {remedy}")
    files = [file for folder in ("kernels", "tests", "benchmarks") for file in (ROOT / folder).rglob("*")]
    sources = [str(file) for file in files if file.suffix in (".cpp", ".h")]
    checks = {
        "ruff check": [PYTHON, "-m", "ruff", "check"],
        "ruff format": [PYTHON, "-m", "ruff", "format", "--check"],
        "clang-format": [str(SCRIPTS / "clang-format"), "--dry-run", "--Werror", *sources],
        "import-linter": [str(SCRIPTS / "lint-imports"), "--no-cache"],
        "pytest": [PYTHON, "-m", "pytest", "--numprocesses=auto", "--maxprocesses=4", *pytest_arguments],
    }
    # Beside the others, since its first run keeps one core busy for a minute.
    mypy = subprocess.Popen([PYTHON, "-m", "mypy"], cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    failed = []
    for name, command in checks.items():
        say(name)
        if subprocess.call(command, cwd=ROOT):
            failed.append(name)
    say("mypy")
    print(os.fsdecode(mypy.communicate()[0]), end="", flush=True)
    if mypy.returncode:
        failed.append("mypy")
    say(f"Failed: {', '.join(failed)}." if failed else "All checks passed.")
    return 1 if failed else 0


def install(*arguments: str) -> None:
    require([*PIP, "install", *arguments], "pip failed, for the reason above. Check the connection and the free disk")


def require(command: list[str], failure: str) -> None:
    if subprocess.call(command, stdout=sys.stderr):  # stdout is kept for the command's own answer, such as --json
        sys.exit(f"{failure}, then run this command again.")


def output(command: list[str]) -> str:
    """What a command prints, or "" if it is missing, fails or hangs."""
    try:
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=6 * LOOKUP_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return ""


def say(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
