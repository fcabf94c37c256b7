#!/usr/bin/env bash
# fp8_study.sh PROGRAM MODEL TRAINING HELD_OUT SEED [FLAG...]: trains with LoRA and in full under each value of fp8, and
# prints a line of JSON for each run. All are scored on the held-out pairs without FP8. The flags go to the program.
set -euo pipefail
program=${1:?name the program} model=${2:?name the model} training=${3:?name the training pairs}
held_out=${4:?name the held-out pairs} seed=${5:?give a seed}
runs=$(mktemp -d)
trap 'rm -rf "$runs"' EXIT

for tuning in lora full; do
  flags=(--learning_rate 2e-6)
  [[ $tuning == lora ]] && flags=(--learning_rate 1e-4 --use_peft --lora_target_modules all-linear)
  for fp8 in false backward true; do
    "$program" train --model_name_or_path "$model" --dataset_name "$training" --output_dir "$runs/$tuning-$fp8" \
      --global_batch_size 8 --num_train_epochs 2 --seed "$seed" --fp8 "$fp8" "${flags[@]}" "${@:6}" >&2
    "$program" eval --model_name_or_path "$runs/$tuning-$fp8" --eval_dataset_name "$held_out" --fp8 false "${@:6}" |
      awk -v run="\"tuning\":\"$tuning\",\"fp8\":\"$fp8\",\"seed\":$seed" '
        $1 ~ /^(pairs|loss|rewards\/(accuracies|margins))$/ { run = run ",\"" $1 "\":" $2 }
        END { print "{" run "}" }'
  done
done
