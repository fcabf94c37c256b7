#include "src/plan/time_model.hpp"

#include <algorithm>
#include <cmath>

#include "src/model/token_exchange.hpp"

namespace dpo {
namespace {

constexpr double kFp8Gain = 1.7;  // with a scale for each row, over bf16
// Both measured on an H100, with about 1,000 rows an expert:
constexpr double kExpertSlowdown = 1.15;    // likewise of the experts' products
constexpr double kSm80ExpertRate = 220e12;  // the most that they reach without Hopper's twin

// Where ranks share out the experts. Both are assumed, not measured.
constexpr double kBusiestRank = 1.2;       // its rows, beside those of a rank with as many experts and an even load
constexpr double kExchangeLatency = 2e-5;  // seconds

// What pieces cost, all estimated.
constexpr double kProjectionShare = 0.15;  // of a layer's matmuls, which the backward pass runs once more
constexpr double kPieceLoss = 0.1;         // of attention's speed
constexpr double kSummaries = 1.5;         // of a recurrence's work, which ranks that share it do beside that

double bytes_of(const ModelLayout& layout, std::int64_t UnitLayout::*member = &UnitLayout::bytes) {
  std::int64_t sum = 0;
  for (const UnitLayout& unit : layout.units) sum += unit.*member;
  return static_cast<double>(sum);
}

/// The bytes of a layout that one rank computes with.
struct UsedBytes {
  explicit UsedBytes(const ModelLayout& layout) {
    for (const UnitLayout& unit : layout.units) {
      common += static_cast<double>(unit.parts() == 1 ? unit.bytes : 0);
      own_experts += static_cast<double>(unit.largest_part);
    }
  }
  [[nodiscard]] double all() const { return common + own_experts; }

  double common = 0, own_experts = 0;
};

/// One rank's mean step.
class Step {
 public:
  Step(const Job& job, const JobUnits& units, const Layout& layout, const Workload& workload, const Hardware& hardware)
      : job_(job),
        units_(units),
        layout_(layout),
        workload_(workload),
        hardware_(hardware),
        speed_(speeds_of(hardware)) {
    const Extent cut = layout.cutting ? workload.longer_than(layout.chunk.tokens) : Extent{};
    cut_ = static_cast<double>(cut.tokens) / std::max(1.0, static_cast<double>(workload.total.tokens));
    // The step waits for a rank that has a whole number of groups, or for a context group that has.
    const int members = layout.context_ranks();
    const auto of_group = static_cast<double>(workload.pairs_of_busiest(hardware.ranks / members));
    const double pairs =
        cut_ * of_group / members + (1 - cut_) * static_cast<double>(workload.pairs_of_busiest(hardware.ranks));
    share_ = pairs / static_cast<double>(workload.total.examples);
    if (hardware.ranks > 1) share_ *= waiting_for_long_pairs();
    tokens_ = share_ * static_cast<double>(workload.total.tokens);
    const double filled = 1.03 * tokens_ / static_cast<double>(layout.chunk.tokens);
    const double whole_chunks = std::ceil((1 - cut_) * filled);
    const double cut_share = of_group / static_cast<double>(workload.total.examples);
    chunks_ = whole_chunks + cut_ * filled + cut_share * static_cast<double>(cut.segments());
    waves_ = std::ceil(whole_chunks / static_cast<double>(layout.chunks_per_wave) +
                       cut_share * static_cast<double>(cut.examples) / static_cast<double>(workload.largest.examples));
    // Small matmuls leave the machine partly idle.
    const auto hidden_size = static_cast<double>(job.policy.architecture.hidden_size);
    busy_ = 1 / (1 + (hardware.is_gpu ? 1.2e6 / hidden_size : 40) / (tokens_ / chunks_));
  }

