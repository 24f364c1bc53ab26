import warnings

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from lhopt_env import LHOpt

accelerate = pytest.importorskip("accelerate")

from lhopt_env.integrations.accelerate import use_lhopt  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


@pytest.fixture
def prepare(problem):
    def make(rows, **settings):
        accelerator = accelerate.Accelerator(cpu=True, **settings)
        return accelerator, *accelerator.prepare(problem.model(), DataLoader(rows, problem.batch_size))

    return make


def train(accelerator, model, loader, optimizer, epochs=1):
    for batch in (batch for _ in range(epochs) for batch in loader):
        with accelerator.accumulate(model):
            accelerator.backward(model(batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
    return model


def test_prepared_it_equals_the_plain_loop_and_points_out_accumulation(problem):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = problem.model()
    model, optimizer, loader = accelerator.prepare(model, LHOpt(model, 15), DataLoader(problem.rows(10), 8))
    with pytest.warns(UserWarning, match="total_steps=15 stands for 30 batches"):
        train(accelerator, model, loader, optimizer, 3)
    expected = problem.plain(problem.rows(10), 3, 2)[0]
    assert torch.equal(problem.weights(model), problem.weights(expected))


def test_the_helper_fills_in_the_budget_and_passes_the_loss(problem, policy, prepare):
    accelerator, model, loader = prepare(problem.rows(15), gradient_accumulation_steps=2)
    optimizer = use_lhopt(accelerator, model, loader, epochs=3, policy=policy)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*LHOpt")
        train(accelerator, model, loader, optimizer, 3)
    expected = problem.plain(problem.rows(15), 3, 2, policy=policy)
    assert torch.equal(problem.weights(model), problem.weights(expected[0]))
    assert optimizer.optimizer.history == expected[1].history


def test_with_a_grad_scaler(problem, policy, prepare):
    accelerator, model, loader = prepare(problem.rows(20))
    # Accelerate makes one only on a GPU.
    accelerator.scaler = torch.amp.GradScaler("cpu")
    train(accelerator, model, loader, use_lhopt(accelerator, model, loader, policy=policy))
    assert torch.equal(problem.weights(model), problem.weights(problem.plain(problem.rows(20), policy=policy)[0]))


def test_resuming_is_exact(problem, policy, prepare, tmp_path):
    def begin():
        parts = prepare(problem.rows(7, poisoned=0.15))
        return *parts, use_lhopt(*parts, epochs=3, policy=policy, accumulation=4)

    first, second = begin(), begin()
    train(*first)
    first[0].save_state(tmp_path)
    second[0].load_state(tmp_path)
    assert torch.equal(problem.weights(train(*second, 2)), problem.weights(train(*first, 2)))
    assert second[3].optimizer.history == first[3].optimizer.history


def test_poisoned_batches(problem, prepare):
    def fit(rows, **keywords):
        parts = prepare(rows)
        return train(*parts, use_lhopt(*parts, **keywords))

    problem.check_poisoned(fit)


def test_a_loader_that_is_not_prepared_is_refused(problem, prepare):
    accelerator, model, _ = prepare(problem.rows(2))
    with pytest.raises(ValueError, match=r"the loader that accelerator\.prepare returned"):
        use_lhopt(accelerator, model, DataLoader(problem.rows(2)))


def test_without_a_length_the_run_is_open_ended(problem, prepare):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(problem.rows(3))

    accelerator, model, loader = prepare(Stream())
    assert use_lhopt(accelerator, model).optimizer.total_steps is None
    assert use_lhopt(accelerator, model, loader).optimizer.total_steps is None


def test_a_finished_run_resumes_with_more_epochs(problem, prepare, tmp_path):
    first, second = prepare(problem.rows(6)), prepare(problem.rows(6))
    train(*first, use_lhopt(*first))
    first[0].save_state(tmp_path)
    optimizer = use_lhopt(*second, epochs=3)
    second[0].load_state(tmp_path)
    train(*second, optimizer, 2)
    assert (optimizer.optimizer.steps, optimizer.optimizer.total_steps) == (18, 18)


def test_a_skipped_step_after_the_last_decision_is_logged(problem, prepare, tmp_path):
    parts = prepare(problem.late_poison(12), log_with="tensorboard", project_dir=tmp_path)
    parts[0].init_trackers("run")
    train(*parts, use_lhopt(*parts))
    parts[0].end_training()
    last = EventAccumulator(str(tmp_path / "run")).Reload().Scalars("lhopt/skipped-steps")[-1]
    assert (last.step, last.value) == (12, 1)


def test_each_of_two_optimisers_gets_its_own_loss(problem, prepare):
    accelerator, first, loader = prepare(problem.rows(8))
    jobs = [(model, use_lhopt(accelerator, model, loader)) for model in (first, accelerator.prepare(problem.model()))]
    for batch in loader:
        for model, optimizer in jobs:
            accelerator.backward(model(batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
    expected = problem.plain(problem.rows(8))[1].history
    assert [optimizer.optimizer.history for _, optimizer in jobs] == [expected, expected]


def test_the_example(run_example):
    found = run_example("with_accelerate.py")
    assert found["loss"] < 0.3
    events = EventAccumulator("runs/accelerate").Reload()
    assert len(events.Scalars("lhopt/lr")) == len(found["optimizer"].optimizer.history)
