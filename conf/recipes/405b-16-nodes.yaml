# @package _global_
# Llama 3.1 405B on sixteen nodes of eight 80 GB GPUs.
# This recipe has not been run. `pipetune plan` estimates its memory.
#
#   pipetune train --hostfile FILE --config 405b-16-nodes train_file=FILE output_dir=FOLDER aws_output_bucket=s3://...

defaults:
  - /shared/full-fine-tune
  - _self_

model_name_or_path: meta-llama/Llama-3.1-405B-Instruct  # gated: needs HF_TOKEN
num_stages: 16
tensor_parallel: 8
schedule: 1f1b
global_batch_size: 256
