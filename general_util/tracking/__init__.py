"""Where a run's metrics go: metrics.jsonl, wandb and TensorBoard."""
