#!/usr/bin/env bash
# What `make demo` runs: run.sh [PROGRAM [OPTION...]]
set -euo pipefail
cd "$(dirname "$0")/../.."
program=${1:-build/dpo_hpc}
config=configs/demo/run.yaml
run=runs/demo

# The messages show as they come, and tell a Hub that is out of reach from any other refusal.
log=$(mktemp)
status=0
"$program" download --config "$config" "${@:2}" 2>&1 >/dev/null | tee "$log" >&2 || status=$?
messages=$(<"$log")
rm "$log"
if ((status != 0)); then
  grep -qE 'cannot be reached|denies access|does not answer like a Hub' <<<"$messages" || exit "$status"
  config=configs/demo/tiny.yaml
  run=runs/demo-tiny
  echo "demo: the model is not cached and the Hub is out of reach, so the bundled tiny model is trained instead." >&2
fi

# One core is too few for Open MPI's default of a slot a rank, and binding would give each rank a single core.
command=(mpirun -np 2 --oversubscribe --bind-to none)
((EUID != 0)) || command+=(--allow-run-as-root)
command+=("$program" --config "$config")

if [[ -v CUDA_VISIBLE_DEVICES ]]; then
  gpus=$(tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -c '^[^-]' || true)
else
  gpus=$(nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU' || true)
fi
((gpus != 1)) || command+=(--share_gpus)
command+=("${@:2}")

echo "${command[*]}" >&2
"${command[@]}"

previous=
for word in "${@:2}"; do
  [[ $previous != --output[_-]dir ]] || run=$word
  [[ $word != --output[_-]dir=* ]] || run=${word#*=}
  previous=$word
done
echo >&2
exec "$program" report "$run"
