#include "src/plan/explanation.hpp"

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <set>
#include <utility>
#include <vector>

namespace dpo {
namespace {

using Words = std::vector<std::string>;

constexpr std::int64_t kShortPiece = 1024;  // tokens

/// Largest first.
std::string parts_in(const Footprint& footprint, std::initializer_list<Memory> kinds) {
  std::vector<std::pair<std::int64_t, const char*>> parts;
  for (int part = 0; part < kParts; ++part) {
    std::int64_t bytes = 0;
    for (const Memory kind : kinds) bytes += footprint.of(kind, static_cast<Part>(part));
    if (bytes > 0) parts.emplace_back(bytes, kPartNames[part]);
  }
  std::ranges::stable_sort(parts, std::greater{}, [](const auto& part) { return part.first; });
  Words words;
  for (const auto& part : parts) words.push_back(fmt::format("{} {}", part.second, in_units(part.first)));
  return fmt::format("{}", fmt::join(words, ", "));
}

std::string on_host(const Phase& phase, const Hardware& hardware) {
  return hardware.is_gpu ? parts_in(phase.footprint, {Memory::pinned, Memory::host})
                         : parts_in(phase.footprint, {Memory::device, Memory::pinned, Memory::host});
}

std::vector<AttentionShape> attention_shapes(const Plan& plan, const Job& job, const Workload& workload,
                                             const Hardware& hardware) {
  const DecoderShape decoder = decoder_shape(job, JobUnits(job), job.trains, plan.main.layout, workload, hardware);
  std::vector<AttentionShape> shapes;
  for (const SelfAttentionSpec& block : blocks_of<SelfAttentionSpec>(job.policy.architecture))
    shapes.push_back(attention_shape(block.attention, decoder));
  return shapes;
}

/// Layers that differ may not all take the same.
std::string kernels_of(const std::vector<AttentionShape>& shapes) {
  std::set<std::string> names;
  for (const AttentionShape& shape : shapes) names.insert(shape.kernel == AttentionKernel::cudnn ? "cudnn" : "builtin");
  return fmt::format("{}", fmt::join(names, " and "));
}

std::int64_t positions_of(const Architecture& model) {
  std::int64_t most = 0;
  for (const SelfAttentionSpec& block : blocks_of<SelfAttentionSpec>(model))
    most = std::max(most, block.rope.positions);
  return most;
}

/// An option of the layout that the user may have fixed.
struct Setting {
  const char* name;
  std::function<std::optional<std::string>(const LayoutOptions&)> value;
  std::function<void(LayoutOptions&)> free;
};

template <typename T>
Setting setting(const char* name, std::optional<T> LayoutOptions::*member) {
  return {name,
          [member](const LayoutOptions& options) {
            return options.*member ? std::optional(fmt::format("{}", *(options.*member))) : std::nullopt;
          },
          [member](LayoutOptions& options) { (options.*member).reset(); }};
}

const std::vector<Setting> kSettings = {setting("zero_stage", &LayoutOptions::zero_stage),
                                        setting("expert_parallel", &LayoutOptions::expert_parallel),
                                        setting("offload_param", &LayoutOptions::offload_param),
                                        setting("activation_offloading", &LayoutOptions::activation_offloading),
                                        setting("offload_optimizer", &LayoutOptions::offload_optimizer),
                                        setting("precompute_ref_log_probs", &LayoutOptions::precompute_ref_log_probs),
                                        setting("gradient_checkpointing", &LayoutOptions::gradient_checkpointing),
                                        setting("wave_tokens", &LayoutOptions::wave_tokens),
                                        setting("vocabulary_slices", &LayoutOptions::vocabulary_slices),
                                        setting("piece_tokens", &LayoutOptions::piece_tokens),
                                        setting("context_parallel", &LayoutOptions::context_parallel)};

class Adviser {
 public:
  Adviser(const Job& job, const Workload& workload, const Hardware& hardware, const LayoutOptions& options)
      : job_(job), workload_(workload), hardware_(hardware), options_(options) {}

