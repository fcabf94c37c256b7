# Tulu 3 70B's preference stage, with every weight trained. The settings are those that Ai2 published in open-instruct.
# The layout is left to the plan, and the result does not depend on the rank count.
#   mpirun -np 16 dpo_hpc --config configs/tulu-3-70b.yaml
model_name_or_path: allenai/Llama-3.1-Tulu-3-70B-SFT
output_dir: runs/tulu-3-70b

dataset_name: allenai/llama-3.1-tulu-3-70b-preference-mixture
max_length: 2048

loss_type: sigmoid_norm  # log-ratios per token, hence the large beta
beta: 5
global_batch_size: 128
num_train_epochs: 1
learning_rate: 2.0e-7
lr_scheduler_type: linear
warmup_ratio: 0.1

logging_steps: 1
save_steps: 1000
save_total_limit: 3
