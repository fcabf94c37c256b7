#include "src/train/reference.hpp"

#include <fmt/core.h>
#include <xxhash.h>

#include <cmath>
#include <thread>
#include <utility>

#include "io/files.hpp"
#include "kernels/errors.hpp"
#include "mpi/stop.hpp"
#include "mpi/watchdog.hpp"
#include "src/config/checkpoint_options.hpp"
#include "src/config/schedule.hpp"
#include "src/load/content_hash.hpp"

namespace dpo {
namespace {

constexpr double kSecondsBetweenPieces = 30;

/// Named for all that a score depends on beside the tokens. The layout is not among that.
std::optional<std::filesystem::path> cache_folder_of(const World& world, const RunSpec& spec) {
  const auto root = cache_root(spec.options.cache_dir);
  const ModelSpec& model = spec.job.reference;
  const ModelSources& sources = spec.sources.reference;
  if (!root || !sources.base.files) return std::nullopt;  // random weights rehearse the pass too
  std::string key = fmt::format("arithmetic {} ", kArithmeticVersion);
  for (const auto* files : {&sources.base.files, &sources.base.merged_files, &sources.adapter.files}) {
    key += fmt::format("{} ", *files ? content_hash(world, **files, root) : 0);
  }
  world.on_leader([&] {
    key +=
        fmt::format("{} {} {} {} {} {} {}", fingerprint_of(model.folder / "config.json", sources.base),
                    model.adapter ? fingerprint_of(model.adapter_folder / "adapter_config.json", sources.adapter) : 0,
                    static_cast<int>(model.format), spec.hardware.is_gpu, static_cast<int>(spec.job.compute_type),
                    spec.job.fp8.forward, is_dpo(spec.options) ? spec.options.ld_alpha.value_or(1) : 1);
  });
  return *root / "reference" / fmt::format("{:016x}", XXH3_64bits(key.data(), key.size()));
}

/// Waits until no other job is scoring these examples into `folder`. Null where nothing can be written.
std::unique_ptr<FolderClaim> take_turn(const World& world, const RunSpec& spec,
                                       const std::optional<std::filesystem::path>& folder, const Say& say) {
  std::uint64_t examples = 0;
  for (const Example& example : spec.training) examples += example.hash;
  std::unique_ptr<FolderClaim> turn;
  std::int64_t noted = 0;
  for (bool has_waited = false;; has_waited = true) {
    std::int64_t is_taken = 0;
    world.on_leader([&] {
      if (!folder) return;
      try {
        std::filesystem::create_directories(*folder);
        turn = std::make_unique<FolderClaim>(*folder, FolderClaim::kBeat, fmt::format(".claim-{:016x}", examples));
      } catch (const FolderClaim::Taken&) {
        is_taken = 1;
      } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): saving the scores says why
      }
    });
    if (world.max(is_taken) == 0) return turn;
    if (!has_waited) say("reference: waiting for another job, which is scoring the same data");
    // What the other job adds to the cache is this one's progress too, and earns it another try.
    const std::int64_t scored = world.leads() ? ReferenceCache::entries_in(*folder) : 0;
    if (std::exchange(noted, scored) != scored) note_progress(Preparation::reference, scored);
    throw_if_stopped(world, as_duration(spec.options.max_time).value_or(0));
    std::this_thread::sleep_for(FolderClaim::kBeat);
  }
}

}  // namespace

ReferencePass::ReferencePass(const World& world, const RunSpec& spec, Say say, Keeping keeping)
    : ReferencePass(world, spec, std::move(say), keeping, cache_folder_of(world, spec)) {}

