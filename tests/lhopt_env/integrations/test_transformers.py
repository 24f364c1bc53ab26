import copy
import math
import warnings

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lhopt_env import LHOpt

transformers = pytest.importorskip("transformers")

from lhopt_env.integrations.transformers import use_lhopt  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


@pytest.fixture
def make_trainer(problem, tmp_path):
    def make(rows, optimizer=None, held_out=None, **arguments):
        model = problem.model()
        arguments = {"use_cpu": True, "disable_tqdm": True, "train_sampling_strategy": "sequential"} | arguments
        return transformers.Trainer(
            model,
            transformers.TrainingArguments(tmp_path, **arguments),
            train_dataset=[{"x": row} for row in rows],
            eval_dataset=held_out,
            optimizers=(optimizer and optimizer(model), None),
        )

    return make


def test_passed_to_trainer_it_equals_the_plain_loop_with_trainers_clipping(problem, policy, make_trainer):
    trainer = make_trainer(problem.rows(10), lambda model: LHOpt(model, 30, policy=policy))
    with pytest.warns(UserWarning, match="LHOpt") as caught:
        trainer.train()
    said = [str(warning.message) for warning in caught if "LHOpt" in str(warning.message)]
    assert said == ["LHOpt sets its own learning rate, and ignores the one that a scheduler wrote."]
    expected = problem.plain(problem.rows(10), 3, clip=1.0, policy=policy)[0]
    torch.testing.assert_close(problem.weights(trainer.model), problem.weights(expected))


@pytest.mark.filterwarnings("ignore:LHOpt sets its own")
def test_accumulation_by_trainer_is_pointed_out(problem, make_trainer):
    with pytest.warns(UserWarning, match="total_steps=12 stands for 24 batches"):
        make_trainer(problem.rows(4), lambda model: LHOpt(model, 12), gradient_accumulation_steps=2).train()


def test_the_helper_fills_in_the_budget_passes_the_loss_and_logs(problem, policy, make_trainer, capsys):
    trainer = make_trainer(problem.rows(14), gradient_accumulation_steps=2, logging_steps=1)
    optimizer = use_lhopt(trainer, policy=policy)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*LHOpt")
        trainer.train()
    expected = problem.plain(problem.rows(14), 3, 2, policy=policy)
    assert torch.equal(problem.weights(trainer.model), problem.weights(expected[0]))
    assert optimizer.history == expected[1].history
    logs = trainer.state.log_history
    rates = [decision["hyperparameters"]["lr"] for decision in optimizer.history]
    assert [entry["lhopt/lr"] for entry in logs if "lhopt/lr" in entry] == rates
    # The last of 21 steps is at 1 / (0.8 * 21) of the base schedule. The rate shown is the largest hidden matrix's.
    hidden = optimizer.history[-1]["rates"]["body.2.weight"]
    assert [entry["learning_rate"] for entry in logs if "loss" in entry][-1] == pytest.approx(hidden / 16.8)
    assert "lhopt" not in capsys.readouterr().out


@pytest.mark.parametrize("length", [{"num_train_epochs": 1.5}, {"max_steps": 9}, {"dataloader_drop_last": True}])
def test_the_budget_is_trainers_own(problem, make_trainer, length):
    trainer = make_trainer(problem.rows(8)[:-12], gradient_accumulation_steps=3, **length)
    assert use_lhopt(trainer).total_steps == trainer.train().global_step


@pytest.mark.filterwarnings("ignore:LHOpt sets its own")
@pytest.mark.parametrize("helper", [False, True])
def test_resuming_is_exact(problem, policy, make_trainer, tmp_path, helper):
    def run(resume=None):
        given = None if helper else lambda model: LHOpt(model, 21, policy=policy, accumulation=3)
        trainer = make_trainer(problem.rows(7), given, save_steps=5, train_sampling_strategy="random")
        optimizer = use_lhopt(trainer, policy=policy, accumulation=3) if helper else trainer.optimizer
        trainer.train(resume)
        return problem.weights(trainer.model).tolist(), optimizer.history

    whole = run()
    assert run(str(tmp_path / "checkpoint-5")) == whole
    assert run(str(tmp_path / "checkpoint-15")) == whole


def test_poisoned_batches(problem, make_trainer):
    def fit(rows, **keywords):
        trainer = make_trainer(rows, num_train_epochs=1)
        use_lhopt(trainer, **keywords)
        trainer.train()
        return trainer.model

    problem.check_poisoned(fit)


def test_a_skipped_step_after_the_last_decision_is_logged(problem, make_trainer):
    trainer = make_trainer(problem.late_poison(12), num_train_epochs=1)
    use_lhopt(trainer)
    trainer.train()
    assert {"lhopt/skipped-steps": 1, "step": 12} in trainer.state.log_history


@pytest.mark.filterwarnings("error:.*LHOpt")
def test_a_run_resumes_with_more_or_fewer_epochs_and_can_be_trained_again(problem, make_trainer, tmp_path):
    def run(epochs, resume=None):
        trainer = make_trainer(problem.rows(4), num_train_epochs=epochs, save_strategy="epoch")
        optimizer = use_lhopt(trainer)
        trainer.train(resume and str(tmp_path / f"checkpoint-{resume}"))
        assert optimizer.steps == optimizer.total_steps == 4 * epochs
        return trainer, optimizer

    earlier = run(2)[1].history
    assert run(5, resume=8)[1].history[: len(earlier)] == earlier
    trainer, optimizer = run(4, resume=12)
    trainer.train()
    assert optimizer.steps == optimizer.total_steps == 32


