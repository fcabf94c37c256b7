#include "src/export/export.hpp"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "io/files.hpp"
#include "io/process.hpp"
#include "kernels/errors.hpp"
#include "src/export/as_qwen2.hpp"
#include "src/export/gguf.hpp"
#include "src/export/modelfile.hpp"
#include "src/export/result_writer.hpp"
#include "src/export/sidecar_files.hpp"
#include "src/export/stacked_adapter.hpp"
#include "src/export/weights_writer.hpp"
#include "src/run/folder_claim.hpp"
#include "src/run/run_files.hpp"

namespace dpo {
namespace {

namespace fs = std::filesystem;

void check_destination(const fs::path& to, const Inputs& inputs) {
  if (is_taken(to) && !fs::is_directory(to)) {
    throw InputError(fmt::format("{}: is not a folder. Choose another for --to.", to.string()));
  }
  if (holds_run(to) || identity_of_checkpoint(to)) {
    throw InputError(
        fmt::format("{}: was not written by an export, but by a run. Choose another folder for --to.", to.string()));
  }
  if (const fs::path place = fs::absolute(to / "").lexically_normal().parent_path();
      has_checkpoint_name(place) && holds_run(place.parent_path())) {
    throw InputError(
        fmt::format("{}: its run may save a checkpoint under that name. Choose another for --to.", to.string()));
  }
  std::string role = inputs.role_of(to);
  for (const std::string& name : model_files_in(to)) role = role.empty() ? inputs.role_within(to / name) : role;
  if (!role.empty()) {
    throw InputError(fmt::format("{}: holds {}, which the export would replace. Choose another folder for --to.",
                                 to.string(), role));
  }
  if (is_half_published(to)) {
    const FolderClaim claim(to);
    finish_publishing(to, kResultManifest, inputs);
  }
  const fs::path foreign = foreign_model_file(to, Result::in(to));
  if (foreign.empty()) return;
  throw InputError(
      fmt::format("{}: was not written by an export that left its checksum, or has changed since. Move it away, or "
                  "choose another folder for --to.",
                  foreign.string()));
}

/// The tokenizer and the generation settings, as training left them.
FileContents trained_sidecars(const fs::path& folder, bool is_adapter) {
  FileContents files;
  for (const std::string& name : model_files_in(folder)) {
    const bool is_of_weights = name.find(".safetensors") != std::string::npos || name.starts_with(kTrainedAdapter) ||
                               name == "config.json" || (name == kAdapterConfig && !is_adapter);
    if (!is_of_weights) files[name] = read_text(folder / name);
  }
  return files;
}

/// Adds the model card to the draft, and returns the command that serves the export.
std::string describe(const TrainedWeights& trained, const fs::path& draft, const fs::path& to, const Say& say) {
  Options options = trained.identity.options;
  options.output_dir = to;
  const auto [metrics, pairs] = FinalFigures::in(trained.folder);
  const ModelCard card(options, adapter_config_in(draft),
                       {pairs, trained.is_stacked(), trained.folder, trained.working_dir,
                        trained.checkpoint ? trained.checkpoint->position.step : 0});
  add_model_card(draft, to, card.text(metrics), say);
  return card.vllm_command();
}

/// For the whole model in `folder`. Empty if there can be none, which costs the export nothing else.
std::string modelfile_of(const TrainedWeights& trained, const fs::path& folder, const std::string& from,
                         const Say& say) try {
  if (is_reward(trained.identity.options)) return "";
  return modelfile(folder, from, trained.identity.options);
} catch (const InputError& error) {
  say(fmt::format("note: there is no Modelfile for Ollama: {}", error.what()));
  return "";
}

void say_how_to_run_ollama(const fs::path& modelfile, const Say& say) {
  say(fmt::format("or with Ollama: ollama create dpo -f {} && ollama run dpo", shell_word(modelfile)));
}

/// The weights and files of an export. Opening checks all that can be refused, and reads no weight.
class Contents {
 public:
  Contents(const RankContext& context, const TrainedWeights& trained, const ExportFlags& flags,
           const OpenBase& open_base, const Say& say)
      : host_(context.host), is_qwen2_(flags.as_qwen2), storage_{trained.is_adapter() && !flags.merge} {
    const auto type_for = [&](DType source) {
      return export_type(flags.export_dtype, export_type(trained.identity.options.export_dtype, source));
    };
    ModelSpec model{trained.folder};
    bool drops_prediction_heads = false;
    if (is_reward(trained.identity.options) && (is_qwen2_ || names_gguf(flags.to))) {
      throw InputError(
          "export: --as_qwen2 and GGUF write language models, and this run trained a reward model. Export it to a "
          "folder, without --as_qwen2.");
    }
    if (storage_.is_adapter) {
      if (is_qwen2_)
        throw InputError("--as_qwen2: writes a whole model, and this run trained an adapter. Add --merge.");
      storage_.type = type_for(DType::float32);
      weights_ = whole_adapter(context, trained, flags, open_base, say);
    } else if (trained.is_adapter()) {
      const AdapterOnBase opened = open_with_base(context, trained, flags, open_base, say);
      model = opened.base.model;
      if (model.format != Format::dense) {
        say("note: the adapter is merged into the quantized weights that it was trained on, expanded again");
      }
      storage_.type = rounding_.type = type_for(model.source_type);
      weights_ = merged(context, model, opened.base.weights, opened.adapter, rounding_);
      storage_.take_after(opened.base.weights);
      base_folders_ = {model.folder, model.merged ? model.merged->folder : model.folder};
    } else {
      if (flags.merge) say("note: this run trained all weights, so there is no adapter to merge");
      model.architecture = read_architecture(trained.folder);
      storage_.type = type_for(model.architecture.stored_type);
      weights_ = trained.weights(host_);
      const bool needs_origin = model.architecture.is_wrapped || !trained.checkpoint;
      try {
        if (needs_origin || counts_prediction_heads(trained.folder))
          storage_.take_after(open_origin(context, trained, model.architecture, flags, open_base));
      } catch (const InputError&) {
        if (needs_origin || !flags.model_name_or_path.empty()) throw;
        drops_prediction_heads = true;
        say("note: the model that the run started from is gone or has changed, so the export has no heads for "
            "multi-token prediction. To keep them, name it in --model_name_or_path");
      }
      std::erase_if(weights_.headers,
                    [&](const TensorHeader& header) { return is_unused(model.architecture, header.name); });
    }
    if (is_qwen2_) weights_ = weights_as_qwen2(model.architecture, weights_);
    files_ = trained_sidecars(trained.folder, storage_.is_adapter);
    if (storage_.is_adapter) return;
    files_.merge(sidecar_files(model.folder, trained.folder,
                               {.weights_type = storage_.type,
                                .is_untied = model.is_untied,
                                .has_score_head = model.architecture.has_score_head,
                                .drops_prediction_heads = drops_prediction_heads}));
  }
  Contents(const Contents&) = delete;
  Contents& operator=(const Contents&) = delete;

