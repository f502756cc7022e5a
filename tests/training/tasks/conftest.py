import pytest

from mirepr.training.loop import checkpoints
from mirepr.training.loop.module import EpochModule


@pytest.fixture(autouse=True)
def _pictures_only_where_marked(request, monkeypatch):
    """Drawing them takes longer than these runs do."""
    if not request.node.get_closest_marker("pictures"):
        for name in ("draw_map", "draw_neighbours", "draw_views"):
            monkeypatch.setattr(f"mirepr.training.tasks.train.task.{name}", lambda *_: None)
        monkeypatch.setattr("mirepr.training.loop.fitting.plot_curves", lambda *given: given[-1].touch())


@pytest.fixture
def at_step(monkeypatch):
    """Calls a function on the module before one step of training, with a checkpoint after every epoch."""
    monkeypatch.setattr(checkpoints, "_CHECKPOINT_TIME_SHARE", 1e9)
    original = EpochModule.training_step

    def arrange(epoch, step, action):
        def training_step(module, views, index):
            if (len(module.history), index) == (epoch, step):
                monkeypatch.setattr(EpochModule, "training_step", original)
                action(module)
            return original(module, views, index)

        monkeypatch.setattr(EpochModule, "training_step", training_step)

    return arrange


@pytest.fixture
def stopped(at_step):
    """Makes a call that is interrupted at the start of its second epoch, or of another."""

    def interrupt(_):
        raise KeyboardInterrupt

    def stop(call, epoch=1):
        at_step(epoch, 0, interrupt)
        with pytest.raises(KeyboardInterrupt):
            call()

    return stop
