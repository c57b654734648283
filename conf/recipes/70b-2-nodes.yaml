# @package _global_
# A 65B or 70B model on two nodes of eight 80 GB GPUs, each with 1 TB of host memory or more.
# It is a plain pipeline, which suits any model. 70b-2-nodes-fast has a faster layout.
# This recipe has not been run. `pipetune plan` estimates its memory.
#
#   pipetune train --hostfile FILE --config 70b-2-nodes train_file=FILE output_dir=FOLDER aws_output_bucket=s3://...

defaults:
  - /shared/70b
  - _self_

num_stages: 16
schedule: 1f1b  # the V shapes would put the embedding and the head on one GPU
activation_checkpointing: true
offload_optimizer: true  # without it, weights, gradients and optimiser take 79 GB on the average GPU
save_blocking: true  # a background save needs 0.5 TB more on each node: turn this off on p5.48xlarge