  /// Frees every fixed option, then fixes again each that can stay.
  [[nodiscard]] std::optional<std::string> other_layout() const {
    std::vector<const Setting*> freed;
    for (const Setting& candidate : kSettings) {
      if (candidate.value(options_)) freed.push_back(&candidate);
    }
    const auto without = [&](const std::vector<const Setting*>& some) {
      LayoutOptions options = options_;
      for (const Setting* one : some) one->free(options);
      return options;
    };
    if (freed.empty() || !make_plan(job_, workload_, hardware_, without(freed)).fits()) return std::nullopt;
    for (const Setting* candidate : std::vector(freed)) {
      auto fewer = freed;
      std::erase(fewer, candidate);
      if (!fewer.empty() && make_plan(job_, workload_, hardware_, without(fewer)).fits()) freed = fewer;
    }
    const Plan plan = make_plan(job_, workload_, hardware_, without(freed));
    const LayoutOptions fitting = resolved(without(freed), job_, plan, hardware_);
    Words changes;
    for (const Setting* one : freed)
      changes.push_back(fmt::format("{}: {}", one->name, one->value(fitting).value_or("auto")));
    return fmt::format("with {} ({} of host memory a node)", fmt::join(changes, " and "), in_units(plan.host_bytes()));
  }

  [[nodiscard]] std::optional<std::string> more_hardware() const {
    constexpr int kGpusInNode = 8, kMostRanks = 1024;
    Hardware more = hardware_;
    while ((more.ranks *= 2) <= kMostRanks) {
      if (hardware_.is_gpu && hardware_.ranks == hardware_.ranks_in_node)
        more.ranks_in_node = std::min(more.ranks, std::max(kGpusInNode, hardware_.ranks));
      more.ranks = static_cast<int>(round_up(more.ranks, more.ranks_in_node));
      if (more.ranks % options_.expert_parallel.value_or(1) != 0) continue;
      if (more.ranks % options_.context_parallel.value_or(1) != 0) continue;
      if (!make_plan(job_, workload_, more, options_).fits()) continue;
      const int nodes = more.ranks / more.ranks_in_node;
      if (!hardware_.is_gpu) return fmt::format("on {} ranks in {} nodes", more.ranks, nodes);
      return nodes == 1 ? fmt::format("on {} GPUs", more.ranks)
                        : fmt::format("on {} GPUs in {} nodes", more.ranks, nodes);
    }
    return std::nullopt;
  }

  [[nodiscard]] std::optional<std::string> more_hardware_in_any_layout() const {
    LayoutOptions free = options_;
    Words changes;
    for (const Setting& fixed : kSettings) {
      if (fixed.value(options_)) changes.push_back(fmt::format("{}: auto", fixed.name));
      fixed.free(free);
    }
    const auto more = changes.empty() ? std::nullopt : Adviser(job_, workload_, hardware_, free).more_hardware();
    return more ? std::optional(fmt::format("{} with {}", *more, fmt::join(changes, " and "))) : std::nullopt;
  }

  /// The pairs that the router's loss is taken over must fit together.
  [[nodiscard]] std::optional<std::string> smaller_groups(const ObjectiveOptions& objective) const {
    const std::int64_t group = job_.router_loss.group_size;
    if (group <= 1 || estimates_kl(objective)) return std::nullopt;
    Job alone = job_;
    alone.router_loss.group_size = 1;
    Workload single = workload_;
    const Extent& all = workload_.largest;
    single.largest = {all.tokens / group, all.scored / group, all.examples / group, all.completions / group};
    if (!make_plan(alone, single, hardware_, options_).fits()) return std::nullopt;
    return "with per_device_train_batch_size: 1, the pairs that the router's loss is taken over";
  }

  [[nodiscard]] std::optional<std::string> smaller_weights(const ModelOptions& model) const {
    if ((job_.policy.format != Format::dense && job_.policy.format != Format::fp8) ||
        job_.reference_kind == ReferenceKind::synced)
      return std::nullopt;
    Job smaller = job_;
    Words changes = {"load_in_4bit: true"};
    smaller.policy.format = Format::nf4;
    if (job_.reference.architecture.stored_format == Format::dense) {
      smaller.reference.format = Format::nf4;
      if (model.ref_quantization != "same") changes.emplace_back("ref_quantization: same");
    }
    if (job_.trains_all()) changes.insert(changes.begin(), "use_peft: true");
    if (workload_.sampling && !job_.trains) return if_fitting(smaller, "with load_in_4bit: true");
    const auto as_qlora =
        if_fitting(with_adapter(smaller, model), fmt::format("as QLoRA, with {}", fmt::join(changes, " and ")));
    // Weights that stream from the host need no room to be dequantized in if they are dense.
    return as_qlora || !job_.trains_all() ? as_qlora : if_fitting(with_adapter(job_, model), "with use_peft: true");
  }

