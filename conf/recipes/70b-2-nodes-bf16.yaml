# @package _global_
# All of a 70B model on two nodes of eight 80 GB GPUs, with a 16-bit optimiser and no offload.
# This recipe has not been run. `pipetune plan` estimates its memory.
#
#   pipetune train --hostfile FILE --config 70b-2-nodes-bf16 train_file=FILE output_dir=FOLDER

defaults:
  - /shared/70b
  - _self_

optimizer_precision: bf16
num_stages: 2
tensor_parallel: 8
schedule: zero_bubble
