# @package _global_
# What the 65B and 70B recipes have in common. LLaMA 65B was trained on rows of 2048 tokens: set max_seq_length for it.

defaults:
  - /shared/full-fine-tune
  - _self_

model_name_or_path: meta-llama/Llama-3.3-70B-Instruct  # gated: needs HF_TOKEN
global_batch_size: 128
