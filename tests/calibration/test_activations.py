import pytest
import torch

from quantui.calibration.activations import Activations, Store


@pytest.mark.parametrize(("budget", "files"), [(0, 4), (2 * 96, 2), (10**6, 0)])
def test_batches_beyond_the_budget_go_to_disk_and_come_back_whole(tmp_path, budget, files):
    store = Store(tmp_path, budget, torch.device("cpu"))
    batches, activations = torch.randn(4, 2, 3, 4), Activations(store)
    for batch in batches:
        activations.append(batch)
    for number, batch in enumerate(activations):
        activations[number] = batch + 1

    assert torch.equal(torch.stack(list(activations)), batches + 1)
    assert len(list(tmp_path.iterdir())) == files
    activations.clear()
    assert store.free_bytes == budget
    assert not list(tmp_path.iterdir())
