import shutil
import subprocess
import sys

from quantui.engine.pool import ModelPool
from quantui.engine.worker import ModelOptions
from quantui.jobs.caller import Caller
from quantui.jobs.listings import Speed
from quantui.jobs.results import add_result, find_result
from quantui.jobs.sharing import API_CLIENT, ContentionMonitor, CpuSharing
from quantui.jobs.tasks import Tasks
from tests.jobs.in_thread import run_children_in_threads
from tests.jobs.waiting import PATIENCE_SECONDS, wait_for


def test_any_other_process_of_the_app_crowds_a_timed_one():
    spin = "import time\nwhile time.process_time() < 0.6: pass\nprint(flush=True)\ninput()"
    with subprocess.Popen([sys.executable, "-c", spin], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        timed, other = CpuSharing(ModelPool()).watch([child.pid]), CpuSharing(ModelPool()).watch([])
        child.stdout.readline()
        assert (timed.crowded, other.crowded) == (False, True)
        child.communicate(b"\n")


def test_a_speed_test_that_the_api_overlapped_is_not_kept(tiny_quantized, tmp_path, monkeypatch):
    def timed_beside_the_api(*_):
        wait_for(lambda: watches)  # A real process is still starting by then.
        with cpu.pool.use(ModelOptions(str(tmp_path)), API_CLIENT):
            return Speed(1.0, "torch", 1.0)

    cpu, watches = CpuSharing(ModelPool()), []
    cpu.watch = lambda timed: watches.append(ContentionMonitor(cpu, timed)) or watches[0]
    run_children_in_threads(monkeypatch)
    monkeypatch.setattr("quantui.jobs.tasks._timed", timed_beside_the_api)
    result = add_result(shutil.copytree(tiny_quantized(), tmp_path / "result"))
    task = Tasks(cpu).time(result, Caller())
    assert task.finished.wait(PATIENCE_SECONDS)
    assert "Other work used the CPU" in task.error
    assert find_result(result.name).listing.speed is None