@pytest.fixture
def validated(problem, make_trainer):
    def make(names=None, **arguments):
        rows = [{"x": row} for row in problem.rows(2)]
        held_out = {name: rows[index:] for index, name in enumerate(names)} if names else rows
        trainer = make_trainer(
            problem.rows(4), held_out=held_out, eval_strategy="epoch", eval_on_start=True, **arguments
        )
        # The model has no labels, from which Trainer would tell that it returns a loss.
        trainer.can_return_loss = True
        return trainer

    return make


@pytest.mark.parametrize(
    ("names", "keywords", "metric"),
    [(None, {"monitor": "eval_loss"}, "eval_loss"), ("ab", {"monitor": "b_loss"}, "eval_b_loss")],
)
def test_validation_during_training_is_reported(validated, reports, names, keywords, metric):
    use_lhopt(trainer := validated(names), **keywords)
    trainer.train()
    logged = [(entry["step"], entry[metric]) for entry in trainer.state.log_history if metric in entry]
    trainer.evaluate()
    assert [step for step, _ in logged] == [0, 4, 8, 12]
    assert reports == logged[1:]


@pytest.mark.parametrize(
    ("monitor", "own_choice", "last"), [(None, False, 12), ("error", False, 4), ("error", True, 8)]
)
def test_checkpoints_hold_what_was_scored_and_only_a_named_loss_chooses_the_end(
    problem, validated, tmp_path, monitor, own_choice, last
):
    class Scores(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, model, **others):
            scored[state.global_step] = copy.deepcopy(model.state_dict())
            metrics |= {"eval_error": state.global_step, "eval_accuracy": float(state.global_step == 8)}

    choice = {"load_best_model_at_end": True, "metric_for_best_model": "accuracy"} if own_choice else {}
    trainer, scored = validated(save_strategy="epoch", **choice), {}
    trainer.add_callback(Scores)
    use_lhopt(trainer, monitor=monitor)
    trainer.train()
    for step in (4, 8, 12):
        saved = load_file(tmp_path / f"checkpoint-{step}" / "model.safetensors")
        torch.testing.assert_close(saved, scored[step], rtol=0, atol=0)
    torch.testing.assert_close(trainer.model.state_dict(), scored[last], rtol=0, atol=0)


def test_arguments_that_the_user_has_set_count_as_in_a_plain_loop(problem, policy, make_trainer):
    arguments = {"learning_rate": 0.003, "adam_beta1": 0.8, "adam_epsilon": 1e-6, "max_grad_norm": 0.1}
    trainer = make_trainer(problem.rows(4), warmup_steps=2, **arguments)
    with pytest.warns(UserWarning, match="ignores Trainer's warmup_steps"):
        use_lhopt(trainer, rule="adamw")
    trainer.train()
    expected = problem.plain(problem.rows(4), 3, clip=0.1, rule="adamw", lr=0.003, momentum=0.8, eps=1e-6)[0]
    torch.testing.assert_close(problem.weights(trainer.model), problem.weights(expected))


def test_the_weight_decay_is_for_what_trainer_would_decay(problem, make_trainer):
    def shrunk(helper):
        trainer = make_trainer(problem.rows(2), weight_decay=10.0, learning_rate=1e-3)
        model, given = trainer.model, trainer.args
        model.idle = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2))
        model.register_forward_hook(lambda *found: {"loss": found[2]["loss"] + 0 * model.idle(torch.ones(2)).sum()})
        before = copy.deepcopy(model.idle.state_dict())
        if helper:
            use_lhopt(trainer)
        trainer.train()
        assert given.max_grad_norm == 1
        return [name for name, now in model.idle.state_dict().items() if not torch.equal(now, before[name])]

    assert shrunk(helper=True) == shrunk(helper=False) == ["0.weight"]


def test_our_logs_come_with_the_keywords_of_trainers_own(problem, make_trainer):
    class Keywords(transformers.TrainerCallback):
        def on_log(self, args, state, control, **given):
            seen.add(("lhopt/lr" in given["logs"], frozenset(given)))

    trainer, seen = make_trainer(problem.rows(4)), set()
    trainer.add_callback(Keywords)
    use_lhopt(trainer)
    trainer.train()
    assert len(seen) == 2
    assert len({keywords for _, keywords in seen}) == 1


def test_a_validation_loss_that_is_not_there_is_named(validated):
    use_lhopt(trainer := validated(), monitor="error")
    with pytest.raises(ValueError, match=r"validation loss 'error' among the metrics .*'eval_loss'"):
        trainer.train()


def test_what_cannot_work_is_refused(problem, make_trainer, tmp_path):
    with pytest.raises(ValueError, match="already has an optimiser"):
        use_lhopt(make_trainer(problem.rows(2), lambda model: torch.optim.SGD(model.parameters())))
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True)
    with pytest.raises(ValueError, match="model_init"):
        use_lhopt(transformers.Trainer(args=arguments, model_init=lambda: problem.model()))


def test_the_example(run_example, tmp_path):
    found = run_example("with_trainer.py")
    assert found["optimizer"].history[-1]["loss"] < math.log(32) / 2
    events = EventAccumulator(str(next(tmp_path.rglob("events.*")).parent)).Reload()
    assert len(events.Scalars("train/lhopt/lr")) == len(found["optimizer"].history)
