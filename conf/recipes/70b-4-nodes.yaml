# A 65B or 70B model on four nodes of eight 80 GB GPUs. A run can move between this recipe and 70b-2-nodes.
# This recipe has not been run. `pipetune plan` estimates its memory.
#
#   pipetune train --hostfile FILE --config 70b-4-nodes train_file=FILE output_dir=FOLDER aws_output_bucket=s3://...

model_name_or_path: meta-llama/Llama-3.3-70B-Instruct  # gated: needs HF_TOKEN
precision: bf16
num_stages: 32
schedule: 1f1b  # the V shapes would put the embedding and the head on one GPU
activation_checkpointing: true

max_seq_length: 4096  # LLaMA 65B was trained on 2048
global_batch_size: 128
learning_rate: 1.0e-5
warmup_proportion: 0.03
save_total_limit: 2
