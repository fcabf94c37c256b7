#include "src/export/trained_weights.hpp"

#include <fmt/core.h>

#include <map>
#include <nlohmann/json.hpp>

#include "kernels/errors.hpp"
#include "src/checkpoint/checkpoints.hpp"
#include "src/load/checks.hpp"
#include "src/run/run_files.hpp"

namespace dpo {
namespace {

namespace fs = std::filesystem;

void check_adapter_fits(const ModelSpec& base, const FloatTensors& adapter) {
  std::map<std::string, std::vector<std::int64_t>> shapes;
  const auto refuse = [&](const std::string& name) {
    throw InputError(
        fmt::format("{}: is not the kind of model that the adapter was trained on, as its tensor '{}' does not fit. "
                    "Name one of the same shape in --model_name_or_path.",
                    base.folder.string(), name));
  };
  for (const auto& unit : list_parameters(base.architecture, base.adapter.value())) {
    for (const Parameter& parameter : unit) {
      for (const Piece& piece : parameter.pieces) {
        if (!adapter.has(piece.name)) refuse(piece.name);
        shapes[piece.name] = parameter.shape_of(piece);
        if (!parameter.second_name.empty()) shapes[parameter.second_name] = parameter.shape_of(piece);
      }
    }
  }
  for (const TensorHeader& header : adapter.headers) {
    const std::string name = header.name.substr(std::min(copy_name("").size(), header.name.size()));
    if (shapes[header.name] != header.shape && !is_unused(base.architecture, name)) refuse(header.name);
  }
}

/// Those that open the base of the adapter in `folder` as the run loaded it, or as the flags ask.
Options base_options(const fs::path& folder, const Options& run, const ExportFlags& flags) {
  const Json adapter = read_json_object(folder / kAdapterConfig);
  const bool is_named = !flags.model_name_or_path.empty();
  Options options;
  options.model_name_or_path = is_named ? flags.model_name_or_path : adapter.value("base_model_name_or_path", "");
  const Json revision = adapter.value("revision", Json());
  if (is_named || revision.is_string())
    options.model_revision = is_named ? flags.model_revision : revision.get<std::string>();
  options.cache_dir = flags.cache_dir.empty() ? run.cache_dir : flags.cache_dir;
  options.objective = run.objective;
  options.random_weights = run.random_weights;
  options.seed = run.seed;
  options.load_in_4bit = run.load_in_4bit && !flags.original_base;
  options.load_in_8bit = run.load_in_8bit && !flags.original_base;
  options.bnb_4bit_quant_type = run.bnb_4bit_quant_type;
  options.use_bnb_nested_quant = run.use_bnb_nested_quant;
  return options;
}

}  // namespace

TrainedWeights TrainedWeights::open(const World& world, const fs::path& source, const Say& say) {
  if (const std::optional<Result> result = finished_run(source)) {
    if (const std::string note = note_on_replacement(*result); !note.empty()) say(note);
    return {source, result->identity, result->working_dir};
  }
  const std::optional<Checkpoint> whole = first_whole(world, checkpoints_at(source), 0, say);
  if (!whole) {
    throw InputError(fmt::format(
        "{}: holds neither a finished run nor a whole checkpoint. Name a run's output_dir, or a checkpoint-N in it.",
        source.string()));
  }
  const std::optional<StoredRun> run = StoredRun::in(whole->folder / "..");
  return {whole->folder, whole->identity, run ? run->working_dir : "", whole};
}

bool TrainedWeights::is_stacked() const { return is_adapter() && trained_adapter_in(folder) != folder; }

FloatTensors TrainedWeights::weights(Backend& host) const {
  if (checkpoint) return weights_of(*checkpoint);
  return weights_of(
      is_adapter() ? TensorFiles::open_adapter(trained_adapter_in(folder)) : TensorFiles::open_model(folder), host);
}

Inputs TrainedWeights::inputs() const {
  Inputs found;
  found.add("the run that is exported", folder);
  const auto add_model = [&](const char* role, const std::string& name) {
    if (name.empty()) return;
    const fs::path model = working_dir / name;
    found.add(role, model);
    if (is_taken(model / kAdapterConfig)) {
      found.add(role, read_json_object(model / kAdapterConfig).value("base_model_name_or_path", ""));
    }
  };
  if (is_adapter()) {
    for (const fs::path& adapter : {folder, trained_adapter_in(folder)}) {
      add_model("the adapter's base", read_json_object(adapter / kAdapterConfig).value("base_model_name_or_path", ""));
    }
  }
  const ModelOptions& run = identity.options;
  for (const std::string& name :
       {run.model_name_or_path, run.ref_model_name_or_path, run.adapter_name_or_path, run.tokenizer_name_or_path}) {
    add_model("a model that the run started from", name);
  }
  return found;
}

AdapterOnBase open_with_base(const RankContext& context, const TrainedWeights& trained, const ExportFlags& flags,
                             const OpenBase& open_base, const Say& say) {
  const bool is_named = !flags.model_name_or_path.empty();
  const auto open = [&](const fs::path& folder, const FloatTensors& adapter, const ModelIdentity& trained_on) {
    const Options options = base_options(folder, trained.identity.options, flags);
    const Base base = open_base(options, folder);
    const ModelSpec& model = base.model;
    if (flags.original_base && model.format != Format::dense && !is_native(model.format)) {
      throw InputError(
          fmt::format("--original_base: {} is stored quantized. Name its original in --model_name_or_path.",
                      options.model_name_or_path));
    }
    if (!is_named) {
      const ModelIdentity now =
          identify_model(context.world, model.folder / "config.json", base.weights, options.cache_dir);
      const std::string changed = changed_part(trained_on, now, model.folder, model.merged ? model.merged->folder : "");
      if (!changed.empty()) {
        throw InputError(fmt::format(
            "{}: has changed since the adapter was trained. Name the model to merge into in --model_name_or_path.",
            changed));
      }
    }
    check_adapter_fits(model, adapter);
    return AdapterOnBase{base, adapter};
  };
  const bool has_both = trained.is_stacked() && !trained.checkpoint;
  try {
    AdapterOnBase own = open(trained_adapter_in(trained.folder), trained.weights(context.host), trained.identity.model);
    const Base& base = own.base;
    if (!is_named || !trained.is_stacked() || base.model.merged) return own;
    const ModelIdentity named =
        identify_model(context.world, base.model.folder / "config.json", base.weights, flags.cache_dir);
    if (named.hash != trained.identity.model.hash) return own;
    throw InputError(fmt::format(
        "{}: lacks the update of {}, which the run started from. Name that adapter in --model_name_or_path.",
        flags.model_name_or_path, trained.identity.options.model_name_or_path));
  } catch (const InputError&) {
    if (!has_both) throw;
  }
  // A result also holds both updates as one adapter, which needs only the model under them.
  const FloatTensors both = weights_of(TensorFiles::open_adapter(trained.folder), context.host);
  AdapterOnBase whole = open(trained.folder, both, {.hash = trained.identity.model.hash});
  say(fmt::format(
      "note: {}, the adapter that the run started from, has changed or is not at hand. The run's own copy is merged{}.",
      trained.identity.options.model_name_or_path,
      whole.base.model.format == Format::dense ? "" : ", after quantizing, where training merged it before"));
  return whole;
}

WeightSource open_origin(const RankContext& context, const TrainedWeights& trained, Architecture model,
                         const ExportFlags& flags, const OpenBase& open_base) {
  if (!trained.checkpoint) return open_model(trained.folder, model, false);
  const Options& run = trained.identity.options;
  const bool is_named = !flags.model_name_or_path.empty();
  const fs::path folder = trained.working_dir / run.model_name_or_path;
  Options options;
  options.model_name_or_path = is_named           ? flags.model_name_or_path
                               : is_taken(folder) ? folder.string()
                                                  : run.model_name_or_path;
  options.model_revision = is_named ? flags.model_revision : run.model_revision;
  options.cache_dir = flags.cache_dir.empty() ? run.cache_dir : flags.cache_dir;
  options.objective = run.objective;
  options.random_weights = run.random_weights;
  try {
    const Base base = open_base(options, {});
    const ModelIdentity now =
        identify_model(context.world, base.model.folder / "config.json", base.weights, options.cache_dir);
    if (is_named || changed_part(trained.identity.model, now, base.model.folder).empty()) return base.weights;
    throw InputError(fmt::format("{} has changed since.", base.model.folder.string()));
  } catch (const InputError& error) {
    throw InputError(
        fmt::format("{}: a checkpoint has no vision tower, so the export needs the model that the run started from. "
                    "Name it in --model_name_or_path. {}",
                    trained.folder.string(), error.what()));
  }
}

}  // namespace dpo
