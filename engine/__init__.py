"""Training, evaluation and generation across the pipeline stages."""
