#include "src/train/end_token.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "io/json.hpp"
#include "src/data/messages.hpp"
#include "src/generate/endings.hpp"

namespace dpo {
namespace {

/// By the model's own files. The run's tokenizer may be borrowed from another model, and says nothing of this one.
bool is_eos_of(const std::filesystem::path& model, const std::string& token) {
  return std::ranges::any_of(std::array{"tokenizer_config.json", "special_tokens_map.json"}, [&](const char* name) {
    if (!std::filesystem::exists(model / name)) return false;
    const Json settings = read_json_object(model / name);
    const Json& eos = field(settings, "eos_token");
    return (eos.is_object() ? field(eos, "content") : eos) == token;
  });
}

}  // namespace

// A base model has never predicted the markers of a chat template. Their rows of the head are nearly alike, so no
// hidden state, however it is adapted, can pick one of them out.
void warn_of_end_token(const Job& job, const Tokenizer& tokenizer, std::optional<std::int32_t> end_token,
                       const Say& say) {
  const ModelSpec& policy = job.policy;
  if (!end_token || !job.trains || job.trains_head() || (policy.merged && policy.merged->settings.saves_head())) return;
  const std::string text = tokenizer.decode({&*end_token, 1});
  if (std::ranges::count(stop_tokens_in({&policy.folder, 1}), *end_token) > 0 || is_eos_of(policy.folder, text)) return;
  say(fmt::format(
      "warning: the answers end with {}, which is none of the model's stop tokens, and LoRA leaves the head frozen. If "
      "this is a base model, or the template is new to it, it cannot learn to end its turn. Set lora_modules_to_save: "
      "[embed_tokens, lm_head]{}, or train all weights.",
      text, policy.adapter_folder.empty() ? "" : " for a new adapter"));
}

}  // namespace dpo
