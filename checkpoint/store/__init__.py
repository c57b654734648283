"""The places that hold checkpoints, which are the hosts' disks and S3, and what each one holds."""
