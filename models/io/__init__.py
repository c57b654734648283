"""Reading a model's files and tensors, from a disk, the hub or S3."""
