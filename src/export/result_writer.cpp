#include "src/export/result_writer.hpp"

#include <nlohmann/json.hpp>

#include "io/chat/chat_template.hpp"
#include "src/export/sidecar_files.hpp"
#include "src/export/stacked_adapter.hpp"
#include "src/run/run_files.hpp"

namespace dpo {

namespace fs = std::filesystem;

DType result_type(const OutputOptions& options, const ModelSpec& policy) {
  return export_type(options.export_dtype, policy.adapter ? DType::float32 : policy.source_type);
}

ResultWriter::ResultWriter(const World& world, const Options& options, const ModelSpec& policy,
                           const WeightSource& base, const fs::path& tokenizer_folder,
                           std::optional<std::int32_t> end_token, std::int64_t pairs)
    : policy_(policy), base_(base), storage_{policy.adapter.has_value(), result_type(options, policy)} {
  world.on_leader([&] {
    if (!policy.adapter) storage_.take_after(base);
    SidecarSettings settings{storage_.is_adapter, storage_.type, end_token};
    settings.is_untied = policy.is_untied;
    settings.has_score_head = policy.architecture.has_score_head;
    settings.eos_token = options.eos_token;
    settings.pad_token = options.pad_token;
    if (!options.chat_template.empty()) settings.chat_template = ChatTemplate::named(options.chat_template).source();
    sidecar_files_ = dpo::sidecar_files(policy.folder, tokenizer_folder, settings);
    if (policy.adapter)
      sidecar_files_.merge(adapter_settings(policy, {options.model_name_or_path, options.model_revision}));
    card_.emplace(options, policy.adapter ? Json::parse(sidecar_files_.at(kAdapterConfig)) : Json(),
                  Provenance{pairs, policy.merged.has_value()});
  });
}

void ResultWriter::publish(const RankContext& context, const OptimizerState& state, const Metrics& metrics,
                           RunFolder* folder, const Say& say) const {
  const bool is_stacked = policy_.adapter && policy_.merged;
  std::optional<Draft> draft;
  fs::path trained;
  context.world.on_leader([&] {
    write_files(draft.emplace(result_draft_in(folder->path())).path(), sidecar_files_);
    trained = is_stacked ? draft->path() / kTrainedAdapter : draft->path();
  });
  export_masters(context, state, trained, storage_);
  context.world.on_leader([&] {
    if (is_stacked) {
      const FloatTensors own = weights_of(TensorFiles::open_adapter(trained), context.host);
      write_weights(stacked_weights(policy_, base_, own, context.host), context.host, draft->path(), storage_);
    }
    add_model_card(draft->path(), folder->path(), card_->text(metrics), say);
    for (const std::string& note : folder->publish(draft->path())) say("note: " + note);
  });
}

void add_model_card(const fs::path& draft, const fs::path& folder, const std::string& card, const Say& say) {
  if (has_room_for_card(folder)) return write_files(draft, {{kModelCard, card}});
  say("note: README.md is not as this program wrote it, so no model card replaces it.");
}

}  // namespace dpo
