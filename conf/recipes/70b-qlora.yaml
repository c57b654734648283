# @package _global_
# An adapter on a 70B model in 4 bits, on four 24 GB GPUs.
# This recipe has not been run. `pipetune plan` estimates its memory.
#
#   pipetune train --config 70b-qlora train_file=FILE output_dir=FOLDER

defaults:
  - /shared/qlora
  - _self_

model_name_or_path: meta-llama/Llama-3.3-70B-Instruct  # gated: needs HF_TOKEN
num_stages: 4
schedule: 1f1b
