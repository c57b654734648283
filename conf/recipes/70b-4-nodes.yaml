# @package _global_
# A 65B or 70B model on four nodes of eight 80 GB GPUs. A run can move between this recipe and 70b-2-nodes.
# It is a plain pipeline, which suits any model. 70b-4-nodes-fast has a faster layout.
# This recipe has not been run. `pipetune plan` estimates its memory.
#
#   pipetune train --hostfile FILE --config 70b-4-nodes train_file=FILE output_dir=FOLDER aws_output_bucket=s3://...

defaults:
  - /shared/70b
  - _self_

num_stages: 32
schedule: 1f1b  # the V shapes would put the embedding and the head on one GPU
activation_checkpointing: true
