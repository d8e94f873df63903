import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from quantui.core.errors import QuantUIError
from quantui.distributed.options import ClusterOptions, check_ray
from quantui.distributed.resources import allocate_workers
from quantui.distributed.sources import SourceRef
from quantui.models.padding import pad_mlps
from quantui.sources.source import inspect_source


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


def running(monkeypatch, *names):
    monkeypatch.setattr("psutil.process_iter", lambda fields: [SimpleNamespace(info={"name": name}) for name in names])


def test_without_the_extra_the_install_command_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(QuantUIError, match=r'pip install "\.\[ray\]"'):
        check_ray("local")


def test_checking_an_address_imports_neither_ray_nor_torch():
    code = "import sys; from quantui.distributed.options import check_ray; check_ray('local'); print(*sys.modules)"
    assert not {"ray", "torch"} & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_addresses_as_people_paste_them(listener, monkeypatch):
    running(monkeypatch, "raylet")
    address = f"127.0.0.1:{listener.getsockname()[1]}"
    typed = [" Local ", "AUTO", f"'{address}'", f"{address}/\n"]
    assert list(map(check_ray, typed)) == ["local", "auto", address, address]


@pytest.mark.parametrize("typed", ["", ":1", "127.0.0.1:port", "127.0.0.1:70000", "127.0.0.1 1", "ray://127.0.0.1:1"])
def test_what_is_no_address_is_refused_without_connecting(typed, monkeypatch):
    monkeypatch.setattr("socket.create_connection", lambda *arguments: pytest.fail("It tried to connect."))
    with pytest.raises(QuantUIError, match="Give `local`, or the HOST:PORT"):
        check_ray(typed)


def test_a_dead_address_is_refused():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        with pytest.raises(QuantUIError, match="No Ray cluster answers"):
            check_ray(f"127.0.0.1:{held.getsockname()[1]}")


def test_a_machine_outside_the_cluster_is_told_how_to_join(listener, monkeypatch):
    running(monkeypatch, "python", None)
    address = f"127.0.0.1:{listener.getsockname()[1]}"
    with pytest.raises(QuantUIError, match=f"ray start --address={address}"):
        check_ray(address)


def node(name, alive=True, **resources):
    return {"NodeID": name, "NodeManagerHostname": name, "Alive": alive, "Resources": resources}


MIXED = [node("head"), node("cpu", CPU=8.0), node("gpus", CPU=5.0, GPU=2.0), node("gone", False, CPU=8.0, GPU=8.0)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [("gpus", 2, True)] * 2),
        ({"threads": 1}, [("gpus", 1, True)] * 2),
        ({"device": "cpu"}, [("cpu", 8, False), ("gpus", 5, False)]),
        ({"device": "cpu", "threads": 4}, [("cpu", 4, False)] * 2 + [("gpus", 4, False)]),
        ({"device": "cpu", "threads": 6}, [("cpu", 6, False), ("gpus", 5, False)]),
    ],
)
def test_a_worker_for_each_gpu_or_each_share_of_cores(options, expected):
    assert [
        (each.host, each.cores, each.gpu) for each in allocate_workers(MIXED, ClusterOptions("auto", **options))
    ] == expected


@pytest.mark.parametrize(("nodes", "device", "cause"), [(MIXED[:2], "cuda", "no GPU"), (MIXED[:1], "auto", "a core")])
def test_a_cluster_without_what_the_job_needs_is_refused(nodes, device, cause):
    with pytest.raises(QuantUIError, match=cause):
        allocate_workers(nodes, ClusterOptions("auto", device))


def test_a_worker_refuses_a_folder_that_is_missing_or_holds_other_weights(model_copy):
    folder = model_copy()
    reference = SourceRef.of(inspect_source(folder))
    assert reference.find() == inspect_source(folder)
    shutil.rmtree(folder)
    with pytest.raises(QuantUIError, match="is not there"):
        reference.find()
    model_copy(edit=lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].mul_(1.1))
    with pytest.raises(QuantUIError, match="holds another model"):
        reference.find()


def test_a_worker_pads_the_model_as_the_driver_did(tiny_model):
    padded = pad_mlps(inspect_source(tiny_model()), {"intermediate_size": 384})
    assert SourceRef.of(padded).find() == padded
