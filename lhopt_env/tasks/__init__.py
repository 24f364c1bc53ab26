"""Inner training jobs: their data, their models, the named tasks and the random families."""