  [[nodiscard]] bool is_adapter() const { return storage_.is_adapter; }
  [[nodiscard]] DType type() const { return storage_.type; }
  [[nodiscard]] const std::vector<fs::path>& base_folders() const { return base_folders_; }

  void write(const fs::path& folder, const Say& say) const {
    write_files(folder, files_);
    if (is_qwen2_) respell_as_qwen2(folder);
    write_weights(weights_, host_, folder, storage_);
    if (rounding_.undone == 0) return;
    say(
        fmt::format("note: rounding the merge to 16 bits puts {:.3g}% of the changed weights back where they started. "
                    "--export_dtype float32 keeps all of the update, and dpo_hpc eval scores either export.",
                    100 * static_cast<double>(rounding_.undone) / static_cast<double>(rounding_.changed)));
  }

 private:
  /// A result is stored as PEFT wants it. A checkpoint has only what was trained.
  static FloatTensors whole_adapter(const RankContext& context, const TrainedWeights& trained, const ExportFlags& flags,
                                    const OpenBase& open_base, const Say& say) {
    if (!trained.checkpoint) return weights_of(TensorFiles::open_adapter(trained.folder), context.host);
    if (trained.is_stacked()) {
      const AdapterOnBase opened = open_with_base(context, trained, flags, open_base, say);
      return stacked_weights(opened.base.model, opened.base.weights, opened.adapter, context.host);
    }
    const bool is_tied = read_json_object(trained.folder / kAdapterConfig).value("ensure_weight_tying", false);
    return is_tied ? with_tied_head(trained.weights(context.host)) : trained.weights(context.host);
  }