  [[nodiscard]] double seconds() const {
    const bool has_reference = job_.reference_kind != ReferenceKind::none;
    const double references = !has_reference ? 0 : layout_.precomputes_reference ? 1 / workload_.visits : 1;
    const ModelLayout& reference_units = units_.reference ? *units_.reference : units_.base;
    const double reference = references * travelling(pass(workload_.reference_cost, workload_.reference_work, 1, 1, 1) +
                                                         exchanging(job_.reference, 2) + dequantizing(reference_units),
                                                     fetching(reference_units, false) + sharing_keys());
    const double fetch =
        fetching(units_.base, job_.trains_all()) + (units_.adapter ? fetching(*units_.adapter, true) : 0);
    const auto layers = static_cast<double>(job_.policy.architecture.depth());
    const double saving = static_cast<double>(layout_.saving_layers) / layers;
    const double attention = std::max(0.0, static_cast<double>(layout_.attention_layers) / layers - saving);
    // Attention's output is about as wide as a layer's input.
    const double offload = layout_.offloads_activations ? (1 + attention) * hidden_bytes() / speed_.host_link : 0;
    const double forward =
        gathering_masters() + travelling(policy_pass(1, 1, 1) + exchanging(job_.policy, 2) + dequantizing(units_.base),
                                         fetch + offload + sharing_keys());
    if (!job_.trains) return reference + forward;

    const double matmuls = job_.trains_all() || job_.policy.has_dora() ? 2 : 1;  // DoRA needs its product again
    const double in_gradients = static_cast<double>(layout_.layers_in_gradients) / layers / waves_;
    const double again = 1 - saving - in_gradients;
    // The layers that save in the gradients are the last that recompute, as are those that save attention's output.
    const double attention_again = again - attention + std::min(in_gradients, attention / waves_);
    const double selective = in_gradients + (layout_.recomputes_selectively ? saving : 0);
    const double head = (job_.trains_head() ? 2 : 1) + (layout_.saves_head() ? 0 : 1);
    // Experts that are shared out save nothing, and so make their first product again in every layer.
    const double exchange = layout_.expert_parallel == 1
                                ? 0
                                : exchanging(job_.policy, 3) + (1 - again) * 2 / 3 * expert_products(workload_.cost);
    const double backward = travelling(policy_pass(matmuls + 0.75 * again + kProjectionShare * cut_,
                                                   2.5 + attention_again, head, job_.trains_all() ? 2 : 1) +
                                           exchange + selective * recomputing() + dequantizing(units_.base),
                                       fetch + offload + reducing() + 3 * sharing_keys());
    // Activations get little of the link until a shared update is over.
    const bool is_held_up = layout_.offloads_activations && layout_.shares_update();
    const double first_passes = (is_held_up ? 0 : forward / waves_) + (layout_.precomputes_reference ? 0 : reference);
    const double steps =
        workload_.visits * static_cast<double>(workload_.pairs_held) / static_cast<double>(workload_.pairs_per_step);
    return reference + forward + backward + updating(first_passes * std::max(0.0, 1 - 1 / steps));
  }

  /// Each pass reads all weights, however few samples it has, and what those keep.
  [[nodiscard]] double sampling_seconds() const {
    if (layout_.samples == 0) return 0;
    const SamplingLoad& load = *workload_.sampling;
    const auto samples = static_cast<double>(load.samples_of_rank(hardware_.ranks));
    const auto rows = static_cast<double>(layout_.samples);
    const std::int64_t prompt = load.prompt_tokens / load.prompts;
    const std::int64_t seen = prompt / load.samples_per_prompt + load.new_tokens / 2;
    const double kept = rows * static_cast<double>(kept_bytes(units_.layers, job_.compute_type, seen));
    const double converted = (job_.fp8.forward ? 3 * workload_.cost.linear_weights : 0) +
                             2.3 * bytes_of(units_.base, &UnitLayout::experts_bytes);
    const double each_pass = overlap(rows * workload_.cost.work(0, 1, 1).total() / speed_.matmul,
                                     UsedBytes(units_.base).all() / speed_.memory) +
                             exchanging(job_.policy, 2, rows, 1) +
                             (kept + (layout_.converts_once ? 0 : converted)) / speed_.memory +
                             (dequantizing(units_.base) + fetching(units_.base, job_.trains_all())) / waves_;
    const double prompts = static_cast<double>(load.parts_of_rank(hardware_.ranks)) *
                           workload_.cost.work(0, prompt, 0).total() / speed_.matmul;
    return load.times_per_step * (prompts + samples / rows * static_cast<double>(load.new_tokens) * each_pass);
  }

