#include "src/train/setup.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "io/hub/hub.hpp"
#include "io/tokenizer/tokenizer.hpp"
#include "kernels/errors.hpp"
#include "src/model/parameters.hpp"
#include "src/run/run_files.hpp"
#include "src/run/run_folder.hpp"

namespace dpo {
namespace {

namespace fs = std::filesystem;

/// In the order of their enumerations.
constexpr std::array<std::string_view, kLosses> kLossNames = {
    "sigmoid",  "hinge",     "ipo",          "exo_pair",     "nca_pair", "robust",
    "bco_pair", "sppo_hard", "aot",          "aot_unpaired", "apo_zero", "apo_down",
    "discopop", "sft",       "sigmoid_norm", "simpo",        "orpo",     "pair_sft"};
constexpr std::array<std::string_view, 4> kDivergenceNames = {"reverse_kl", "forward_kl", "js_divergence",
                                                              "alpha_divergence"};

std::ptrdiff_t index_in(std::span<const std::string_view> names, std::string_view name) {
  return std::ranges::find(names, name) - names.begin();
}

Format four_bit(bool is_fp4, bool is_nested) {
  if (is_fp4) return is_nested ? Format::fp4_nested : Format::fp4;
  return is_nested ? Format::nf4_nested : Format::nf4;
}

Format stored_format(const Architecture& model) {
  switch (model.stored_quantization) {
    case StoredQuantization::none: return Format::dense;
    case StoredQuantization::int8: return Format::int8;
    default: return four_bit(model.stored_quantization == StoredQuantization::fp4, model.stored_nested);
  }
}

Format asked_format(const Options& options) {
  if (options.load_in_4bit) return four_bit(options.bnb_4bit_quant_type == "fp4", options.use_bnb_nested_quant);
  return options.load_in_8bit ? Format::int8 : Format::dense;
}

void check_gpu_sizes(const ModelSpec& model) {
  const Architecture& sizes = model.architecture;
  if (sizes.head_width % 16 == 0 && sizes.rotated_columns() % 16 != 0) {
    throw InputError(fmt::format(
        "{}: on a GPU, RoPE must rotate a multiple of 16 columns of a head, and here it rotates {}. Set device: cpu.",
        (model.folder / "config.json").string(), sizes.rotated_columns()));
  }
  if (sizes.width % 8 == 0 && sizes.mlp_width % 8 == 0 && sizes.head_width % 16 == 0 && sizes.head_width <= 256) return;
  throw InputError(
      fmt::format("{}: on a GPU, hidden_size and intermediate_size must be multiples of 8, and head_dim a "
                  "multiple of 16 up to 256; they are {}, {} and {}. Set device: cpu.",
                  (model.folder / "config.json").string(), sizes.width, sizes.mlp_width, sizes.head_width));
}

void check_fp8(const Job& job, const Hardware& hardware) {
  if (!hardware.is_gpu || hardware.capability / 10 != 9) {
    throw InputError(
        fmt::format("fp8: it needs products with a scale for each row, which cuBLAS has for Hopper GPUs (H100, H200) "
                    "alone, and this run is on {}. Set fp8: false.",
                    hardware.is_gpu ? "an " + hardware.name : "the CPU"));
  }
  if (job.compute_type != DType::bfloat16)
    throw InputError("fp8: the rest of a layer computes in bf16. Set bf16: true, or fp8: false.");
  for (const ModelSpec* model : {&job.policy, &job.reference}) {
    const Architecture& sizes = model->architecture;
    if (sizes.width % 16 == 0 && sizes.mlp_width % 16 == 0) continue;
    throw InputError(fmt::format(
        "{}: for FP8, hidden_size and intermediate_size must be multiples of 16; they are {} and {}. Set fp8: false.",
        (model->folder / "config.json").string(), sizes.width, sizes.mlp_width));
  }
}

void check_vocabulary(const ModelSpec& policy, const ModelSpec& reference, const fs::path& tokenizer) {
  bool agree = policy.architecture.vocabulary == reference.architecture.vocabulary;
  if (has_vocabulary(tokenizer) && has_vocabulary(reference.folder)) {
    // Tables of one family are padded to different sizes.
    const Tokenizer ours(tokenizer);
    agree = ours.same_vocabulary(Tokenizer(reference.folder)) &&
            (agree || ours.size() <= reference.architecture.vocabulary);
  }
  if (agree) return;
  throw InputError(
      fmt::format("ref_model_name_or_path: {} has another vocabulary than {}, so it cannot score the policy's "
                  "tokens. Use a reference with the same tokenizer, or leave the option out.",
                  reference.folder.string(), policy.folder.string()));
}

}  // namespace

fs::path Setup::folder_of(const std::string& name, bool with_weights) const {
  return folder_of(name, name == options_.model_name_or_path ? options_.model_revision : "main", with_weights);
}

fs::path Setup::folder_of(const std::string& name, const std::string& revision, bool with_weights) const {
  std::string folder;
  world_.on_leader([&] {
    if (with_weights) refuse_as_model(name);
    folder = resolve_model({name, revision, options_.cache_dir, with_weights});
  });
  world_.broadcast(folder);
  return folder;
}

fs::path Setup::base_folder(const fs::path& adapter, const AdapterBase& base, bool with_weights) const {
  std::string folder;
  world_.on_leader([&] {
    const std::string place = (adapter / "adapter_config.json").string();
    try {
      folder = resolve_model({base.name, base.revision, options_.cache_dir, with_weights});
    } catch (const InputError& error) {
      throw InputError(
          fmt::format("{}: the base that base_model_name_or_path names cannot be used: {}", place, error.what()));
    }
    if (!base_of_adapter(folder)) return;
    throw InputError(
        fmt::format("{}: its base, {}, is an adapter too. Merge that one into its own base, and name the result in "
                    "base_model_name_or_path.",
                    place, base.name));
  });
  world_.broadcast(folder);
  return folder;
}

fs::path Setup::tokenizer_folder() const {
  fs::path folder = folder_of(
      options_.tokenizer_name_or_path.empty() ? options_.model_name_or_path : options_.tokenizer_name_or_path, false);
  if (has_vocabulary(folder) || fs::exists(folder / "tokenizer_config.json")) return folder;
  const std::optional<AdapterBase> base = base_of_adapter(folder);
  return base ? base_folder(folder, *base, false) : folder;
}

ModelSpec Setup::read_model(const std::string& name) const {
  const fs::path given = folder_of(name, with_weights_);
  const std::optional<AdapterBase> base = base_of_adapter(given);
  ModelSpec model{base ? base_folder(given, *base, with_weights_) : given};
  model.architecture = read_architecture(model.folder);
  if (base && !options_.random_weights) model.merged = {given, read_adapter(given, model.architecture), *base};
  if (model.merged && model.architecture.stored_quantization != StoredQuantization::none) {
    throw InputError(fmt::format(
        "{}: its base, {}, is stored quantized, and takes no merge. Give the adapter as adapter_name_or_path and the "
        "base as model_name_or_path, or name the original weights in base_model_name_or_path.",
        (given / "adapter_config.json").string(), base->name));
  }
  if (model.merged) model.untie_for(model.merged->settings);
  model.format = stored_format(model.architecture);
  model.source_type = model.architecture.stored_type;
  return model;
}

void Setup::add_adapter(ModelSpec& policy, bool trains) {
  if (!options_.adapter_name_or_path.empty()) {
    policy.adapter_folder = folder_of(options_.adapter_name_or_path, with_weights_);
    policy.attach(read_adapter(policy.adapter_folder, policy.architecture));
  } else if (options_.use_peft && trains) {
    policy.attach({options_.lora_r, options_.lora_alpha, options_.lora_dropout, options_.use_rslora,
                   match_targets(policy.architecture, options_.lora_target_modules, notes),
                   match_copies(policy.architecture, options_.lora_modules_to_save, notes)});
  }
  if (!policy.is_untied || !trains) return;
  notes.emplace_back("the model ties its head to its embedding; with modules_to_save they are two tensors, as in PEFT");
}

void Setup::add_reference(Job& job) const {
  if (!uses_reference(options_)) {
    job.reference = job.policy;  // never loaded
    job.reference.adapter.reset();
    job.reference.adapter_folder.clear();
    return;
  }
  const bool is_other = !options_.ref_model_name_or_path.empty();
  ModelSpec& reference = job.reference;
  reference = is_other ? read_model(options_.ref_model_name_or_path) : job.policy;
  if (reference.adapter_folder.empty()) reference.adapter.reset();  // a new adapter adds nothing yet
  if (is_other) {
    const fs::path tokenizer = tokenizer_folder();
    world_.on_leader([&] { check_vocabulary(job.policy, reference, tokenizer); });
  }

  const std::string& asked = options_.ref_quantization;
  const Format stored = stored_format(reference.architecture);
  const Format wanted = asked == "same"   ? job.policy.format
                        : asked == "int8" ? Format::int8
                        : asked == "nf4"  ? Format::nf4
                                          : Format::dense;
  if (stored != Format::dense && asked != "same" && (stored == Format::nf4_nested ? Format::nf4 : stored) != wanted) {
    throw InputError(
        fmt::format("ref_quantization: {} is already quantized, and cannot become '{}'. Set "
                    "ref_quantization: same, or use the original weights.",
                    reference.folder.string(), asked));
  }
  reference.format = stored != Format::dense ? stored : wanted;

  const bool shares_base = !is_other && reference.format == job.policy.format && !job.trains_all();
  job.reference_kind = shares_base ? ReferenceKind::shared_base : ReferenceKind::own_copy;
  if (!options_.sync_ref_model || !job.trains) return;
  const auto tensors = [](const Architecture& model) {
    return std::tuple(model.vocabulary, model.width, model.layers, linear_weights(model), model.tied_head,
                      model.model_type);
  };
  if (reference.format != Format::dense || tensors(reference.architecture) != tensors(job.policy.architecture)) {
    throw InputError(
        fmt::format("sync_ref_model: {} is quantized or differs in shape, so it cannot follow the policy. "
                    "Leave out sync_ref_model or ref_model_name_or_path.",
                    reference.folder.string()));
  }
  job.reference_kind = ReferenceKind::synced;
}

Job Setup::job(const Hardware& hardware, bool trains) {
  Job job{read_model(options_.model_name_or_path)};
  job.trains = trains;
  const bool asks_float32 = !options_.bf16 && options_.dtype == "float32";
  job.compute_type = hardware.is_gpu && !asks_float32 ? DType::bfloat16 : DType::float32;
  if (const Format asked = asked_format(options_); job.policy.format == Format::dense) {
    job.policy.format = asked;
  } else if (asked != Format::dense && asked != job.policy.format) {
    notes.push_back(fmt::format("{} is already quantized, and is used as it is stored", options_.model_name_or_path));
  }
  add_adapter(job.policy, trains);
  if (job.trains_all() && job.policy.format != Format::dense) {
    throw InputError(
        fmt::format("{}: the weights are quantized, and quantized weights cannot be trained. Set use_peft: "
                    "true, or use the original weights.",
                    (job.policy.folder / "config.json").string()));
  }
  if (job.policy.adapter && !options_.disable_dropout) job.dropout = static_cast<float>(job.policy.adapter->dropout);
  add_reference(job);
  if (hardware.is_gpu) {
    check_gpu_sizes(job.policy);
    check_gpu_sizes(job.reference);
  }
  job.is_fp8 = options_.fp8;
  if (job.is_fp8) check_fp8(job, hardware);
  return job;
}

Job Setup::job_after(const fs::path& folder, const Hardware& hardware) {
  Job after = job(hardware, false);
  if (uses_lora(options_)) {
    after.policy.adapter_folder = after.policy.merged ? folder / kTrainedAdapter : folder;
    after.policy.attach(read_adapter(after.policy.adapter_folder, after.policy.architecture));
  } else {
    after.policy = read_model(folder);
    if (uses_reference(options_)) after.reference_kind = ReferenceKind::own_copy;
  }
  return after;
}

ModelSources Setup::open(ModelSpec& model) const {
  const Architecture& architecture = model.architecture;
  const auto seed = static_cast<std::uint64_t>(options_.seed);
  const DType drawn_type = architecture.stored_type == DType::float32 ? DType::float32 : DType::bfloat16;
  ModelSources sources{{.widest_type = drawn_type, .seed = seed, .normal_spread = architecture.initializer_range},
                       {.seed = seed}};
  // A run that started from random weights still leaves real ones.
  if (!options_.random_weights || fs::exists(model.folder / "run.yaml")) {
    Architecture stored = architecture;
    stored.tied_head |= model.is_untied;
    sources.base = WeightSource::checked(TensorFiles::open_model(model.folder), list_parameters(stored),
                                         stored_format(architecture), model.folder);
  }
  if (model.is_untied) {
    const auto stored = std::make_shared<WeightSource>(sources.base);
    sources.base.originals[kHeadWeight] = {stored, fmt::format("{}.weight", architecture.names.embedding)};
  }
  const auto open_adapter = [&](const fs::path& folder, const Adapter& settings) {
    return WeightSource::checked(TensorFiles::open_adapter(folder), list_parameters(architecture, settings),
                                 Format::dense, folder);
  };
  if (const auto& merged = model.merged) {
    const auto added = std::make_shared<WeightSource>(open_adapter(merged->folder, merged->settings));
    sources.base.merged_files = added->files;
    sources.base.merged_scale = merged->settings.scale();
    for (const std::string& module : merged->settings.copies) {
      sources.base.originals[module + ".weight"] = {added, copy_name(module + ".weight")};
    }
  }
  if (!model.adapter_folder.empty()) {
    sources.adapter = open_adapter(model.adapter_folder, *model.adapter);
  } else if (model.adapter) {
    const auto base = std::make_shared<WeightSource>(sources.base);
    for (const std::string& module : model.adapter->copies) {
      sources.adapter.originals[copy_name(module + ".weight")] = {base, module + ".weight"};
    }
  }
  model.source_type = sources.base.widest_type;
  return sources;
}

Sources Setup::open(Job& job) const {
  Sources sources;
  world_.together([&] { sources = {open(job.policy), open(job.reference)}; });
  return sources;
}

Objective objective_of(const Options& options) {
  Objective objective{.beta = options.beta,
                      .label_smoothing = options.label_smoothing,
                      .sigmoid_smoothing = options.smooth_sigmoid ? options.label_smoothing : 0,
                      .divergence = static_cast<Divergence>(index_in(kDivergenceNames, options.f_divergence_type)),
                      .divergence_alpha = options.f_alpha_divergence_coef,
                      .discopop_tau = options.discopop_tau,
                      .simpo_gamma = options.simpo_gamma,
                      .tail_weight = options.ld_alpha.value_or(1),
                      .use_weighting = options.use_weighting};
  for (std::size_t i = 0; i < options.loss_type.size(); ++i) {
    objective.weights[index_in(kLossNames, options.loss_type[i])] +=
        options.loss_weights.empty() ? 1 : options.loss_weights[i];
  }
  objective.weights[static_cast<int>(Loss::pair_sft)] = options.pref_ftx;
  return objective;
}

std::int64_t lot_size(const Options& options) {
  return has_loss(options, {"aot", "aot_unpaired"}) ? options.per_device_train_batch_size : 1;
}

void check_lengths(const Job& job, const Workload& workload) {
  for (const ModelSpec* model : {&job.policy, &job.reference}) {
    const std::int64_t limit = model->architecture.rope_valid_length;
    if (limit == 0 || workload.longest < limit) continue;
    throw InputError(
        fmt::format("{}: its RoPE scaling changes beyond {} tokens, which would make a pair's score depend on "
                    "its batch, and a sequence has {}. Set max_length: {}.",
                    (model->folder / "config.json").string(), limit, workload.longest + 1, limit));
  }
}

}  // namespace dpo
