#include "src/plan/plan.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <set>
#include <tuple>
#include <vector>

#include "src/data/example_store.hpp"
#include "src/plan/library_memory.hpp"
#include "src/plan/pieces.hpp"
#include "src/plan/time_model.hpp"

namespace dpo {
namespace {

constexpr std::int64_t kPairBytes = 300;  // its place, its turn, its reference's scores and its margins

/// 128-row tiles of this many tokens fill an H100's 132 multiprocessors a whole number of times.
constexpr std::int64_t kGpuChunkStep = 2112;
constexpr std::int64_t kCpuChunkStep = 128;
constexpr std::int64_t kChunkSteps = 8;
/// Below this hidden size kernels are short, and a chunk may have more tokens in proportion, up to so many times.
constexpr std::int64_t kNarrowSize = 2048, kMostChunkGain = 3;
/// Of a slice of the vocabulary: enough for a matmul at full speed, and for a collective at full bandwidth.
constexpr std::int64_t kSliceRows = 8192;
constexpr double kSlicesHandicap = 1.04;  // the time model does not see the launches that they add

template <typename T>
std::vector<T> unless_given(const std::optional<T>& given, std::vector<T> all) {
  return given ? std::vector<T>{*given} : std::move(all);
}

std::optional<AttentionKernel> asked_attention(const LayoutOptions& options) {
  if (options.attention == "auto") return std::nullopt;
  return options.attention == "cudnn" ? AttentionKernel::cudnn : AttentionKernel::builtin;
}

bool is_clearly_faster(double seconds, const Phase& than) { return seconds < 0.99 * than.step_seconds; }

/// How the model is cut into units.
struct UnitCuts {
  int expert_parallel;
  std::int64_t vocabulary_slices;
};

struct Chunking {
  Extent chunk;
  std::optional<Cutting> cutting;
};

class Search {
 public:
  Search(const Job& job, const UnitCuts& cuts, const Workload& workload, const Hardware& hardware,
         const LayoutOptions& options)
      : job_(job.with_experts_on(cuts.expert_parallel)),
        slices_(cuts.vocabulary_slices),
        units_(job_, slices_),
        workload_(workload),
        hardware_(hardware),
        options_(options) {}

  /// `chosen` is the one to beat.
  [[nodiscard]] Phase best(const std::optional<Phase>& chosen) const {
    const std::vector<Chunking> usual = chunkings(/*is_short=*/false), all = chunkings(/*is_short=*/true);
    const Phase phase = best_with(usual, chosen);
    return phase.fits || all.size() == usual.size() ? phase : best_with(all, chosen);
  }

  [[nodiscard]] Phase best_with(const std::vector<Chunking>& allowed, std::optional<Phase> chosen = {}) const {
    for (Layout layout : placements()) {
      layout.attention = asked_attention(options_);
      layout.expert_parallel = job_.expert_parallel;
      layout.vocabulary_slices = slices_;
      for (const auto& [size, cutting] : allowed) {
        layout.chunk = size;
        layout.cutting = cutting;
        for (const std::int64_t count : wave_lengths(size, cutting)) {
          layout.chunks_per_wave = count;
          bool may_fit = false;
          for (const Layout& variant : variants(layout)) may_fit |= challenge(chosen, variant);
          if (!may_fit) break;  // a longer wave needs more
        }
      }
    }
    return *chosen;
  }

  [[nodiscard]] Phase best_like(const Layout& layout) const { return saving_what_fits(layout); }

