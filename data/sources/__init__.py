"""From `train_file` or `eval_file` to local files: on a disk, on S3 or on the hub."""
