# @package _global_
# An adapter on Qwen3-30B-A3B in 4 bits, experts included, on two 24 GB GPUs.
# This recipe has not been run. `pipetune plan` estimates its memory.
#
#   pipetune train --config qwen3-30b-a3b-qlora train_file=FILE output_dir=FOLDER

defaults:
  - /shared/qlora
  - _self_

model_name_or_path: Qwen/Qwen3-30B-A3B-Instruct-2507
num_stages: 2
schedule: 1f1b
