# Zephyr 7B beta's preference stage as QLoRA. The settings are those that Hugging Face H4 published in the alignment
# handbook, for one GPU.
#   dpo_hpc --config configs/zephyr-7b-qlora.yaml
recipe_format: trl  # else max_prompt_length would mark the file as written for an older TRL
model_name_or_path: alignment-handbook/zephyr-7b-sft-qlora  # an adapter: it is merged into its base before quantizing
output_dir: runs/zephyr-7b-qlora

load_in_4bit: true
use_peft: true
lora_r: 128
lora_alpha: 128
lora_target_modules: all-linear

dataset_name: HuggingFaceH4/ultrafeedback_binarized
dataset_train_split: train_prefs
dataset_test_split: test_prefs
auto_insert_empty_system_msg: true  # the SFT stage always saw a system turn
max_prompt_length: 512
max_length: 1024

beta: 0.01
global_batch_size: 16
num_train_epochs: 1
learning_rate: 5.0e-6
lr_scheduler_type: cosine
warmup_ratio: 0.1

eval_strategy: steps
eval_steps: 100
save_steps: 100
save_total_limit: 1