 private:
  [[nodiscard]] std::vector<Layout> placements() const {
    const bool trains = job_.trains;
    // On the CPU, offloading frees nothing unless the memory that stands for a GPU's is capped.
    const auto offloads = hardware_.is_gpu || options_.gpu_memory_gib ? std::vector{false, true} : std::vector{false};
    const auto stages = hardware_.ranks == 1 ? std::vector<std::int64_t>{0} : std::vector<std::int64_t>{1, 2, 3};
    const bool has_nodes = hardware_.has_equal_nodes && hardware_.ranks > hardware_.ranks_in_node;
    std::vector<Layout> layouts;
    for (const bool param : unless_given(options_.offload_param, offloads)) {
      for (const bool optimizer : trains ? unless_given(options_.offload_optimizer, offloads) : std::vector{false}) {
        for (const bool offloads_inputs :
             trains ? unless_given(options_.activation_offloading, offloads) : std::vector{false}) {
          for (const std::int64_t stage : unless_given(options_.zero_stage, stages)) {
            for (const bool precomputes : reference_choices()) {
              const auto stage_number = static_cast<int>(stage);
              if (stage == 3 && has_nodes)
                layouts.push_back({stage_number, optimizer, param, offloads_inputs, true, precomputes});
              layouts.push_back({stage_number, optimizer, param, offloads_inputs, false, precomputes});
            }
          }
        }
      }
    }
    for (std::size_t i = 0; i < layouts.size(); ++i) {
      if (!layouts[i].shares_update()) continue;
      Layout early = layouts[i];
      early.sends_gradients_early = true;
      layouts.insert(layouts.begin() + static_cast<std::ptrdiff_t>(i++), early);
    }
    return layouts;
  }

  /// Puts `layout` in the place of `chosen` if it is better. False if it was found not to fit.
  bool challenge(std::optional<Phase>& chosen, const Layout& layout) const {
    // Simpler layouts come first, and another must be clearly faster. Timing is cheaper than sizing.
    const auto could_win = [&](double seconds) {
      if (!chosen || !chosen->fits) return true;
      return is_clearly_faster(chosen->layout.vocabulary_slices < slices_ ? kSlicesHandicap * seconds : seconds,
                               *chosen);
    };
    if (!could_win(step_seconds(job_, units_, saving(layout, job_.policy.architecture.depth()), workload_, hardware_)))
      return true;
    const Phase phase = saving_what_fits(layout);
    if (phase.fits ? could_win(phase.step_seconds) : !chosen || excess(phase) < excess(*chosen)) chosen = phase;
    return phase.fits;
  }

  /// The ways to recompute, to sample and to convert weights in those `waves`.
  [[nodiscard]] std::vector<Layout> variants(const Layout& waves) const {
    std::vector<Layout> layouts = {waves};
    if (most_saving() > 0) layouts.emplace_back(waves).recomputes_selectively = true;
    const bool is_whole = !waves.offload_param && (waves.zero_stage < 3 || hardware_.ranks == 1);
    // In training, a quantized model is to stay small.
    const bool converts = job_.trains ? job_.fp8.any() && !units_.dequantizes()
                                      : workload_.sampling && (units_.dequantizes() || job_.fp8.forward);
    const auto conversions = is_whole && converts ? std::vector{false, true} : std::vector{false};
    const auto counts = workload_.sampling
                            ? sample_counts(*workload_.sampling, units_.layers, job_.compute_type, hardware_)
                            : std::vector<std::int64_t>{0};
    std::vector<Layout> all;
    for (Layout layout : layouts) {
      for (const bool once : conversions) {
        layout.converts_once = once;
        for (const std::int64_t count : counts) all.emplace_back(layout).samples = count;
      }
    }
    return all;
  }

  [[nodiscard]] std::vector<bool> reference_choices() const {
    switch (job_.reference_kind) {
      case ReferenceKind::shared_base: return unless_given(options_.precompute_ref_log_probs, {false, true});
      case ReferenceKind::own_copy: return unless_given(options_.precompute_ref_log_probs, {true, false});
      default: return {false};
    }
  }

