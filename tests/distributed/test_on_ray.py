"""Whole jobs on real Ray nodes. A worker takes seconds to start, so most tests share theirs."""

import sys
from contextlib import nullcontext
from dataclasses import replace
from ipaddress import ip_address

import psutil
import pytest
import torch
from safetensors.torch import load_file

from quantui.api import run_spec
from quantui.core.environment import environment
from quantui.core.errors import QuantUIError
from quantui.core.tracker import ALLOCATING, MEASURING, QUANTIZING
from quantui.distributed.options import ClusterOptions
from quantui.methods.recipe import Recipe
from quantui.pipeline import blocks, sensitivity
from quantui.pipeline.job import run_job
from quantui.planning.job_spec import JobSpec
from tests.models.tiny_configs import save_tiny_family

ray = pytest.importorskip("ray")

from benchmarks.loopback import loopback_cluster, workers_on  # noqa: E402
from quantui.distributed.executor import open_ray_executor  # noqa: E402
from quantui.distributed.worker import CONCURRENCY_GROUPS  # noqa: E402

SMALL = {"samples": 10, "length": 256, "group_size": 32}
# Rounding is chaotic, and a tiny model has few weights to average that over.
KL_TOLERANCE = 0.08


def weights(result):
    return load_file(result.output / "model.safetensors")


def when(stage, done, act):
    """An `on_progress` that acts once, and keeps the stage's counts."""

    def on_progress(progress):
        if progress.stage == stage:
            on_progress.counts.append(progress.done)
            if on_progress.counts.count(done) == 1 and progress.done == done:
                act()

    on_progress.counts = []
    return on_progress


class TestTwoNodes:
    @pytest.fixture(scope="class")
    @staticmethod
    def started():
        with (
            environment(RAY_health_check_period_ms="300"),  # Five checks must fail before a node counts as dead.
            loopback_cluster(nodes=2) as cluster,
            open_ray_executor(ClusterOptions(cluster.address, "cpu")) as executor,
        ):
            yield cluster, executor

    @pytest.fixture
    def cluster(self, started):
        return started[0]

    @pytest.fixture
    def both(self, started, tiny_model, tmp_path):
        """Runs a job here, then on the cluster."""

        def run(recipe, model=None, report=True, on_progress=None):
            spec = JobSpec(model or tiny_model("qwen2"), recipe, report=report)
            here = run_job(spec, tmp_path / "here")
            return here, run_job(spec, tmp_path / "on_ray", on_progress, lambda: nullcontext(started[1]))

        return run

    def test_folded_floats_come_back_from_the_workers(self, both, tiny_model):
        here, on_ray = both(Recipe(method="awq", format="float", **SMALL), report=False)
        norm = "model.layers.1.input_layernorm.weight"
        assert not torch.equal(weights(on_ray)[norm], load_file(tiny_model("qwen2") / "model.safetensors")[norm])
        torch.testing.assert_close(weights(on_ray), weights(here), rtol=0.02, atol=1e-4)

    def test_a_size_target_is_shared_out_alike(self, both, monkeypatch):
        watch, losses, choose = when(ALLOCATING, 0, lambda: None), [], blocks.allocate
        monkeypatch.setattr(blocks, "allocate", lambda *given: losses.append(given[1]) or choose(*given))
        recipe = Recipe(effort="fast", target_size=330_000, **SMALL)
        here, on_ray = both(recipe, report=False, on_progress=watch)
        assert losses[1].keys() == losses[0].keys()
        for module, by_width in losses[0].items():
            assert losses[1][module] == pytest.approx(by_width, rel=0.25)
        assert on_ray.size_bytes == pytest.approx(here.size_bytes, rel=0.02)
        assert watch.counts == [0, 1, 2]

    def test_several_sizes_share_the_workers(self, started, tiny_model, tmp_path):
        recipe = Recipe(effort="fast", format="gguf", gguf_type="Q5_K_M", samples=4, length=512)
        spec, watch = JobSpec(tiny_model("qwen2"), recipe, more_sizes=("Q3_K_S",)), when(MEASURING, 0, lambda: None)
        small, large = run_job(spec, tmp_path, watch, lambda: nullcontext(started[1])).sizes
        assert (small.name, large.name, watch.counts) == ("Q3_K_S", "Q5_K_M", [0, 1, 2, 3, 4])
        assert small.report.kl > 1.5 * large.report.kl

    def test_a_workers_refusal_reaches_the_user(self, both, monkeypatch):
        monkeypatch.setattr("quantui.distributed.sources._digest", lambda source: "the driver's")
        with pytest.raises(QuantUIError, match=r"^On the worker at .* holds another model there\."):
            both(Recipe(method="awq", effort="fast", **SMALL), report=False)

    def test_experts_come_back_from_the_workers_that_solved_them(self, both, tmp_path):
        save_tiny_family(tmp_path / "source", "deepseek_v3", num_hidden_layers=2)
        here, on_ray = both(Recipe(**SMALL), tmp_path / "source")
        assert weights(on_ray).keys() == weights(here).keys()
        assert on_ray.warnings == here.warnings
        assert on_ray.report.kl == pytest.approx(here.report.kl, rel=KL_TOLERANCE)

    @pytest.mark.slow
    def test_kept_layers_and_a_calibrated_head_come_back(self, both, tiny_model):
        here, on_ray = both(Recipe(keep=("layers.0.mlp", "o_proj=8", "lm_head=4"), **SMALL))
        kept = "model.layers.0.mlp.up_proj.weight"
        assert torch.equal(weights(on_ray)[kept], load_file(tiny_model("qwen2") / "model.safetensors")[kept])
        assert weights(on_ray).keys() == weights(here).keys()
        assert on_ray.report.kl == pytest.approx(here.report.kl, rel=KL_TOLERANCE)

    def test_the_job_outlives_a_whole_node_and_repeats_one_block(self, both, cluster, caplog):
        caplog.set_level("INFO", "quantui")
        (node,) = cluster.worker_nodes
        watch = when(QUANTIZING, 1, lambda: cluster.remove_node(node, allow_graceful=False))
        here, on_ray = both(Recipe(**SMALL), on_progress=watch)
        assert "was lost while quantizing block 2" in caplog.text
        assert "Going back to the start of block 2" in caplog.text
        assert watch.counts == [0, 1, 2]
        assert on_ray.report.kl == pytest.approx(here.report.kl, rel=KL_TOLERANCE)

    def test_a_killed_worker_is_replaced_and_the_summed_pass_goes_on(self, both, cluster, caplog, monkeypatch):
        branches, backward = [], sensitivity._summed

        def counted(windows, path, first):
            yield from backward(windows, path, first)
            branches.append(path)

        monkeypatch.setattr(sensitivity, "_summed", counted)
        watch = when(MEASURING, 3, lambda: workers_on(cluster.head_node)[0].kill())
        both(Recipe(effort="fast", **SMALL), report=False, on_progress=watch)
        assert "was lost while measuring sensitivity" in caplog.text
        assert watch.counts == [0, 1, 2, 3, 4]
        assert len(branches) == len(set(branches)) == 2 * 4


