# @package _global_
# Mixtral 8x7B on two nodes of eight 80 GB GPUs. Each node is a stage, and its GPUs divide that stage's experts.
# This recipe has not been run. `pipetune plan` estimates its memory.
#
#   pipetune train --hostfile FILE --config mixtral-8x7b train_file=FILE output_dir=FOLDER aws_output_bucket=s3://...

defaults:
  - /shared/full-fine-tune
  - _self_

model_name_or_path: mistralai/Mixtral-8x7B-Instruct-v0.1
num_stages: 2
context_parallel: 2
expert_parallel: 8
schedule: 1f1b
global_batch_size: 128