  [[nodiscard]] std::int64_t pairs_of_rank() const { return workload_.pairs_of_busiest(hardware_.ranks); }
  [[nodiscard]] std::int64_t mean_share() const {
    return pairs_of_rank() * workload_.total.tokens / workload_.total.examples;
  }
  /// Tokens that a rank's share of a step seldom exceeds.
  [[nodiscard]] std::int64_t share() const {
    const std::int64_t largest = workload_.largest.tokens;
    return std::min(mean_share() + mean_share() / 4 + largest,
                    ceil_div(pairs_of_rank(), workload_.group_size()) * largest);
  }

  /// Each kind of row gets a little more than its share in the data.
  [[nodiscard]] Extent chunk_of(std::int64_t tokens) const {
    const Extent& total = workload_.total;
    const auto scaled = [&](std::int64_t rows) { return tokens * rows / std::max<std::int64_t>(1, total.tokens); };
    const std::int64_t pairs = std::min(workload_.pairs_per_step, 4 * scaled(total.examples) + 1);
    return {tokens, std::min(tokens, scaled(total.scored) * 9 / 8), pairs,
            pairs * ceil_div(total.completions, total.examples)};
  }

  /// First those that hold any group whole, largest first.
  [[nodiscard]] std::vector<Chunking> chunkings(bool is_short) const {
    const std::int64_t step = hardware_.is_gpu ? kGpuChunkStep : kCpuChunkStep;
    const std::int64_t steps = std::clamp(kChunkSteps * kNarrowSize / job_.policy.architecture.hidden_size, kChunkSteps,
                                          kChunkSteps * (hardware_.is_gpu ? kMostChunkGain : 1));
    const std::int64_t most = std::min({steps * step, share(), options_.wave_tokens.value_or(share())});
    const Extent& largest = workload_.largest;
    std::vector<Chunking> all;
    for (std::int64_t tokens = most; may_stay_whole(workload_, options_); tokens = (tokens - 1) / step * step) {
      all.push_back({chunk_of(tokens).at_least(largest)});
      if (tokens <= largest.tokens) break;
    }
    for (const Cutting& cutting : cuttings(workload_, hardware_, options_, {step, kChunkSteps}, is_short)) {
      const std::int64_t tokens = cutting.piece_tokens;
      const Extent uncut{tokens, std::min(tokens, largest.scored), largest.examples, largest.completions};
      all.push_back({chunk_of(tokens).at_least(uncut), cutting});
    }
    return all;
  }

  [[nodiscard]] std::vector<std::int64_t> wave_lengths(const Extent& chunk,
                                                       const std::optional<Cutting>& cutting) const {
    if (cutting && workload_.longer_than(chunk.tokens) == workload_.total) return {1};
    const std::int64_t tokens = std::max<std::int64_t>(1, chunk.tokens);
    const std::int64_t whole_share = std::max<std::int64_t>(1, ceil_div(share(), tokens));
    if (options_.wave_tokens) return {std::clamp<std::int64_t>(*options_.wave_tokens / tokens, 1, whole_share)};
    std::vector<std::int64_t> lengths;
    for (std::int64_t count = 1; count < whole_share; count *= 2) lengths.push_back(count);
    const std::int64_t usual_share = ceil_div(mean_share() + mean_share() / 16, tokens);
    if (usual_share < whole_share && !std::has_single_bit(static_cast<std::uint64_t>(usual_share))) {
      lengths.insert(std::ranges::upper_bound(lengths, usual_share), usual_share);
    }
    lengths.push_back(whole_share);
    return lengths;
  }

  [[nodiscard]] std::int64_t most_saving() const {
    return job_.trains && options_.gradient_checkpointing != true ? job_.policy.architecture.depth() : 0;
  }

  static Layout saving(Layout layout, std::int64_t layers) {
    layout.saving_layers = layers;
    return layout;
  }