@pytest.mark.skipif(sys.platform != "linux", reason="The pretend GPUs need Triton.")
def test_two_local_gpus_work_in_private_until_a_cancel_and_the_job_resumes_without_them(
    tiny_model, tmp_path, scratch_home, monkeypatch
):
    from tests.distributed.pretend_worker import PretendWorker

    monkeypatch.setattr("quantui.distributed.connection.probe_gpus", lambda: (["first", "second"], ""))
    monkeypatch.setattr(
        "quantui.distributed.worker_group._Actor", ray.remote(concurrency_groups=CONCURRENCY_GROUPS)(PretendWorker)
    )
    monkeypatch.setenv("RAY_AUTH_TOKEN", "f" * 64)  # Or Ray would write one in the user's home.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    spec = JobSpec(tiny_model(), Recipe(effort="fast", **SMALL | {"samples": 5}), report=False)
    earlier, started = set(), []
    earlier.update(psutil.Process().children(recursive=True))

    def inspect_and_cancel():
        started.extend(set(psutil.Process().children(recursive=True)) - earlier)
        sockets = [each for process in started for each in process.net_connections()]
        assert any(each.status == psutil.CONN_LISTEN for each in sockets)
        for address in (ip_address(end.ip) for each in sockets for end in (each.laddr, each.raddr) if end):
            assert (getattr(address, "ipv4_mapped", None) or address).is_loopback
        assert not any("dashboard.py" in " ".join(process.cmdline()) for process in started)
        assert list((scratch_home / "workers").iterdir())
        assert sorted(path.name for path in scratch_home.glob("used-*")) == ["used-0", "used-1"]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_spec(replace(spec, ray="local"), tmp_path / "out", when(QUANTIZING, 1, inspect_and_cancel))
    left = psutil.wait_procs(started, timeout=60)[1]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)
    assert not list((scratch_home / "workers").iterdir())
    assert run_job(spec, tmp_path / "out").resumed_blocks == 1
