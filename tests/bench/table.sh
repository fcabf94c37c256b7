#!/usr/bin/env bash
# table.sh PROGRAM MODELS [PATTERN] [FLAG...]: times the workloads below, or those whose names match PATTERN, and prints
# a line of JSON for each. MODELS has a folder with the config.json of each model. The flags go to the program.
set -uo pipefail
program=${1:?name the program} models=${2:?name the folder of models} pattern=${3:-.}
lengths=$(dirname "$0")/lengths
status=0

while IFS='|' read -r -u 3 name model file options; do
  [[ $name =~ $pattern ]] || continue
  read -r -a flags <<<"$options"
  if line=$("$program" bench --json --model_name_or_path "$models/$model" --lengths "$lengths/$file.csv" \
    "${flags[@]}" "${@:4}"); then
    echo "{\"workload\":\"$name\",${line#\{}"
  else
    echo "table.sh: '$name' failed" >&2
    status=1
  fi
done 3<<'ROWS'
8B LoRA|Llama-3.1-8B|chat|--use_peft
8B LoRA, FP8|Llama-3.1-8B|chat|--use_peft --fp8 true
8B LoRA, FP8 backward|Llama-3.1-8B|chat|--use_peft --fp8 backward
8B LoRA, builtin attention|Llama-3.1-8B|chat|--use_peft --attention builtin
8B LoRA, long prompts|Llama-3.1-8B|long-prompt|--use_peft
8B LoRA, long context|Llama-3.1-8B|long-context|--use_peft --global_batch_size 2
8B LoRA, 64k|Llama-3.1-8B|64k|--use_peft --global_batch_size 1
8B LoRA, 128k|Llama-3.1-8B|128k|--use_peft --global_batch_size 1
8B QLoRA, 128k in 24 GiB|Llama-3.1-8B|128k|--use_peft --load_in_4bit --global_batch_size 1 --gpu_memory_gib 24
8B QLoRA|Llama-3.1-8B|chat|--use_peft --load_in_4bit
3B full|Llama-3.2-3B|chat|
3B full, optimizer offloaded|Llama-3.2-3B|chat|--offload_optimizer --pairs 64
8B full, optimizer offloaded|Llama-3.1-8B|chat|--offload_optimizer --host_memory_gib 120
70B QLoRA|Llama-3.1-70B|chat|--use_peft --load_in_4bit --pairs 32
70B QLoRA in 24 GiB|Llama-3.1-70B|chat|--use_peft --load_in_4bit --pairs 32 --gpu_memory_gib 24
Qwen3-0.6B full|Qwen3-0.6B|chat|
Qwen3.5-9B LoRA|Qwen3.5-9B|chat|--use_peft --pairs 64
Qwen3.5-9B QLoRA in 22 GiB|Qwen3.5-9B|chat|--use_peft --load_in_4bit --pairs 64 --gpu_memory_gib 22
Gemma-4-E4B LoRA|gemma-4-E4B-it|chat|--use_peft --pairs 64
Gemma-4-E4B QLoRA in 22 GiB|gemma-4-E4B-it|chat|--use_peft --load_in_4bit --pairs 64 --gpu_memory_gib 22
Qwen3-30B-A3B LoRA|Qwen3-30B-A3B|chat|--use_peft --lora_r 8 --pairs 64
Qwen3-30B-A3B QLoRA in 24 GiB|Qwen3-30B-A3B|chat|--use_peft --lora_r 8 --load_in_4bit --pairs 64 --gpu_memory_gib 24
Qwen3.5-35B-A3B QLoRA in 24 GiB|Qwen3.5-35B-A3B|chat|--use_peft --lora_r 8 --load_in_4bit --pairs 64 --gpu_memory_gib 24
gpt-oss-20b LoRA|gpt-oss-20b|chat|--use_peft --pairs 64
gpt-oss-20b LoRA in 24 GiB|gpt-oss-20b|chat|--use_peft --pairs 64 --gpu_memory_gib 24
8B LoRA, SFT|Llama-3.1-8B|chat|--use_peft --objective sft
8B generation|Llama-3.1-8B|chat|--generate --num_samples 4 --max_new_tokens 256
ROWS
exit "$status"