  [[nodiscard]] Phase saving_what_fits(const Layout& layout) const {
    const Phase least = sized(saving(layout, options_.gradient_checkpointing == false ? most_saving() : 0));
    const Phase plain = raised(least, &Layout::saving_layers, most_saving());
    // The same memory may be better spent on attention's output first.
    const std::int64_t depth = job_.policy.architecture.depth();
    Layout hoped = plain.layout;
    hoped.attention_layers = depth;
    if (!plain.fits || !is_clearly_faster(step_seconds(job_, units_, hoped, workload_, hardware_), plain)) return plain;
    const Phase other = raised(raised(least, &Layout::attention_layers, depth), &Layout::saving_layers, most_saving());
    return is_clearly_faster(other.step_seconds, plain) ? other : plain;
  }

  /// With as many of those `layers` as fit, up to `most`.
  [[nodiscard]] Phase raised(Phase phase, std::int64_t Layout::*layers, std::int64_t most) const {
    while (phase.fits && phase.layout.*layers < most) {
      Layout layout = phase.layout;
      layout.*layers = (layout.*layers + most + 1) / 2;
      const Phase trial = sized(layout);
      if (trial.fits) {
        phase = trial;
      } else {
        most = layout.*layers - 1;
      }
    }
    return phase;
  }

  [[nodiscard]] Phase sized(Layout layout) const {
    Arena arena;
    const Buffers buffers(arena, job_, units_, layout, workload_, hardware_);
    layout.layers_in_gradients = std::ssize(buffers.decoder->in_gradients);
    const Footprint& bytes = arena.footprint();
    const bool is_gpu = hardware_.is_gpu;
    const LibraryMemory libraries = library_memory(
        hardware_, bytes.of(Memory::pinned), extra_groups(hardware_, layout.expert_parallel, layout.context_ranks()));
    const std::int64_t on_host = bytes.of(Memory::pinned) + bytes.of(Memory::host) + data_bytes() +
                                 libraries.host_bytes + (is_gpu ? 0 : bytes.of(Memory::device));
    Phase phase{layout, bytes, bytes.of(Memory::device) + libraries.gpu_bytes, on_host * hardware_.ranks_in_node,
                step_seconds(job_, units_, layout, workload_, hardware_)};
    phase.fits = excess(phase) <= 1;
    return phase;
  }

  /// More tokens than a store holds lie in a mapped file, whose pages the system can take back.
  [[nodiscard]] std::int64_t data_bytes() const {
    const std::int64_t tokens =
        workload_.total.tokens / std::max<std::int64_t>(1, workload_.total.examples) * workload_.pairs_held;
    return workload_.pairs_held * kPairBytes +
           std::min<std::int64_t>(tokens * size_of(DType::int32), ExampleStore::kMostHeld);
  }

  [[nodiscard]] double excess(const Phase& phase) const {
    return std::max(static_cast<double>(phase.gpu_bytes) / static_cast<double>(hardware_.gpu_bytes),
                    static_cast<double>(phase.host_bytes) / static_cast<double>(hardware_.host_bytes));
  }