 private:
  [[nodiscard]] static Job with_adapter(Job job, const ModelOptions& model) {
    if (!job.trains_all()) return job;
    Words ignored;
    job.policy.adapter = Adapter{model.lora_r};
    set_targets(*job.policy.adapter, job.policy.architecture, model.lora_target_modules, model.lora_target_parameters,
                ignored);
    return job;
  }

  [[nodiscard]] std::optional<std::string> if_fitting(const Job& job, const std::string& remedy) const {
    if (make_plan(job, workload_, hardware_, options_).fits()) return remedy;
    const auto layout = Adviser(job, workload_, hardware_, options_).other_layout();
    return layout ? std::optional(remedy + ", and " + *layout) : std::nullopt;
  }

  const Job& job_;
  const Workload& workload_;
  const Hardware& hardware_;
  const LayoutOptions& options_;
};

}  // namespace

std::string in_units(std::int64_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes >= 1000 ? fmt::format("{:.1f} GiB", mebibytes / 1024) : fmt::format("{:.3g} MiB", mebibytes);
}

std::string describe(const Plan& plan, const Job& job, const Workload& workload, const Hardware& hardware) {
  const Layout& layout = plan.main.layout;
  const Architecture& model = job.policy.architecture;
  Words choices = {fmt::format("{} x {} in {}", hardware.ranks, hardware.name,
                               job.compute_type == DType::float32 ? "float32" : "bf16"),
                   fmt::format("ZeRO-{}", layout.zero_stage)};
  if (layout.expert_parallel > 1) choices.push_back(fmt::format("experts split over {} ranks", layout.expert_parallel));
  if (layout.shards_within_node) choices.emplace_back("frozen weights sharded within a node");
  if (layout.offload_optimizer) choices.emplace_back("optimizer on the host");
  if (layout.offload_param) choices.emplace_back("weights on the host");
  if (layout.offloads_activations) choices.emplace_back("activations on the host");
  if (const int slices = Layers(model, layout.vocabulary_slices).embedding().units.count; slices > 1)
    choices.push_back(fmt::format("the vocabulary in {} slices", slices));
  const bool only_samples = workload.sampling && !job.trains;
  if (!only_samples)
    choices.push_back(fmt::format("waves of {} x {} tokens", layout.chunks_per_wave, layout.chunk.tokens));
  if (layout.cutting && !only_samples) choices.emplace_back("longer sequences in pieces");
  if (layout.context_ranks() > 1 && !only_samples)
    choices.back() += fmt::format(" shared by {} ranks", layout.context_ranks());
  if (job.trains)
    choices.push_back(fmt::format("{} of {} layers recomputed", model.depth() - layout.saving_layers, model.depth()));
  if (layout.layers_in_gradients > 0)
    choices.back() += fmt::format(" ({} fewer in a step's first wave)", layout.layers_in_gradients);
  if (const std::int64_t layers = layout.attention_layers - layout.saving_layers; layers > 0)
    choices.push_back(fmt::format("attention's output saved in {} of those", layers));
  if (layout.recomputes_selectively && layout.saving_layers > 0)
    choices.emplace_back("norms and activations recomputed");
  if (job.reference_kind != ReferenceKind::none) {
    choices.emplace_back(layout.precomputes_reference ? "reference scored first" : "reference live");
  }
  if (layout.converts_once) choices.emplace_back("weights converted once");
  if (layout.samples > 0) choices.push_back(fmt::format("samples {} at a time on each rank", layout.samples));
  const std::vector<AttentionShape> attention = attention_shapes(plan, job, workload, hardware);
  if (hardware.is_gpu) choices.push_back("attention: " + kernels_of(attention));
  std::string text = fmt::format("plan: {}\n", fmt::join(choices, ", "));
  if (hardware.is_gpu) {
    text += fmt::format("      GPU:  {} of {} a rank ({})\n", in_units(plan.gpu_bytes()), in_units(hardware.gpu_bytes),
                        parts_in(plan.main.footprint, {Memory::device}));
  }
  text += fmt::format("      host: {} of {} a node (a rank: {})", in_units(plan.host_bytes()),
                      in_units(hardware.host_bytes), on_host(plan.main, hardware));
  const auto is_repeatable = [](const AttentionShape& shape) { return is_reproducible(shape); };
  if (!std::ranges::all_of(attention, is_repeatable)) {
    text +=
        "\n      two runs will differ in rounding, as cuDNN's attention does here. With attention: builtin they do not";
  }
  if (const std::int64_t idle = hardware.ranks - workload.groups_per_step() * layout.context_ranks();
      idle > 0 && !only_samples) {
    const bool has_groups = workload.group_size() > 1;
    text += fmt::format(
        "\nwarning: a step has {} pairs{}, so {} of the {} ranks have none and make it no faster. Raise "
        "global_batch_size, {}or use fewer ranks unless the model needs their memory.",
        workload.pairs_per_step,
        has_groups ? fmt::format(" in groups of {} that the loss keeps together", workload.group_size()) : "", idle,
        hardware.ranks, has_groups ? "lower per_device_train_batch_size, " : "");
  }
  if (hardware.is_gpu && layout.context_ranks() > 1 && layout.chunk.tokens < kShortPiece && !only_samples) {
    text += fmt::format(
        "\nwarning: shared by {} ranks, these pairs go in pieces of {} tokens, too few to keep a GPU busy. "
        "context_parallel: auto shares only long pairs.",
        layout.context_ranks(), layout.chunk.tokens);
  }
  if (const std::int64_t positions = positions_of(model); workload.longest_tokens > positions) {
    text += fmt::format(
        "\nwarning: a sequence has {} tokens, and the model was made for {} (max_position_embeddings). "
        "It predicts badly beyond those: {}.",
        workload.longest_tokens, positions,
        only_samples ? "lower max_new_tokens or max_prompt_length" : fmt::format("set max_length: {}", positions));
  }
  return text;
}

std::string explain_refusal(const Plan& plan, const Job& job, const Workload& workload, const Hardware& hardware,
                            const LayoutOptions& layout, const ModelOptions& model, const ObjectiveOptions& objective,
                            std::int64_t eval_samples) {
  const Phase& phase = plan.main.fits ? *plan.reference : plan.main;
  Words needs;
  if (phase.gpu_bytes > hardware.gpu_bytes) {
    needs.push_back(fmt::format("{} on each {} and has {} ({})", in_units(phase.gpu_bytes),
                                hardware.is_gpu ? "GPU" : "rank", in_units(hardware.gpu_bytes),
                                parts_in(phase.footprint, {Memory::device})));
  }
  if (phase.host_bytes > hardware.host_bytes) {
    needs.push_back(fmt::format("{} of host memory a node and has {} (a rank: {})", in_units(phase.host_bytes),
                                in_units(hardware.host_bytes), on_host(phase, hardware)));
  }
  const Adviser adviser(job, workload, hardware, layout);
  const std::optional<std::string> more = adviser.more_hardware();
  Words remedies;
  for (const auto& remedy : {adviser.other_layout(), adviser.smaller_groups(objective),
                             more ? more : adviser.more_hardware_in_any_layout()}) {
    if (remedy) remedies.push_back(*remedy);
  }
  if (const auto remedy = remedies.size() < 2 ? adviser.smaller_weights(model) : std::nullopt)
    remedies.push_back(*remedy);
  if (Workload silent = workload; job.trains && std::exchange(silent.sampling, {}) &&
                                  make_plan(job, silent, hardware, layout).fits() && eval_samples > 0)
    remedies.emplace_back("with eval_samples: 0");
  const std::string advice =
      remedies.empty()
          ? fmt::format("No layout fits: give it more memory, or lower {} (the longest sequence has {} tokens)",
                        workload.sampling && !job.trains ? "max_new_tokens or max_prompt_length" : "max_length",
                        workload.longest_tokens)
          : fmt::format("It fits {}", fmt::join(remedies, ", or "));
  return fmt::format("{} needs {}.\n       {}.", plan.main.fits ? "scoring the reference" : "this run",
                     fmt::join(needs, ", and "), advice);
}

}  // namespace dpo
