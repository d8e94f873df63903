import pytest
import torch

from quantui.formats.reader import Checkpoint
from quantui.methods.recipe import Recipe
from quantui.models.streamed import StreamedModel
from quantui.pipeline import sensitivity
from quantui.pipeline.backward import positions
from quantui.pipeline.sensitivity import Sensitivities
from tests.pipeline.test_resume import Stop, power_cuts

WINDOWS = torch.randint(200, (5, 16), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def measure(tiny_model, monkeypatch):
    """Gives all that a backward pass in rounds of `size` windows leaves in a folder."""
    model = StreamedModel(Checkpoint.open(tiny_model()), torch.device("cpu"))

    @torch.no_grad()
    def run(folder, size, step=lambda: None):
        monkeypatch.setattr(sensitivity, "windows_per_round", lambda length: size)
        folder.mkdir(exist_ok=True)
        kept = Sensitivities(folder, model)
        kept.measure(WINDOWS, Recipe(effort="best"), step)
        found = [kept.load(*place) for place in positions(model)]
        return [list(kept.embedding_gradients), *((each.costs, each.token_weights) for each in found)]

    return run


def test_rounds_find_what_one_pass_does_with_fewer_inputs_on_disk(measure, tmp_path):
    def run(size):
        folder, held = tmp_path / str(size), []
        found = measure(folder, size, lambda: held.append(sum(path.stat().st_size for path in folder.glob("*inputs*"))))
        return found, held, sorted(path.name for path in folder.iterdir())

    (whole, at_once, files), (summed, in_rounds, left) = run(5), run(2)
    torch.testing.assert_close(summed, whole, rtol=1e-5, atol=1e-6)
    assert len(in_rounds) == 3 * len(at_once)
    assert max(in_rounds) == pytest.approx(2 / 5 * max(at_once), rel=0.02)
    assert left == files


def test_after_a_power_cut_each_round_counts_once(measure, tmp_path):
    with power_cuts(tmp_path / "whole", tmp_path) as copies:
        whole = measure(tmp_path / "whole", 2)
    assert len(copies) > 30
    for copy in copies[::3]:
        torch.testing.assert_close(measure(copy, 2), whole, rtol=0, atol=0)


def test_a_pass_that_was_begun_without_rounds_ends_without(measure, tmp_path):
    def stop():
        raise Stop

    with pytest.raises(Stop):
        measure(tmp_path / "broken", 5, stop)
    torch.testing.assert_close(measure(tmp_path / "broken", 2), measure(tmp_path / "whole", 5), rtol=0, atol=0)