  Job job_;
  std::int64_t slices_;
  JobUnits units_;
  const Workload& workload_;
  const Hardware& hardware_;
  const LayoutOptions& options_;
};

/// None, the most ranks whose tokens need not leave their node, and the most of all.
std::set<int> expert_splits(const Job& job, const Hardware& hardware, const LayoutOptions& options) {
  if (job.experts() == 0) return {1};
  if (options.expert_parallel) return {static_cast<int>(*options.expert_parallel)};
  const auto largest_in = [&](int ranks) {
    int count = static_cast<int>(std::min<std::int64_t>(ranks, job.experts()));
    while (ranks % count != 0) --count;
    return count;
  };
  return {1, largest_in(std::gcd(hardware.ranks, hardware.ranks_in_node)), largest_in(hardware.ranks)};
}

/// With the vocabulary whole, or in slices.
std::set<std::int64_t> slice_counts(const Job& job, const LayoutOptions& options) {
  if (options.vocabulary_slices) return {*options.vocabulary_slices};
  return {1, ceil_div(job.policy.architecture.vocabulary, kSliceRows)};
}

UnitCuts cuts_of(const Layout& layout) { return {layout.expert_parallel, layout.vocabulary_slices}; }

Phase best_phase(const Job& job, const Workload& workload, const Hardware& hardware, const LayoutOptions& options) {
  std::optional<Phase> best;
  for (const std::int64_t slices : slice_counts(job, options)) {
    for (const int ranks : expert_splits(job, hardware, options))
      best = Search(job, {ranks, slices}, workload, hardware, options).best(best);
  }
  const Phase phase = best.value();
  if (phase.fits || phase.layout.attention) return phase;
  // The last thing to give up is cuDNN's attention, whose workspace can take gigabytes.
  Layout builtin = phase.layout;
  builtin.attention = AttentionKernel::builtin;
  const Phase other = Search(job, cuts_of(builtin), workload, hardware, options).best_like(builtin);
  return other.gpu_bytes < phase.gpu_bytes ? other : phase;
}

Plan search_once(const Job& job, const Workload& workload, const Hardware& hardware, const LayoutOptions& options) {
  Plan plan{best_phase(job, workload, hardware, options)};
  if (job.reference_kind == ReferenceKind::own_copy && plan.main.layout.precomputes_reference) {
    const Job alone = job.reference_alone();
    Workload scoring = workload;
    scoring.sampling.reset();
    const Layout& main = plan.main.layout;
    LayoutOptions alike = options;
    if (main.attention == AttentionKernel::builtin) alike.attention = "builtin";
    alike.expert_parallel = main.expert_parallel;  // a communicator is never given back
    alike.context_parallel = main.context_ranks();
    // In the policy's chunks and slices it rounds as the policy will, so the first loss is exactly ln 2.
    plan.reference = Search(alone, cuts_of(main), scoring, hardware, alike).best_with({{main.chunk, main.cutting}});
    if (!plan.reference->fits) plan.reference = best_phase(alone, scoring, hardware, alike);
  }
  return plan;
}

auto layout_options(const LayoutOptions& options) {
  return std::tuple(options.zero_stage, options.offload_param, options.offload_optimizer, options.activation_offloading,
                    options.gradient_checkpointing, options.precompute_ref_log_probs);
}

}  // namespace

Plan make_plan(const Job& job, const Workload& workload, const Hardware& hardware, const LayoutOptions& options) {
  Plan plan = search_once(job, workload, hardware, options);
  // Among near ties, the winner depends on what else was allowed. `run.yaml` allows less, and must give the same plan.
  for (LayoutOptions fixed = options; plan.fits();) {
    const LayoutOptions next = resolved(fixed, job, plan, hardware);
    if (layout_options(next) == layout_options(fixed)) break;
    const Plan again = search_once(job, workload, hardware, next);
    if (!again.fits()) break;
    plan = again;
    fixed = next;
  }
  return plan;
}

LayoutOptions resolved(LayoutOptions options, const Job& job, const Plan& plan, const Hardware& hardware) {
  const Layout& layout = plan.main.layout;
  const Layout& scoring = plan.reference ? plan.reference->layout : layout;
  options.device = hardware.is_gpu ? "cuda" : "cpu";
  // An option stays `auto` where one value would not describe the plan, or would refuse another count of ranks.
  if (scoring.zero_stage <= layout.zero_stage) options.zero_stage = layout.zero_stage;
  if (layout.offload_param || !scoring.offload_param) options.offload_param = layout.offload_param;
  if (layout.saving_layers % job.policy.architecture.depth() == 0)
    options.gradient_checkpointing = layout.saving_layers == 0;
  options.offload_optimizer = layout.offload_optimizer;
  options.activation_offloading = layout.offloads_activations;
  options.precompute_ref_log_probs = layout.precomputes_reference;
  return options;
}

}  // namespace dpo