  Backend& host_;
  bool is_qwen2_;
  Storage storage_;
  MergeRounding rounding_;  // which reading `weights_` adds to
  FloatTensors weights_;
  FileContents files_;
  std::vector<fs::path> base_folders_;
};

/// NAME.gguf, and NAME.Modelfile beside it.
void export_gguf(const TrainedWeights& trained, const GgufConverter& converter, const Contents& contents,
                 const fs::path& to, const Say& say) {
  std::string for_ollama;
  const auto write_model = [&](const fs::path& folder) {
    contents.write(folder, say);
    for_ollama = modelfile_of(trained, folder, "./" + to.filename().string(), say);
  };
  converter.convert(write_model, contents.type());
  say(fmt::format("saved the model of {} as {}", trained.folder.string(), to.string()));
  say("to serve it: llama-server --jinja -m " + shell_word(to));
  if (for_ollama.empty()) return;
  const fs::path beside = fs::absolute(to).replace_extension(kModelfile);
  if (is_taken(beside)) return say(fmt::format("note: {} exists, and is not replaced", beside.string()));
  write_durably(beside, for_ollama);
  say_how_to_run_ollama(beside, say);
}

}  // namespace

void export_run(const RankContext& context, const fs::path& source, const ExportFlags& flags, const OpenBase& open_base,
                const Say& say) {
  const fs::path to = flags.to;
  const TrainedWeights trained = TrainedWeights::open(context.world, source, say);
  if (names_gguf(to)) {
    const GgufConverter converter(to, trained.is_adapter(), flags.merge);
    const Contents contents(context, trained, flags, open_base, say);
    return export_gguf(trained, converter, contents, to, say);
  }
  const Contents contents(context, trained, flags, open_base, say);
  Inputs inputs = trained.inputs();
  for (const fs::path& folder : contents.base_folders()) inputs.add("the model that is merged into", folder);
  check_destination(to, inputs);

  std::error_code failure;
  fs::create_directories(to, failure);
  if (failure) {
    throw InputError(fmt::format("{}: cannot be made ({}). Choose another for --to.", to.string(), failure.message()));
  }
  const FolderClaim claim(to);
  for (const fs::path& left : drafts_in(to)) discard_draft(left, inputs);
  const Draft draft(result_draft_in(to));
  contents.write(draft.path(), say);
  const std::string serving = describe(trained, draft.path(), to, say);
  const std::string for_ollama = contents.is_adapter() ? "" : modelfile_of(trained, draft.path(), ".", say);
  if (!for_ollama.empty()) write_files(draft.path(), {{kModelfile, for_ollama}});
  Result result{to, trained.identity, trained.working_dir, /*is_export=*/true};
  for (const std::string& note : result.publish(draft.path(), inputs)) say("note: " + note);
  say(fmt::format("saved the {} of {} in {}", contents.is_adapter() ? "adapter" : "model", trained.folder.string(),
                  to.string()));
  say("to serve it: " + serving);
  if (!for_ollama.empty()) say_how_to_run_ollama(to / kModelfile, say);
}

}  // namespace dpo