 private:
  /// A pair that is more than a rank's mean share holds up the whole step that it is in.
  [[nodiscard]] double waiting_for_long_pairs() const {
    double slowdown = 0, other_steps = 1;
    for (const auto& [width, octave] : workload_.by_octave) {
      const Extent& pairs = octave.extent;
      const bool is_cut = pairs.tokens * workload_.group_size() > layout_.chunk.tokens * pairs.examples;
      const int members = is_cut ? layout_.context_ranks() : 1;
      const double shares =
          octave.work / static_cast<double>(pairs.examples * members) / (share_ * workload_.work.total());
      const double steps = other_steps * std::min(1.0, static_cast<double>(pairs.examples * workload_.pairs_per_step) /
                                                           static_cast<double>(workload_.total.examples));
      slowdown += steps * std::max(1.0, shares);
      other_steps -= steps;
    }
    return slowdown + other_steps;
  }
  /// So many times the forward work of a model's linear layers, of its mixers and of its head. Of the first, so many
  /// give `gradients`.
  [[nodiscard]] double pass(const ModelCost& cost, const ForwardWork& work, double layers, double mixers, double head,
                            double gradients = 0) const {
    const double rounded = (job_.fp8.forward ? layers - gradients : 0) + (job_.fp8.backward ? gradients : 0);
    const double summaries = layout_.context_ranks() > 1 ? kSummaries * tokens_ * cost.mixer_operations : 0;
    const double mixing = share_ * work.mixers * (1 + kPieceLoss * cut_) + cut_ * summaries;
    const double operations = share_ * ((layers - rounded + rounded / kFp8Gain) * work.layers + head * work.head) +
                              mixer_slowdown() * mixers * mixing;
    // LoRA's thin matmuls nearly double the passes over activations.
    const double moved = bytes_per_step(cost.values_moved) * (job_.policy.adapter ? 1.8 : 1);
    const double slowdown = hardware_.is_gpu && job_.compute_type == DType::float32 ? 15 : 1;
    // FP8 reads 2 bytes and writes 1 of each operand: the weights once a wave or a step, and a module's input or its
    // output. A weight's gradient takes both of those, and reads them twice to transpose them.
    const double of_weights = job_.fp8.backward && gradients > 1 ? 1 : 0;
    const double rounding =
        (rounded - of_weights) * 3 *
            ((layout_.converts_once ? 1 : waves_) * cost.linear_weights + tokens_ * cost.linear_values / 2) +
        of_weights * 5 * tokens_ * cost.linear_values;
    return operations * slowdown / (speed_.matmul * busy_) + (layers * moved + rounding) / speed_.memory +
           beyond_dense(cost, layers, gradients > 1);
  }
  /// Of attention's operations, beside those of a large matmul. Fitted on an H100: short sequences fill its tiles
  /// badly.
  [[nodiscard]] double mixer_slowdown() const {
    return hardware_.is_gpu ? 1.25 + 2.5 / (1 + static_cast<double>(workload_.typical_length) / 2000) : 2.8;
  }
  /// What experts add to so many `products`: they are slower, and each round reads all of a rank's experts, after
  /// dequantizing them. If they are trained, it adds to all their gradients too.
  [[nodiscard]] double beyond_dense(const ModelCost& cost, double products, bool are_trained) const {
    const double slower = unevenness() * expert_products(cost) - 2 * cost.expert_weights * tokens_ / speed_.matmul;
    const double bytes =
        products * static_cast<double>(size_of(job_.compute_type)) * (job_.policy.format == Format::dense ? 1 : 2.3) +
        (are_trained ? 6 : 0);
    return products * slower + rounds() / layout_.expert_parallel * cost.all_expert_weights * bytes / speed_.memory;
  }
  [[nodiscard]] double expert_products(const ModelCost& cost) const {
    const double on_gpu =
        std::min(speed_.matmul / kExpertSlowdown, hardware_.capability == 90 ? INFINITY : kSm80ExpertRate);
    return 2 * cost.expert_weights * tokens_ / (hardware_.is_gpu ? on_gpu : speed_.matmul);
  }
  /// All ranks wait for the one whose experts get the most rows.
  [[nodiscard]] double unevenness() const {
    const std::int64_t split = layout_.expert_parallel, experts = job_.experts();
    if (split == 1 || experts == 0) return 1;
    return kBusiestRank * static_cast<double>(round_up(experts, split)) / static_cast<double>(experts);
  }
  /// Of TokenExchange, in a pass over all chunks; without it, the chunks.
  [[nodiscard]] double rounds() const {
    const auto each =
        static_cast<double>(tokens_in_round(layout_.chunk.tokens, layout_.expert_parallel, hardware_.is_gpu));
    return chunks_ * std::ceil(tokens_ / chunks_ / each);
  }
  /// A token goes to every rank of its group, and a sum comes back from each: those are 2 `trips`, and with the
  /// gradient 3. Nothing hides them.
  [[nodiscard]] double exchanging(const ModelSpec& model, double trips, double tokens, double in_rounds) const {
    const int split = layout_.expert_parallel;
    if (split == 1) return 0;
    double seconds = 0;
    for (const LayerSpec& layer : model.architecture.layers) {
      for (const SublayerSpec& sublayer : layer) {
        const auto* block = std::get_if<ExpertsSpec>(&sublayer.block);
        if (block == nullptr || block->ranks == 1) continue;
        const auto row = static_cast<double>(model.architecture.hidden_size * size_of(job_.compute_type));
        const auto routes =
            static_cast<double>(block->router.top_k * size_of(DType::float32) * (trips > 2 ? 2 + kRowParts : 2));
        seconds +=
            among(split, split * tokens * (trips * row + routes)) + in_rounds * (2 * trips - 1) * kExchangeLatency;
      }
    }
    return seconds;
  }
  [[nodiscard]] double exchanging(const ModelSpec& model, double trips) const {
    return exchanging(model, trips, tokens_, rounds());
  }
  [[nodiscard]] double policy_pass(double layers, double mixers, double head, double gradients = 0) const {
    return pass(workload_.cost, workload_.work, layers, mixers, head, gradients);
  }

