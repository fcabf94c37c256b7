#include "src/train/setup.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "io/hub/hub.hpp"
#include "io/tokenizer/tokenizer.hpp"
#include "kernels/errors.hpp"
#include "src/load/checks.hpp"
#include "src/model/parameters.hpp"
#include "src/run/run_files.hpp"
#include "src/run/stored_run.hpp"

namespace dpo {
namespace {

namespace fs = std::filesystem;

/// Whether its weights can be loaded in another format than they are stored in. Those of bitsandbytes cannot.
bool is_flexible(const Architecture& model) {
  return model.stored_format == Format::dense || is_native(model.stored_format);
}

bool is_rounded(Format format) { return format != Format::dense && !is_native(format); }

/// FP8 and MXFP4 hold the same values in fewer bytes, so they stay, unless a merged adapter changes all of them.
Format format_as_loaded(ModelSpec model) {
  model.format = model.architecture.stored_format;
  if (!model.merged || model.format == Format::dense) return model.format;
  for (const auto& unit : model.parameters()) {
    for (const Parameter& parameter : unit) {
      if (std::ranges::count(parameter.pieces, model.format, &Piece::format) > 0) return model.format;
    }
  }
  return Format::dense;
}

bool expands_on_merge(const ModelSpec& model) {
  const Format stored = model.architecture.stored_format;
  return is_native(stored) && !is_rounded(model.format) &&
         (stored != Format::mxfp4 || model.merged.value().settings.experts_rank() > 0);
}

Format asked_format(const ModelOptions& options) {
  if (options.load_in_4bit) return four_bit(options.bnb_4bit_quant_type == "fp4", options.use_bnb_nested_quant);
  return options.load_in_8bit ? Format::int8 : Format::dense;
}

/// Tensor cores want rows of whole 16 bytes. In bf16, outputs are padded to that.
void check_linear_sizes(const ModelSpec& model, bool is_fp8) {
  const std::int64_t multiple = is_fp8 ? 16 : 8;
  const Layers layers(model.architecture);
  for (const Layer& layer : layers.kinds()) {
    for (const Module& module : layer.modules()) {
      const Parameter& weight = module.weight;
      if (!module.is_linear() || weight.is_router) continue;
      if (weight.columns % multiple == 0 && (!is_fp8 || weight.rows() % multiple == 0)) continue;
      const auto& piece = weight.pieces.back();
      throw InputError(
          fmt::format("{}: {}, the sizes of linear layers must be multiples of {}, and {} is {} x {}. Set {}.",
                      (model.folder / "config.json").string(), is_fp8 ? "for FP8" : "on a GPU", multiple,
                      module_name(piece.name), piece.rows, weight.columns, is_fp8 ? "fp8: false" : "device: cpu"));
    }
  }
}

void check_gpu_sizes(const ModelSpec& model) {
  check_linear_sizes(model, /*is_fp8=*/false);
  const Layers layers(model.architecture);
  for (const Block* block : layers.blocks()) {
    const std::string obstacle = block->gpu_obstacle();
    if (obstacle.empty()) continue;
    throw InputError(
        fmt::format("{}: on a GPU, {}. Set device: cpu.", (model.folder / "config.json").string(), obstacle));
  }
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
  for (const ModelSpec* model : {&job.policy, &job.reference}) check_linear_sizes(*model, /*is_fp8=*/true);
}

void check_lora_on_experts(ModelSpec& model, bool disables_dropout, std::vector<std::string>& notes) {
  Adapter& adapter = model.adapter.value();
  for (const auto& unit : adapter.is_dora ? list_parameters(model.architecture) : ParameterList{}) {
    for (const Parameter& parameter : unit) {
      for (const LoraTarget& target : targets_in(parameter)) {
        if (!adapter.targets.contains(target.name) || !(parameter.is_router || is_parameter(target.name))) continue;
        throw InputError(fmt::format(
            "use_dora: experts and their gates take plain LoRA, and '{}' is among the targets. Set use_dora: false, or "
            "name only attention's projections in lora_target_modules.",
            target.name));
      }
    }
  }
  if (!adapter.has_parameters()) return;
  if (adapter.dropout > 0 && !disables_dropout) {
    const std::string cause = "lora_dropout: LoRA on experts or a router takes no dropout, as in PEFT";
    if (adapter.dropout != ModelOptions().lora_dropout)
      throw InputError(cause + ". Set lora_dropout: 0, or disable_dropout: true.");
    notes.push_back(cause + ", so this run has none");
  }
  adapter.dropout = 0;  // or PEFT would not load the result
}

RouterLoss router_loss_of(const Architecture& model, const Options& options, bool trains,
                          std::vector<std::string>& notes) {
  constexpr double kHeavy = 0.1;  // the loss is top_k or more, and DPO's starts at ln 2
  if (!model.router_loss_weight || is_reward(options)) {
    if (options.router_aux_loss_coef.value_or(0) > 0)
      notes.emplace_back(
          "router_aux_loss_coef has no effect: as in TRL, this model or objective has no balancing loss");
    return {};
  }
  const double weight = options.router_aux_loss_coef.value_or(*model.router_loss_weight);
  if (weight == 0 || router_of(model).experts == 0) return {};
  if (trains && weight >= kHeavy && !options.router_aux_loss_coef) {
    notes.push_back(
        fmt::format("the model's own router_aux_loss_coef is {}, which TRL takes too. Balancing the experts then adds "
                    "about {:.2g} to "
                    "the loss, and outweighs the preferences. Set router_aux_loss_coef: 0.001, or 0",
                    weight, weight * static_cast<double>(router_of(model).top_k)));
  }
  const std::int64_t group = options.per_device_train_batch_size;
  return {weight, std::min(group, options.global_batch_size.value_or(group)), trains_on_pairs(options) ? 2 : 1};
}

bool have_same_tensors(const Architecture& one, const Architecture& other) {
  const auto shapes = [](const Architecture& model) {
    std::vector<std::pair<std::string, std::vector<std::int64_t>>> all;
    for (const auto& unit : list_parameters(model)) {
      for (const Parameter& parameter : unit) {
        for (const Piece& piece : parameter.pieces) all.emplace_back(piece.name, parameter.shape_of(piece));
      }
    }
    return all;
  };
  return shapes(one) == shapes(other);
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
  if (base && base->has_score_head) model.add_score_head();
  if (model.architecture.has_score_head && !is_reward(options_)) {
    throw InputError(
        fmt::format("{}: is a reward model, which has no language-model head. Set objective: reward, or use a "
                    "causal language model.",
                    given.string()));
  }
  if (base && !options_.random_weights) model.merged = {given, read_adapter(given, model.architecture), *base};
  if (model.merged && !is_flexible(model.architecture)) {
    throw InputError(fmt::format(
        "{}: its base, {}, is stored quantized, and takes no merge. Give the adapter as adapter_name_or_path and the "
        "base as model_name_or_path, or name the original weights in base_model_name_or_path.",
        (given / "adapter_config.json").string(), base->name));
  }
  if (model.merged) model.untie_for(model.merged->settings);
  if (is_reward(options_)) model.add_score_head();
  model.format = format_as_loaded(model);
  model.source_type = model.architecture.stored_type;
  return model;
}

void Setup::add_adapter(ModelSpec& policy, bool trains) {
  if (!options_.adapter_name_or_path.empty()) {
    policy.adapter_folder = folder_of(options_.adapter_name_or_path, with_weights_);
    policy.attach(read_adapter(policy.adapter_folder, policy.architecture));
  } else if (options_.use_peft && trains) {
    std::vector<std::string> copies = options_.lora_modules_to_save;
    if (policy.architecture.has_score_head) copies.emplace_back(policy.architecture.head_name());
    policy.attach({options_.lora_r,
                   options_.lora_alpha,
                   options_.lora_dropout,
                   options_.use_rslora,
                   {},
                   match_copies(policy.architecture, copies, notes)});
    policy.adapter->is_dora = options_.use_dora;
    set_targets(*policy.adapter, policy.architecture, options_.lora_target_modules, options_.lora_target_parameters,
                notes);
    if (router_of(policy.architecture).experts > 0 && policy.adapter->experts_rank() == 0) {
      notes.emplace_back(
          "the routed experts stay frozen. To adapt them, set lora_target_parameters: [experts.gate_up_proj, "
          "experts.down_proj]");
    }
  }
  if (trains && policy.adapter && policy.merged && (policy.has_dora() || policy.merged->settings.is_dora)) {
    throw InputError(fmt::format(
        "{0}: is an adapter, and with DoRA in either, it and a second one cannot be saved as one. Run dpo_hpc export "
        "{0} "
        "--merge --to merged, and train that. Or go on training it: give it as adapter_name_or_path, and {1} as "
        "model_name_or_path.",
        policy.merged->folder.string(), policy.merged->base.name));
  }
  if (policy.adapter) check_lora_on_experts(policy, options_.disable_dropout || !trains, notes);
  if (!policy.is_untied || !trains || policy.architecture.has_score_head) return;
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
  const Format stored = reference.architecture.stored_format;
  const Format wanted = asked == "same"   ? job.policy.format
                        : asked == "int8" ? Format::int8
                        : asked == "nf4"  ? Format::nf4
                                          : Format::dense;
  if (!is_flexible(reference.architecture) && asked != "same" &&
      (stored == Format::nf4_nested ? Format::nf4 : stored) != wanted) {
    throw InputError(
        fmt::format("ref_quantization: {} is already quantized, and cannot become '{}'. Set "
                    "ref_quantization: same, or use the original weights.",
                    reference.folder.string(), asked));
  }
  const Format unrounded = is_native(stored) && !options_.sync_ref_model ? format_as_loaded(reference) : Format::dense;
  reference.format = !is_flexible(reference.architecture) ? stored : is_rounded(wanted) ? wanted : unrounded;

  const bool shares_base = !is_other && reference.format == job.policy.format && !job.trains_all();
  job.reference_kind = shares_base ? ReferenceKind::shared_base : ReferenceKind::own_copy;
  if (!options_.sync_ref_model || !job.trains) return;
  if (reference.format != Format::dense || !have_same_tensors(reference.architecture, job.policy.architecture)) {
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
  if (const Format asked = asked_format(options_);
      is_flexible(job.policy.architecture) && (job.policy.format != Format::mxfp4 || job.policy.merged)) {
    if (asked != Format::dense) job.policy.format = asked;
  } else if (asked != Format::dense && asked != job.policy.format) {
    notes.push_back(fmt::format("{} is already quantized, and is used as it is stored", options_.model_name_or_path));
  }
  add_adapter(job.policy, trains);
  if (const auto& merged = job.policy.merged; merged && job.policy.adapter && expands_on_merge(job.policy)) {
    notes.push_back(
        fmt::format("{} is merged into its base, whose weights that it adapts are no longer quantized, and take more "
                    "memory. To train that "
                    "adapter further instead, give it as adapter_name_or_path, and {} as model_name_or_path",
                    merged->folder.string(), merged->base.name));
  }
  if (trains && job.policy.draws_score_head())
    notes.push_back(
        fmt::format("{} is a language model, so a new score head is drawn from the seed", options_.model_name_or_path));
  if (job.trains_all() && is_native(job.policy.format)) job.policy.format = Format::dense;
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
  const bool drops = job.dropout > 0 && !job.policy.adapter_folder.empty();
  job.starts_as_reference = job.reference_kind != ReferenceKind::none && options_.ref_model_name_or_path.empty() &&
                            (job.reference.format == job.policy.format ||
                             (!is_rounded(job.reference.format) && !is_rounded(job.policy.format))) &&
                            !drops;
  job.router_loss = router_loss_of(job.policy.architecture, options_, trains, notes);
  job.fp8 = {.forward = options_.fp8 == "true", .backward = trains && options_.fp8 != "false"};
  if (job.fp8.any()) check_fp8(job, hardware);
  return job;
}

Job Setup::job_after(const fs::path& folder, const Hardware& hardware) {
  Job after = job(hardware, false);
  after.starts_as_reference = false;
  if (uses_lora(options_)) {
    after.policy.adapter_folder = after.policy.merged ? folder / kTrainedAdapter : folder;
    after.policy.attach(read_adapter(after.policy.adapter_folder, after.policy.architecture));
  } else {
    after.policy = read_model(folder);
    if (uses_reference(options_)) after.reference_kind = ReferenceKind::own_copy;
  }
  return after;
}

WeightSource Setup::open_adapter(const fs::path& folder, const Architecture& model, const Adapter& adapter) {
  WeightSource source = dpo::open_adapter(folder, model, adapter);
  if (source.unused.empty()) return source;
  const std::string note = fmt::format(
      "{}: {} of its tensors, such as '{}', adapt parts that text never reaches, and the result leaves them out. If "
      "they were trained, merge the adapter first with PEFT's merge_and_unload",
      folder.string(), source.unused.size(), source.unused.front());
  if (std::ranges::count(notes, note) == 0) notes.push_back(note);  // the reference may have the same adapter
  return source;
}

ModelSources Setup::open(ModelSpec& model) {
  const Architecture& architecture = model.architecture;
  const auto seed = static_cast<std::uint64_t>(options_.seed);
  const DType drawn_type = architecture.stored_type == DType::float32 ? DType::float32 : DType::bfloat16;
  ModelSources sources{{.widest_type = drawn_type, .seed = seed, .normal_spread = architecture.initializer_range},
                       {.seed = seed}};
  // A run that started from random weights still leaves real ones.
  if (!options_.random_weights || fs::exists(model.folder / "run.yaml")) {
    const auto drawn = std::make_shared<WeightSource>(sources.base);
    sources.base = open_model(model.folder, model.as_stored ? *model.as_stored : model.architecture, model.is_untied);
    if (model.as_stored) {
      model.architecture.unquantized_names = model.as_stored->unquantized_names;
      model.architecture.layers = model.as_stored->layers;  // with the names of their experts
      sources.base.originals["score.weight"] = {drawn, "score.weight"};
    }
  }
  if (model.is_untied) {
    const auto stored = std::make_shared<WeightSource>(sources.base);
    sources.base.originals[kHeadWeight] = {stored, fmt::format("{}.weight", architecture.names.embedding)};
  }
  if (const auto& merged = model.merged) {
    const Architecture& adapted = model.as_stored && !merged->base.has_score_head ? *model.as_stored : architecture;
    const auto added = std::make_shared<WeightSource>(open_adapter(merged->folder, adapted, merged->settings));
    sources.base.merged_files = added->files;
    sources.base.merged_settings = merged->settings;
    for (const std::string& module : merged->settings.modules_to_save) {
      sources.base.originals[module + ".weight"] = {added, copy_name(module + ".weight")};
    }
  }
  if (!model.adapter_folder.empty()) {
    sources.adapter = open_adapter(model.adapter_folder, architecture, *model.adapter);
  } else if (model.adapter) {
    const auto base = std::make_shared<WeightSource>(sources.base);
    for (const std::string& module : model.adapter->modules_to_save) {
      sources.adapter.originals[copy_name(module + ".weight")] = {base, module + ".weight"};
    }
  }
  model.source_type = sources.base.widest_type;
  return sources;
}

Sources Setup::open(Job& job) {
  Sources sources;
  world_.together([&] { sources = {open(job.policy), open(job.reference)}; });
  return sources;
}

void check_lengths(const Job& job, const Workload& workload) {
  for (const ModelSpec* model : {&job.policy, &job.reference}) {
    std::int64_t limit = 0;
    for (const SelfAttentionSpec& block : blocks_of<SelfAttentionSpec>(model->architecture)) {
      if (block.rope.changes_beyond) limit = block.rope.positions;
    }
    if (limit == 0 || workload.longest_tokens <= limit) continue;
    throw InputError(
        fmt::format("{}: its RoPE scaling changes beyond {} tokens, which would make a pair's score depend on "
                    "its batch, and a sequence has {}. Set max_length: {}.",
                    (model->folder / "config.json").string(), limit, workload.longest_tokens,
                    model->architecture.has_score_head ? limit - 1 : limit));  // which reads a text's last token too
  }
}

}  // namespace dpo
