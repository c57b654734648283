# @package _global_
# What the recipes that train all parameters have in common.

precision: bf16
schedule: 1f1b  # the V shapes would put the embedding and the head on one GPU
max_seq_length: 4096
learning_rate: 1.0e-5
warmup_proportion: 0.03
save_total_limit: 2
