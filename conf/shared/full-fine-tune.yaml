# @package _global_
# What the recipes that train all parameters have in common.

precision: bf16
max_seq_length: 4096
learning_rate: 1.0e-5
warmup_proportion: 0.03
save_total_limit: 2
