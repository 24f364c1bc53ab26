"""The registered environments. A version keeps its spaces, so its defaults are written out here."""

import gymnasium

_V1_FAMILIES = (
    *("classification", "regression", "autoencoder", "convolution", "recurrent", "transformer", "quadratic"),
    *("fine-tuning", "images", "residual", "code", "repetition", "adaptation"),
    *("field", "factors", "bag", "linear", "unscaled", "few-labels", "augmented", "short", "rescaled"),
)
# The settings of the default shipped policy, as it was when this version was made.
V1 = {
    "task": tuple(f"family-{name}" for name in _V1_FAMILIES),
    "rule": "shampoo",
    "actions": ("lr", "lr-embedding", "lr-head", "lr-vector", "momentum", "weight-decay", "gradient-accumulation"),
    "observers": (
        *("log-update-size", "log-weight-growth", "log-noise-scale", "log-momentum-gradient-ratio"),
        *("cosine-gradient-momentum", "cosine-gradient-update", "cosine-gradient-weights"),
        *("cosine-consecutive-gradients", "progress", "log-steps", "log-matrices", "log-update-cost"),
        *("log-structure", "gradient-trend", "gradient-fall", "gradient-drop", "gradient-spread"),
        *("log-passes", "log-planned-passes", "log-weights-per-example", "hyperparameters"),
    ),
    "stand_ins": True,
    "refresh_steps": 60,
    "largest_vocabulary": 256,
    "fade_below": 0.5,
    "relative_lr": 0.05,
    "relative_decay": 0.003,
    "most_decay": 30.0,
    "balance_embeddings": True,
    "damp_dominant": True,
    "protect_pretrained": True,
    "heuristics": {"dominance": 2.2, "most_growth": 6.0, "every_step": 2.0, "enough_passes": 4.0, "longest_pass": 0.3},
}


def register() -> None:
    single = "lhopt_env.environment:LHOptEnv"
    gymnasium.register("LHOpt-v0", single, vector_entry_point="lhopt_env.vector:LHOptVectorEnv")
    gymnasium.register("LHOpt-v1", single, vector_entry_point="lhopt_env.vector:NextStepVectorEnv", kwargs=V1)
