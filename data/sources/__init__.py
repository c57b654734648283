"""Data sources: resolving `train_file` and `eval_file` to local files, from a disk, S3 or the hub."""
