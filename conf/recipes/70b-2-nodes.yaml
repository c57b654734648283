# A 65B or 70B model on two nodes of eight 80 GB GPUs, each with 1 TB of host memory or more.
# This recipe has not been run. `pipetune plan` estimates its memory.
#
#   pipetune train --hostfile FILE --config 70b-2-nodes train_file=FILE output_dir=FOLDER aws_output_bucket=s3://...

model_name_or_path: meta-llama/Llama-3.3-70B-Instruct  # gated: needs HF_TOKEN
precision: bf16
num_stages: 16
schedule: 1f1b  # the V shapes would put the embedding and the head on one GPU
activation_checkpointing: true
offload_optimizer: true  # without it, weights, gradients and optimiser take 79 GB on the average GPU
save_blocking: true  # a background save needs 0.5 TB more on each node: turn this off on p5.48xlarge

max_seq_length: 4096  # LLaMA 65B was trained on 2048
global_batch_size: 128
learning_rate: 1.0e-5
warmup_proportion: 0.03
save_total_limit: 2
