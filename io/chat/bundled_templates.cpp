#include "io/chat/bundled_templates.hpp"

#include <array>

namespace dpo::jinja {
namespace {

constexpr std::string_view kChatMl = R"({%- for turn in messages -%}
  {{ '<|im_start|>' + turn.role + '\n' + turn.content + '<|im_end|>\n' }}
{%- endfor -%}
{{ '<|im_start|>assistant\n' if add_generation_prompt }}
)";

constexpr std::string_view kQwen1 = R"({%- if messages[0].role != 'system' -%}
  {{ '<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' }}
{%- endif -%}
{%- for turn in messages -%}
  {{ '<|im_start|>' + turn.role + '\n' + turn.content + '<|im_end|>\n' }}
{%- endfor -%}
{{ '<|im_start|>assistant\n' if add_generation_prompt }}
)";

constexpr std::string_view kLlama2 = R"({#- The system text is part of the first question. -#}
{%- set has_system = messages[0].role == 'system' -%}
{%- set preamble = '<<SYS>>\n' + messages[0].content + '\n<</SYS>>\n\n' if has_system else '' -%}
{%- for turn in (messages[1:] if has_system else messages) -%}
  {%- if (turn.role == 'user') != (loop.index is odd) -%}
    {{ raise_exception('the Llama 2 format needs user and assistant to take turns, the user first') }}
  {%- elif turn.role == 'user' -%}
    {{ bos_token }}[INST] {{ ((preamble if loop.first else '') + turn.content).strip() }} [/INST]
  {%- elif turn.role == 'assistant' -%}
    {{ ' ' + turn.content.strip() + ' ' + eos_token }}
  {%- endif -%}
{%- endfor -%}
)";

constexpr std::string_view kLlama3 = R"({%- macro header(role) -%}
  <|start_header_id|>{{ role }}<|end_header_id|>{{ '\n\n' }}
{%- endmacro -%}
{{ bos_token }}
{%- for turn in messages -%}
  {{ header(turn.role) + turn.content.strip() }}<|eot_id|>
{%- endfor -%}
{{ header('assistant') if add_generation_prompt }}
)";

constexpr std::string_view kTulu = R"({#- Only answers have an end token, and no line break follows the last one. -#}
{%- for turn in messages -%}
  {%- if turn.role == 'assistant' -%}
    {{ '<|assistant|>\n' + turn.content + eos_token }}{{ '\n' if not loop.last }}
  {%- elif turn.role in ('system', 'user') -%}
    {{ '<|' + turn.role + '|>\n' + turn.content + '\n' }}
  {%- endif -%}
{%- endfor -%}
{{ '<|assistant|>\n' if add_generation_prompt }}
)";

constexpr std::string_view kZephyr = R"({%- for turn in messages if turn.role in ('system', 'user', 'assistant') -%}
  {{ '<|' + turn.role + '|>\n' + turn.content + eos_token + '\n' }}
{%- endfor -%}
{{ '<|assistant|>\n' if add_generation_prompt }}
)";

constexpr auto kTemplates = std::to_array<BundledTemplate>({{"chatml", kChatMl},
                                                            {"llama2", kLlama2},
                                                            {"llama3", kLlama3},
                                                            {"tulu", kTulu},
                                                            {"zephyr", kZephyr},
                                                            {"qwen1", kQwen1}});

}  // namespace

std::span<const BundledTemplate> bundled_templates() { return kTemplates; }

}  // namespace dpo::jinja
