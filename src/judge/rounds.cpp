#include "src/judge/rounds.hpp"

#include <fmt/core.h>

#include <array>
#include <nlohmann/json.hpp>

#include "io/files.hpp"
#include "src/config/checkpoint_options.hpp"
#include "src/config/dataset_options.hpp"
#include "src/export/outlets.hpp"
#include "src/export/result_writer.hpp"
#include "src/judge/judge.hpp"
#include "src/judge/pairs.hpp"
#include "src/run/run_files.hpp"
#include "src/run/run_folder.hpp"

namespace dpo {
namespace {

namespace fs = std::filesystem;
using Use = PreparedRun::Use;

/// Where one round keeps its work.
struct Round {
  Round(const OutputOptions& options, std::int64_t count)
      : number(count), name(fmt::format("round-{}", count)), folder(fs::path(options.output_dir) / name) {}

  /// Once they are there, the round has nothing left to sample or judge.
  [[nodiscard]] fs::path pairs() const { return folder.string() + ".jsonl"; }
  [[nodiscard]] fs::path held_out_pairs() const { return folder.string() + ".eval.jsonl"; }

  std::int64_t number;
  std::string name;
  fs::path folder;
};

/// With the last round's result as the model. An adapter is trained further, so its rank and its base stay.
Options at_start_of(const Round& round, Options options) {
  if (round.number == 1) return options;
  const fs::path last = Round(options, round.number - 1).folder;
  if (uses_lora(options)) {
    options.adapter_name_or_path = trained_adapter_in(last);
  } else {
    options.model_name_or_path = last;
  }
  return options;
}

/// Those of an ordinary run on the round's pairs.
Options training_options(const Round& round, const Options& all) {
  Options options = at_start_of(round, all);
  static_cast<JudgingOptions&>(options) = {};
  const Options defaults;
  for (const OptionSpec& spec : dataset_options())
    std::visit([&](auto member) { options.*member = defaults.*member; }, spec.member);
  options.dataset_name = round.pairs();
  if (is_taken(round.held_out_pairs())) options.eval_dataset_name = round.held_out_pairs();
  options.output_dir = round.folder;
  if (!options.logging_dir.empty()) options.logging_dir = fs::path(options.logging_dir) / round.name;
  options.run_name = fmt::format(
      "{}-{}", all.run_name.empty() ? fs::canonical(all.output_dir).filename().string() : all.run_name, round.name);
  options.push_to_hub = false;
  if (round.number < all.rounds) options.export_dtype = "float32";  // 16 bits would undo most small updates
  return options;
}

bool evaluates(const Options& options) {
  return has_evaluation_set(options) &&
         (options.eval_strategy != "no" || options.eval_on_start || options.eval_samples > 0 || tracks_best(options));
}

/// False if there is no pair to write.
bool write_pairs(const World& world, const Options& options, const Round& round, Use use, const Judge& judge,
                 const Say& say) {
  const bool is_held_out = use == Use::sample;
  const fs::path file = is_held_out ? round.held_out_pairs() : round.pairs();
  if (world.max(world.leads() && is_taken(file) ? 1 : 0) == 1) return true;
  const Samples samples = [&] {
    PreparedRun run(world, at_start_of(round, options), use, say);
    SamplingSettings settings = run.sampling_settings();
    settings.seed += round.number - 1;
    return Samples(world, run, settings, std::array{Speaker::policy}, file, say);
  }();
  const NewPairs pairs(samples, judge.score(samples), options, NewPairs::Form::tokens);
  say(fmt::format("round {}{}: {}", round.number, is_held_out ? ", held out" : "", pairs.summary()));
  if (pairs.pairs == 0 && round.number == 1 && !is_held_out) refuse_no_pairs(samples.file);
  if (pairs.pairs > 0) world.on_leader([&] { write_durably(file, pairs.lines); });
  return pairs.pairs > 0;
}

/// A judge that has failed is often mended in its command, and that must not make an unfinished run another.
void adopt_new_judge(const RunIdentity& now, const Say& say) {
  const fs::path folder = now.options.output_dir;
  std::optional<StoredRun> stored = holds_run(folder) ? StoredRun::in(folder) : std::nullopt;
  if (!stored || stored->is_finished || is_same_run(stored->identity, now)) return;
  stored->identity.options.judge_command = now.options.judge_command;
  stored->identity.options.reward_model_name_or_path = now.options.reward_model_name_or_path;
  if (!is_same_run(stored->identity, now)) return;
  const FolderClaim claim(folder);
  stored->write(folder);
  say("note: the judge has changed. Rounds that have their pairs keep them, and it judges the rest.");
}

/// Before another run takes the folder. Samples are named after their settings, and so may stay.
void remove_pairs(const OutputOptions& options, const Inputs& inputs) {
  const FolderClaim claim(options.output_dir);
  Manifest files;
  for (std::int64_t number = 1; files.empty() || is_taken(Round(options, number - 1).pairs()); ++number) {
    const Round round(options, number);
    files.insert(files.begin(), {{round.held_out_pairs().filename()}, {round.pairs().filename()}});
  }
  remove_listed(options.output_dir, files, inputs);
}

/// Makes a round's result, and its logs, those of the whole run.
void publish(const Round& round, const Options& options, RunFolder& folder, const Say& say) {
  for (const char* name : {kMetricsFile, kWorstPairsFile, kEvalSamplesFile}) {
    if (!is_taken(round.folder / name)) continue;
    const Draft copy(draft_of(folder.path() / name));
    fs::copy_file(round.folder / name, copy.path());
    publish_file(copy.path(), folder.path() / name);
  }
  const Draft draft(result_draft_in(folder.path()));
  const Result result = Result::in(round.folder).value();
  for (const CheckedFile& file : result.files) {
    if (file.name == kModelCard) continue;
    fs::create_directories((draft.path() / file.name).parent_path());
    fs::copy_file(round.folder / file.name, draft.path() / file.name);
  }
  const auto [metrics, pairs] = FinalFigures::in(round.folder);
  const ModelCard card(options, adapter_config_in(draft.path()),
                       {pairs, trained_adapter_in(round.folder) != round.folder});
  add_model_card(draft.path(), folder.path(), card.text(metrics), say);
  for (const std::string& note : folder.publish(draft.path())) say("note: " + note);
  folder.finish();
}

/// Claims `output_dir`, on rank 0, and settles the result's type, which later rounds could not tell from their model.
std::unique_ptr<RunFolder> open_folder(const World& world, Options& options, const Say& say) {
  const PreparedRun start(world, options, Use::sample_training, [](std::string_view) {});
  RunIdentity identity = start.identity();
  identity.options = options;
  identity.data = start.prompts().fingerprint();
  const DType type = result_type(options, start.spec().job.policy);
  if (!uses_lora(options))
    options.export_dtype = type == DType::float32 ? "float32" : type == DType::float16 ? "float16" : "bfloat16";
  std::unique_ptr<RunFolder> folder;
  world.on_leader([&] {
    adopt_new_judge(identity, say);
    folder = std::make_unique<RunFolder>(identity, start.inputs());
    if (folder->has_result() && !folder->is_untidy()) return;
    if (!folder->replaced().empty()) remove_pairs(options, folder->inputs());
    folder->begin();
    if (folder->has_result()) folder->finish();
  });
  return folder;
}

Metrics run_rounds(const World& world, const Options& options, const std::set<std::string>& given, const Judge& judge,
                   RunFolder* folder, const Say& say) {
  Metrics metrics;
  std::int64_t done = 0;
  for (; done < options.rounds; ++done) {
    const Round round(options, done + 1);
    say(fmt::format("round {} of {}: on the model's own answers to the data's prompts, in {}", round.number,
                    options.rounds, round.folder.string()));
    const bool has_pairs = world.max(world.leads() && is_taken(round.pairs()) ? 1 : 0) == 1;
    if (!has_pairs && evaluates(options)) write_pairs(world, options, round, Use::sample, judge, say);
    if (!write_pairs(world, options, round, Use::sample_training, judge, say)) {
      say(fmt::format("finished early, after round {}: the judge no longer tells the model's answers apart", done));
      break;
    }
    metrics = train(world, training_options(round, options), given, say);
  }
  world.on_leader([&] { publish(Round(options, done), options, *folder, say); });
  say(fmt::format("saved the result of round {} in {}", done, options.output_dir));
  return metrics;
}

}  // namespace

Metrics train_in_rounds(const World& world, Options options, const std::set<std::string>& given, const Say& say) {
  if (!has_judge(options)) return train(world, options, given, say);
  world.on_leader([&] { adopt_stored_date(options, given); });
  world.broadcast(options.template_date);
  const Judge judge(world, options, say);
  const std::unique_ptr<RunFolder> folder = open_folder(world, options, say);
  Metrics metrics;
  if (world.max(folder && folder->has_result() ? 1 : 0) == 1) {
    say(fmt::format("this run has already finished, in {}", options.output_dir));
  } else {
    metrics = run_rounds(world, options, given, judge, folder.get(), say);
  }
  options.report_to.clear();  // each round has reported for itself
  world.on_leader([&] { Outlets(options, say).finish(); });
  return metrics;
}

}  // namespace dpo
