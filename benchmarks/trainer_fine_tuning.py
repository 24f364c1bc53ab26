"""Fine-tunes a pretrained encoder through `Trainer` with LHOpt, with the default optimiser, and with a tuned one.

Run it as `python -m benchmarks.trainer_fine_tuning`. It prints a Markdown table.
"""

import argparse
import copy
import tempfile
from typing import Any

import torch
import transformers
from tabulate import tabulate

from lhopt_env import LHOpt
from lhopt_env.integrations.transformers import use_lhopt
from lhopt_env.tasks.suites import data
from lhopt_env.tasks.suites.far import ENCODER

BATCH, TOKENS = 16, 12
RATES = (1e-4, 3e-4, 1e-3)


def definitions(count: int) -> list[dict[str, Any]]:
    """WordNet's definitions, each labelled with its lexicographer's file."""
    texts, labels = data.glosses()
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    encoded = tokenizer(texts[:count], padding="max_length", truncation=True, max_length=TOKENS)
    rows = zip(encoded["input_ids"], encoded["attention_mask"], labels[:count].tolist(), strict=True)
    return [{"input_ids": tokens, "attention_mask": mask, "labels": label} for tokens, mask, label in rows]


def fine_tune(pretrained: Any, train: list[Any], held: list[Any], method: str, **arguments: Any) -> list[float]:
    """The held-out loss and accuracy after one epoch."""
    model = copy.deepcopy(pretrained)
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=64,
            save_strategy="no",
            disable_tqdm=True,
            **arguments,
        )
        given = LHOpt(model, len(train) // BATCH) if method == "passed" else None
        trainer = transformers.Trainer(model, settings, train_dataset=train, optimizers=(given, None))
        trainer.remove_callback(transformers.PrinterCallback)
        if method == "helper":
            use_lhopt(trainer)
        trainer.train()
        found: Any = trainer.predict(held)  # type: ignore[arg-type]
    return [found.metrics["test_loss"], float((found.predictions.argmax(1) == found.label_ids).mean())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--held-out", type=int, default=512)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    rows = definitions(options.held_out + options.steps * BATCH)
    held, train = rows[: options.held_out], rows[options.held_out :]
    transformers.set_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=data.GLOSS_CLASSES)

    table = [
        ["`use_lhopt(trainer)`", 1, *fine_tune(model, train, held, "helper")],
        ["`optimizers=(LHOpt(...), None)`", 1, *fine_tune(model, train, held, "passed")],
        ["`Trainer`'s default: AdamW at 5e-05", 1, *fine_tune(model, train, held, "adamw")],
    ]
    warmup = max(1, options.steps // 10)
    tried = {rate: fine_tune(model, train, held, "adamw", learning_rate=rate, warmup_steps=warmup) for rate in RATES}
    best = min(RATES, key=lambda rate: tried[rate][0])
    edge = ", the edge of the search" if best in (RATES[0], RATES[-1]) else ""
    table.append([f"AdamW with warm-up, tuned: {best:g}{edge}", len(RATES), *tried[best]])
    print(tabulate(table, ["Optimiser", "Runs", "Held-out loss", "Accuracy"], "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
