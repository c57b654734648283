# An 8B model on one node of eight 80 GB GPUs (p4de.24xlarge, p5.48xlarge).
# This recipe has not been run. `pipetune plan` estimates its memory.
#
#   pipetune train --config 8b-1-node train_file=FILE output_dir=FOLDER

model_name_or_path: meta-llama/Llama-3.1-8B-Instruct  # gated: needs HF_TOKEN
precision: bf16
num_stages: 4  # and two replicas, which halve the optimiser's share of each GPU
schedule: 1f1b  # the V shapes would put the embedding and the head on one GPU

max_seq_length: 4096
global_batch_size: 64
learning_rate: 1.0e-5
warmup_proportion: 0.03
save_total_limit: 2