  /// What selective recompute does again; with LoRA, the adapters then read what it wrote.
  [[nodiscard]] double recomputing() const {
    return bytes_per_step(workload_.cost.values_recomputed) * (job_.policy.adapter ? 1.5 : 1) / speed_.memory;
  }

  [[nodiscard]] double bytes_per_step(double values_per_token) const {
    return tokens_ * values_per_token * static_cast<double>(size_of(job_.compute_type));
  }

  [[nodiscard]] double hidden_bytes() const {
    const Architecture& model = job_.policy.architecture;
    return bytes_per_step(static_cast<double>(model.depth() * model.hidden_size));
  }

  [[nodiscard]] double overlap(double compute, double traffic) const {
    return std::max(compute, traffic) + (hardware_.is_gpu ? 0.15 : 1) * std::min(compute, traffic);
  }

  /// Collectives run in one order, so an exchange of tokens waits for the weights and gradients that set out before it.
  [[nodiscard]] double travelling(double compute, double traffic) const {
    return layout_.expert_parallel > 1 ? compute + traffic : overlap(compute, traffic);
  }

  /// The ranks are `stride` apart.
  [[nodiscard]] double among(int ranks, double bytes, int stride = 1) const {
    return bytes * (ranks - 1) / ranks / (ranks * stride > hardware_.ranks_in_node ? speed_.network : speed_.node_link);
  }

  /// Once a pass. Their gradients are twice the bytes.
  [[nodiscard]] double sharing_keys() const {
    const int members = layout_.context_ranks();
    return among(members, cut_ * members * bytes_per_step(workload_.cost.kept_values));
  }

  [[nodiscard]] double dequantizing(const ModelLayout& layout) const {
    return layout_.converts_once ? 0 : waves_ * 1.3 * bytes_of(layout, &UnitLayout::dequantized_bytes) / speed_.memory;
  }

  [[nodiscard]] double fetching(const ModelLayout& layout, bool is_trained) const {
    const bool is_split = layout_.zero_stage == 3 || (is_trained && layout_.offload_param && layout_.zero_stage > 0);
    const int ranks = !is_split                                   ? 1
                      : layout_.shards_within_node && !is_trained ? hardware_.ranks_in_node
                                                                  : hardware_.ranks;
    const UsedBytes bytes(layout);
    const int split = layout_.expert_parallel, alike = ranks == hardware_.ranks ? ranks / split : 1;
    const double uploaded = layout_.offload_param ? bytes.common / ranks + bytes.own_experts / alike : 0;
    return waves_ * (among(ranks, bytes.common) + among(alike, bytes.own_experts, split) + uploaded / speed_.host_link);
  }