ReferencePass::ReferencePass(const World& world, const RunSpec& spec, Say say, Keeping keeping,
                             const std::optional<std::filesystem::path>& folder)
    : world_(world),
      spec_(spec),
      say_(std::move(say)),
      keeping_(keeping),
      turn_(take_turn(world, spec, folder, say_)),
      cache_(world, folder) {
  if (keeping == Keeping::required && !cache_root(spec.options.cache_dir)) {
    throw InputError("reference: there is no cache to keep the scores in, as HOME is not set. Set cache_dir.");
  }
  std::int64_t cached = 0, wanted = 0;
  // In the batches that the policy will first meet them in, so that both round alike.
  const auto look_up = [&](std::span<const Example> pairs, StepOrder order, std::int64_t steps) {
    steps = std::min(steps, ceil_div(std::ssize(pairs), *spec.options.global_batch_size));
    for (std::int64_t step = 0; step < steps; ++step) {
      std::vector<std::int64_t> indices = order.pairs_of(step);
      wanted += std::ssize(indices);
      cached += static_cast<std::int64_t>(
          std::erase_if(indices, [&](std::int64_t index) { return cache_.find(pairs[index]).has_value(); }));
      if (!indices.empty()) missing_.push_back({pairs, std::move(indices)});
    }
  };
  const std::int64_t pairs = std::ssize(spec.training);
  if (pairs > 0) look_up(spec.training, spec.training_order(), Schedule(spec.options, pairs).total_steps());
  look_up(spec.evaluation, spec.evaluation_order(), std::ssize(spec.evaluation));
  if (cached > 0)
    say_(fmt::format("reference: {} of {} {}s are in the cache", cached, wanted, example_noun(spec.options)));
  if (is_complete()) turn_.reset();
}

void ReferencePass::complete(Engine& engine) {
  const UnsavedWork unsaved;
  double last_saved = seconds_running();
  for (std::size_t done = 0; done < missing_.size(); ++done) {
    const Missing& batch = missing_[done];
    const std::vector<ExampleResult> results = [&] {
      const Watchdog::Timed timed;
      return engine.score_reference({batch.pairs, batch.indices});
    }();
    for (std::size_t i = 0; i < results.size(); ++i) {
      const Example& pair = batch.pairs[batch.indices[i]];
      const ReferenceCache::Scores scores = {results[i].completions.front().reference_logp,
                                             results[i].completions.back().reference_logp};
      if (keeping_ == Keeping::required && !std::isfinite(scores[0] + scores[1])) {
        throw std::runtime_error(fmt::format(
            "the reference's score of line {} of the data is not finite. Check its weights and that line.", pair.line));
      }
      cache_.add(pair, scores);
    }
    try {
      // Time that runs out with the last batch is left for the first step to notice.
      throw_if_stopped(world_, done + 1 < missing_.size() ? as_duration(spec_.options.max_time).value_or(0) : 0);
    } catch (const Stopped&) {
      world_.on_leader([&] { save(Keeping::required); });  // a stop promises that nothing is lost
      throw;
    }
    if (seconds_running() < last_saved + kSecondsBetweenPieces) continue;
    say_(fmt::format("reference: {} of {} batches scored", done + 1, missing_.size()));
    save(keeping_);
    last_saved = seconds_running();
  }
  missing_.clear();
  world_.on_leader([&] { save(keeping_); });
  turn_.reset();
}

void ReferencePass::complete_alone(const RankContext& context, const Phase& phase) {
  if (is_complete()) return;
  Engine alone(context, spec_.job.reference_alone(), {spec_.sources.reference}, phase, spec_.workload, spec_.hardware,
               spec_.options);
  complete(alone);
}

void ReferencePass::save(Keeping keeping) {
  const std::optional<std::string> cause = cache_.save();
  if (cause) {
    failure_ = fmt::format(
        "the reference's scores cannot be kept ({}), so the next start computes them again. Set cache_dir to a folder "
        "with room.",
        *cause);
  }
  if (keeping == Keeping::required && !failure_.empty()) throw std::runtime_error(failure_);
  if (cause) say_("warning: " + failure_);
}

ReferenceScores ReferencePass::scores_of(std::span<const Example> pairs) const {
  ReferenceScores scores;
  for (const Example& pair : pairs) scores.push_back(cache_.find(pair).value_or(ReferenceCache::Scores{NAN, NAN}));
  return scores;
}

}  // namespace dpo
