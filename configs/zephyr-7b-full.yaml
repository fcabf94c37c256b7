# Zephyr 7B beta's preference stage, with every weight trained. The settings are those that Hugging Face H4 published
# in the alignment handbook, for 8 GPUs of 80 GB.
#   mpirun -np 8 dpo_hpc --config configs/zephyr-7b-full.yaml
recipe_format: trl  # else max_prompt_length would mark the file as written for an older TRL
model_name_or_path: alignment-handbook/zephyr-7b-sft-full
output_dir: runs/zephyr-7b-full

dataset_name: HuggingFaceH4/ultrafeedback_binarized
dataset_train_split: train_prefs
dataset_test_split: test_prefs
auto_insert_empty_system_msg: true  # the SFT stage always saw a system turn
max_prompt_length: 512
max_length: 1024

beta: 0.01
global_batch_size: 128
num_train_epochs: 1
learning_rate: 5.0e-7
lr_scheduler_type: cosine
warmup_ratio: 0.1

eval_strategy: steps
eval_steps: 100
save_steps: 100
save_total_limit: 1
