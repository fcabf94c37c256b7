#include "src/config/commands.hpp"

#include <fmt/core.h>

#include <array>
#include <string>

namespace dpo {
namespace {

constexpr auto kCommands = std::to_array<CommandSpec>({
    {.command = Command::train,
     .name = "train",
     .help = "Train, and leave a folder that Transformers or PEFT loads. The default.",
     .trains = true,
     .details = R"(Start one process for each GPU. The same command again resumes a run that was stopped.

  dpo_hpc --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --dataset_name pairs.jsonl
  mpirun -np 8 dpo_hpc --config run.yaml --beta 0.05 --output_dir runs/beta-0.05
)"},
    {.command = Command::sweep,
     .name = "sweep",
     .help = "Train every combination of some options' values, then rank the runs.",
     .trains = true,
     .details = R"(Each run gets a folder in output_dir, and the reference is scored once for all. The same command
again resumes. A run that fails does not end the sweep. --json prints a line a run, best first.

  mpirun -np 8 dpo_hpc sweep --config run.yaml --sweep beta=0.05,0.1 learning_rate=1e-6,5e-6
)"},
    {.command = Command::plan,
     .name = "plan",
     .help = "Say whether the run fits, and in which layout. Needs only the model's config.json.",
     .trains = true,
     .details = R"(It plans for this machine, or for the one that the options describe.

  dpo_hpc plan --config run.yaml --nodes 2 --gpus_per_node 8 --gpu_memory_gib 80
)"},
    {.command = Command::inspect,
     .name = "inspect",
     .help = "Show the tokens that will be scored, and what was cut or dropped.",
     .details = R"(It reads the tokenizer and the data, and no weights. --json prints each kept pair's token ids.

  dpo_hpc inspect --config run.yaml
)",
     .options =
         "model_name_or_path, model_revision, tokenizer_name_or_path, Data sets, Data, Scored tokens, objective, "
         "use_peft, lora_modules_to_save, adapter_name_or_path, Recipes, cache_dir, json"},
    {.command = Command::download,
     .name = "download",
     .help = "Fetch all that the run needs from the Hub, and stop.",
     .details = R"(Run it where there is a network, so that the job needs none.

  dpo_hpc download --config run.yaml
)",
     .options = "model_name_or_path, model_revision, tokenizer_name_or_path, adapter_name_or_path, "
                "ref_model_name_or_path, reward_model_name_or_path, Data sets, Recipes, cache_dir"},
    {.command = Command::reference,
     .name = "reference",
     .help = "Score the pairs with the reference, fill the cache, and stop.",
     .details = R"(Runs on the same pairs then load no reference, whatever their beta or learning rate.

  mpirun -np 8 dpo_hpc reference --config run.yaml
)",
     .options = "Model, Quantization, use_peft, adapter_name_or_path, Reference, Data sets, Data, Scored tokens, "
                "objective, loss_type, ld_alpha, per_device_train_batch_size, Recipes, Layout, cache_dir"},
    {.command = Command::eval,
     .name = "eval",
     .help = "Score the evaluation pairs (else the training pairs), in file order.",
     .details = R"(The model may be a run's folder. --json prints a line for each pair.

  dpo_hpc eval --model_name_or_path runs/first --eval_dataset_name held_out.jsonl
)",
     .options = "Model, Quantization, adapter_name_or_path, Reference, Data sets, Data, Scored tokens, Objective, "
                "Recipes, Layout, cache_dir, json"},
    {.command = Command::generate,
     .name = "generate",
     .help = "Sample answers to --prompt, or to the prompts of the data.",
     .details = R"(The model may be an adapter, a run's folder or a checkpoint. --json prints a line for each sample.

  dpo_hpc generate --model_name_or_path runs/first --prompt "Why is the sky blue?" --temperature 0
)",
     .options = "model_name_or_path, model_revision, tokenizer_name_or_path, dtype, bf16, Quantization, "
                "adapter_name_or_path, Data sets, columns, prompt_format, apply_chat_template, chat_template, "
                "chat_template_kwargs, max_prompt_length, seed, device, zero_stage, offload_param, gpu_memory_gib, "
                "host_memory_gib, share_gpus, Sampling, cache_dir, json"},
    {.command = Command::pairs,
     .name = "pairs",
     .help = "Sample answers to the data's prompts, judge them, and write preference pairs.",
     .arguments = "--to FILE.jsonl [--config FILE] [--OPTION VALUE ...]",
     .details = R"(num_samples is 4 unless set. The samples are kept beside the file, and are not made twice.

  dpo_hpc pairs --model_name_or_path runs/first --judge_command ./judge.py --to new.jsonl
)",
     .options = "model_name_or_path, model_revision, Quantization, adapter_name_or_path, Data sets, pairing, "
                "min_score_gap, chat_template, chat_template_kwargs, max_prompt_length, seed, Layout, max_time, "
                "Sampling, judge_command, reward_model_name_or_path, judge_timeout, cache_dir, json"},
    {.command = Command::compare,
     .name = "compare",
     .help = "Sample from a run and from its reference, and say which a judge prefers.",
     .arguments = "RUN [--OPTION VALUE ...]",
     .details = R"(The prompts are the run's evaluation set, unless others are named. The figures also go to
compare.json in the run's folder, or --to another file.

  dpo_hpc compare runs/first --eval_dataset_name unseen.jsonl --judge_command ./judge.py
)",
     .options = "ref_model_name_or_path, Data sets, max_prompt_length, seed, Layout, max_time, Sampling, "
                "judge_command, reward_model_name_or_path, judge_timeout, cache_dir, json"},
    {.command = Command::report,
     .name = "report",
     .help = "Say what happened in runs, and draw it.",
     .arguments = "RUN [RUN ...] [--to PAGE.html] [--json | --csv]",
     .details = R"(A run is an output_dir or its metrics.h5, finished or not. A sweep's folder stands for its runs.
Several runs are ranked first.

  dpo_hpc report runs/beta-0.1 runs/beta-0.05 --to compare.html

  --to PAGE.html   The page. Unset, report.html in the first run's folder.
  --json           Print a line for each run, with its summary and findings.
  --csv            Print a row for each step of each run.
)",
     .options = "none"},
    {.command = Command::export_run,
     .name = "export",
     .help = "Write a run or a checkpoint as a model or an adapter.",
     .arguments = "RUN --to DIR [--OPTION VALUE ...]",
     .details = R"(A run knows its own options, so no file of them is read.

  dpo_hpc export runs/lora/checkpoint-500 --to merged --merge
)",
     .options = "model_name_or_path, model_revision, device, export_dtype, cache_dir"},
    {.command = Command::job,
     .name = "job",
     .help = "Print a script that trains under a scheduler, SLURM or PBS.",
     .trains = true,
     .arguments = "slurm|pbs [--config FILE] [--OPTION VALUE ...]",
     .details = R"(The script asks for what the plan needs, and goes on in a new job when its time is up.
With a sweep it is an array, with a task for each run.

  dpo_hpc job slurm --config run.yaml --nodes 2 --gpus_per_node 8 --time 12h >run.sh
)"},
    {.command = Command::doctor,
     .name = "doctor",
     .help = "Check the build, the ranks, their links and output_dir. Start it as a run.",
     .details = "  mpirun -np 8 dpo_hpc doctor --output_dir runs/first\n",
     .options = "device, share_gpus, output_dir, json"},
    {.command = Command::bench,
     .name = "bench",
     .help = "Time training steps, or sampling, on random weights and pairs of the given lengths.",
     .trains = true,
     .details = R"(Its own defaults are random weights, 32 pairs a step, one epoch, no max_length, and LoRA on all
linear layers.

  dpo_hpc bench --model_name_or_path FOLDER_WITH_CONFIG_JSON --lengths lengths.csv --use_peft
)",
     .options = "Model, Quantization, LoRA, Reference, Objective, Steps, Layout, Sampling, json"},
});

}  // namespace

bool CommandSpec::reads(const OptionGroup& group, const OptionSpec& spec) const {
  if (!group.only_for.empty()) return group.only_for.find(name) != std::string_view::npos;
  const std::string list = fmt::format(", {}, ", options);
  const auto has = [&](std::string_view item) { return list.find(fmt::format(", {}, ", item)) != std::string::npos; };
  return options.empty() || has(group.title) || has(spec.name);
}

std::span<const CommandSpec> commands() { return kCommands; }

}  // namespace dpo
