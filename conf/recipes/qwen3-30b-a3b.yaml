# @package _global_
# Qwen3-30B-A3B on two nodes of eight 80 GB GPUs. Each node is a stage, and its GPUs divide that stage's experts.
# This recipe has not been run. `pipetune plan` estimates its memory.
#
#   pipetune train --hostfile FILE --config qwen3-30b-a3b train_file=FILE output_dir=FOLDER aws_output_bucket=s3://...

defaults:
  - /shared/full-fine-tune
  - _self_

model_name_or_path: Qwen/Qwen3-30B-A3B-Instruct-2507
num_stages: 2
expert_parallel: 8
schedule: zero_bubble
global_batch_size: 128
