# @package _global_
# An 8B model on one node of eight 80 GB GPUs (p4de.24xlarge, p5.48xlarge).
# It is a plain pipeline, which suits any model. 8b-1-node-fast has a faster layout.
# This recipe has not been run. `pipetune plan` estimates its memory.
#
#   pipetune train --config 8b-1-node train_file=FILE output_dir=FOLDER

defaults:
  - /shared/full-fine-tune
  - _self_

model_name_or_path: meta-llama/Llama-3.1-8B-Instruct  # gated: needs HF_TOKEN
num_stages: 4  # and two replicas, which halve the optimiser's share of each GPU
schedule: 1f1b  # the V shapes would put the embedding and the head on one GPU
global_batch_size: 64
