#include "io/tokenizer/pattern.hpp"

#include <fmt/core.h>
#include <oniguruma.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <utility>

#include "io/tokenizer/unicode.hpp"
#include "kernels/errors.hpp"
#include "kernels/handle.hpp"

namespace dpo::tokenizer {
namespace {

void free_region(OnigRegion* region) { onig_region_free(region, 1); }

const OnigUChar* bytes_of(std::string_view text) { return reinterpret_cast<const OnigUChar*>(text.data()); }

std::string describe(int error, OnigErrorInfo* info) {
  std::array<char, ONIG_MAX_ERROR_MESSAGE_LEN> message{};
  onig_error_code_to_str(reinterpret_cast<OnigUChar*>(message.data()), error, info);
  return message.data();
}

std::optional<Pattern::Run> search(OnigRegex regex, std::string_view text, std::size_t from, OnigRegion* region) {
  const OnigUChar* begin = bytes_of(text);
  const OnigUChar* end = begin + text.size();
  const int result = onig_search(regex, begin, end, begin + from, end, region, ONIG_OPTION_NONE);
  if (result == ONIG_MISMATCH) return std::nullopt;
  if (result < 0) {
    throw InputError(fmt::format("the tokenizer's pattern gives up on a text of {} bytes ({}). Shorten the text.",
                                 text.size(), describe(result, nullptr)));
  }
  return Pattern::Run{static_cast<std::size_t>(region->beg[0]), static_cast<std::size_t>(region->end[0]), true};
}

std::optional<Pattern::Run> search(std::string_view literal, std::string_view text, std::size_t from) {
  const std::size_t begin = text.find(literal, from);
  if (begin == std::string_view::npos) return std::nullopt;
  return Pattern::Run{begin, begin + literal.size(), true};
}

}  // namespace

Pattern Pattern::literal(std::string text) {
  Pattern pattern;
  pattern.literal_ = std::move(text);
  return pattern;
}

Pattern Pattern::regex(std::string_view source) {
  static std::mutex compiling;  // Oniguruma searches in parallel, but compiles with global tables
  const std::lock_guard lock(compiling);
  OnigEncoding encoding = ONIG_ENCODING_UTF8;
  onig_initialize(&encoding, 1);

  OnigRegex compiled = nullptr;
  OnigErrorInfo info{};
  const int result = onig_new(&compiled, bytes_of(source), bytes_of(source) + source.size(), ONIG_OPTION_NONE, encoding,
                              ONIG_SYNTAX_DEFAULT, &info);
  if (result != ONIG_NORMAL) {
    throw std::invalid_argument(fmt::format("the pattern '{}' is not valid ({})", source, describe(result, &info)));
  }
  Pattern pattern;
  pattern.regex_.reset(compiled, onig_free);
  return pattern;
}

std::vector<Pattern::Run> Pattern::runs(std::string_view text) const {
  const Handle<OnigRegion*, free_region> region(regex_ ? onig_region_new() : nullptr);
  std::vector<Run> result;
  std::size_t done = 0;
  for (std::size_t from = 0; from < text.size();) {
    const auto match = regex_ ? search(regex_.get(), text, from, region.get()) : search(literal_, text, from);
    if (!match) break;
    if (match->end == done && !result.empty()) {  // an empty match where the last one ended does not count
      from += first_character(text.substr(from)).bytes.size();
      continue;
    }
    if (match->begin > done) result.push_back({done, match->begin, false});
    result.push_back(*match);
    from = done = match->end;
  }
  if (done < text.size()) result.push_back({done, text.size(), false});
  return result;
}

bool Pattern::occurs_in(std::string_view text) const { return std::ranges::any_of(runs(text), &Run::matches); }

std::string Pattern::replace(std::string_view text, std::string_view replacement) const {
  std::string result;
  for (const Run& run : runs(text)) result += run.matches ? replacement : text.substr(run.begin, run.end - run.begin);
  return result;
}

}  // namespace dpo::tokenizer
