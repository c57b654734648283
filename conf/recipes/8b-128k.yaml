# @package _global_
# An 8B model with rows of 131,072 tokens, on one node of eight 80 GB GPUs.
# This recipe has not been run. `pipetune plan` estimates its memory.
#
#   pipetune train --config 8b-128k train_file=FILE output_dir=FOLDER

defaults:
  - /shared/full-fine-tune
  - _self_

model_name_or_path: meta-llama/Llama-3.1-8B-Instruct  # gated: needs HF_TOKEN
num_stages: 1
schedule: 1f1b
context_parallel: 8
zero_stage: 3
max_seq_length: 131072  # a model with a shorter context needs model_overrides
global_batch_size: 16
