#!/usr/bin/env bash
# save_speed.sh PROGRAM FOLDER [RANKS] [FLAG...]: times checkpoints of 1.2 GiB in FOLDER against dd conv=fsync, and
# measures the host memory that saving adds. The flags go to the program, as in --device cuda. Needs GNU time.
set -euo pipefail
program=$(realpath "$1")
golden=$(realpath "$(dirname "$0")/../golden")
folder=$(mktemp -d "$2/save-speed-XXXXXX")
trap 'rm -rf "$folder"' EXIT
ranks=${3:-1}
flags=("${@:4}")

mkdir "$folder/model"
echo '{"model_type": "llama", "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 8,
  "num_attention_heads": 16, "vocab_size": 1024}' >"$folder/model/config.json"
echo '{"prompt": "a", "chosen": " b", "rejected": " c"}' >"$folder/pair.jsonl"

# train FLAG...: one step. Leaves its messages in log, and prints the largest peak of a rank in MiB.
train() {
  rm -rf "$folder/run" "$folder/peaks"
  sync --file-system "$folder"
  mpirun --oversubscribe --bind-to none -np "$ranks" time --append --output="$folder/peaks" --format=%M "$program" \
    --model_name_or_path "$folder/model" --random_weights --tokenizer_name_or_path "$golden/models/llama" \
    --dataset_name "$folder/pair.jsonl" --max_steps 1 --output_dir "$folder/run" "${flags[@]}" "$@" \
    >"$folder/log" 2>&1 || { cat "$folder/log" >&2 && exit 1; }
  echo $(($(sort -n "$folder/peaks" | tail -n 1) / 1024))
}

plain_peak=$(train --save_strategy no)
for _ in 1 2 3; do
  peak=$(train --save_steps 1)
  read -r mib seconds < <(sed -nE 's/^saved .*\(([0-9]+)\.[0-9] MiB in ([0-9.]+) s\)$/\1 \2/p' "$folder/log")
  rm -rf "$folder/run"
  sync --file-system "$folder"
  dd_seconds=$(LC_ALL=C dd if=/dev/zero of="$folder/dd" bs=1M count="$mib" conv=fsync 2>&1 | grep -oP '[0-9.]+(?= s,)')
  rm "$folder/dd"
  awk -v mib="$mib" -v ours="$seconds" -v dd="$dd_seconds" -v extra=$((peak - plain_peak)) 'BEGIN {
    printf "%d MiB at %.0f MiB/s; dd: %.0f MiB/s; %.0f%% of dd; peak memory %+d MiB a rank\n",
      mib, mib / ours, mib / dd, 100 * dd / ours, extra }'
done