  /// A trained embedding is looked up in float32. Sharded slices take turns in one buffer, and the pass waits for each.
  [[nodiscard]] double gathering_masters() const {
    const Architecture& model = job_.policy.architecture;
    if (!job_.trains_all() || layout_.vocabulary_slices == 1 || (layout_.zero_stage < 3 && !layout_.offload_param))
      return 0;
    return waves_ *
           among(hardware_.ranks, static_cast<double>(model.vocabulary * model.hidden_size * size_of(DType::float32)));
  }

  [[nodiscard]] double owned_bytes() const {
    const ModelLayout& floats = *units_.trained_floats;
    return layout_.zero_stage == 0 ? UsedBytes(floats).all() : bytes_of(floats) / hardware_.ranks;
  }

  [[nodiscard]] double reducing() const {
    const bool is_on_host = layout_.offload_optimizer && layout_.offload_param;
    const UsedBytes bytes(*units_.trained_floats);
    const int split = layout_.expert_parallel;
    const double once =
        (among(hardware_.ranks, bytes.common) + among(hardware_.ranks / split, bytes.own_experts, split)) *
        (layout_.zero_stage == 0 ? 2 : 1);
    return (layout_.zero_stage >= 2 || is_on_host ? waves_ : 1) *
           (once + (is_on_host ? 2 * owned_bytes() / speed_.host_link : 0));
  }

  /// A host update hides behind the next step's first passes, if there is a next step.
  [[nodiscard]] double updating(double hidden) const {
    if (!layout_.offload_optimizer) return 9 * owned_bytes() / speed_.memory;
    const double on_host = owned_bytes() / size_of(DType::float32) / speed_.host_updates / sharing_gain();
    return overlap(hidden, on_host) - hidden + 9 * owned_bytes() / speed_.memory;
  }

  /// How much faster a host update is for the device's help, and for what is sent ahead. Fitted on an H100.
  [[nodiscard]] double sharing_gain() const {
    if (!layout_.shares_update() || !hardware_.is_gpu) return 1;
    const double on_cores = kPercentOnCores / 100.0;
    const double owners = bytes_of(*units_.trained_floats) / owned_bytes();
    const double link_bytes = OffloadPipeline::kBytesAheadPerToken * tokens_ / waves_ * owners;  // for each weight
    const double saving =
        static_cast<double>(layout_.saving_layers) / static_cast<double>(job_.policy.architecture.depth());
    // A layer that saves nothing has little room for staging.
    const double staged = std::clamp((link_bytes - 4 * on_cores) / 12, 0.0, 1 - on_cores) * (0.2 + 0.8 * saving);
    return (layout_.sends_gradients_early ? 1.25 : 1.15) * (1 + 0.45 * staged);
  }

  const Job& job_;
  const JobUnits& units_;
  const Layout& layout_;
  const Workload& workload_;
  const Hardware& hardware_;
  Speeds speed_;
  double cut_;  ///< the share of the tokens that goes in pieces
  double share_, tokens_, chunks_, waves_, busy_;
};

}  // namespace

double needed_operations(const Job& job, const ForwardWork& work, const ForwardWork& reference_work,
                         bool is_reference_live) {
  const double reference = is_reference_live && job.reference_kind != ReferenceKind::none ? reference_work.total() : 0;
  return reference + (job.trains_all() ? 3 : 2) * work.layers + (job.trains_head() ? 3 : 2) * work.head +
         3 * work.mixers;
}

double peak_operations(const Job& job, const Hardware& hardware) {
  const double gradients = job.trains_all() ? 2.0 / 3 : 0.5;  // their share of the policy's products
  const double rounded = job.fp8.forward ? 1 : job.fp8.backward ? gradients : 0;
  return speeds_of(hardware).matmul / (1 - rounded + rounded / kFp8Gain);
}

double step_seconds(const Job& job, const JobUnits& units, const Layout& layout, const Workload& workload,
                    const Hardware& hardware) {
  const Step step(job, units, layout, workload, hardware);
  return step.seconds() + step.sampling_seconds();
}

}  // namespace dpo
