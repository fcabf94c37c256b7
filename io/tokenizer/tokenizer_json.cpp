#include "io/tokenizer/tokenizer_json.hpp"

#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <utility>

namespace dpo::tokenizer {
namespace {

constexpr std::size_t kMaxDepth = 64;  // the stages are built by recursion

class Reader final : public Json::json_sax_t {
 public:
  Reader(Json& document, BpeTables& tables) : document_(document), tables_(tables) {}

  bool null() override { return scalar(nullptr); }
  bool boolean(bool value) override { return scalar(value); }
  bool number_integer(number_integer_t value) override { return scalar(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return scalar(value); }
  bool binary(binary_t& value) override { return scalar(value); }

  bool number_unsigned(number_unsigned_t value) override {
    if (place_ != Place::kVocabulary || value > Vocabulary::kMaxId) return scalar(value);
    tables_.tokens.push_back(key_);
    tables_.ids.push_back(static_cast<std::int32_t>(value));
    return true;
  }

  bool string(string_t& value) override {
    if (place_ == Place::kMergePair) {
      tables_.merges.push_back(value);
    } else if (place_ == Place::kMerges) {
      add_spaced_merge(value);
    } else {
      insert(value);
    }
    return true;
  }

  bool key(string_t& value) override {
    key_ = value;
    return true;
  }

  bool start_object(std::size_t /*size*/) override {
    open(Json::object());
    if (opened_in_model("vocab")) place_ = Place::kVocabulary;
    return true;
  }

  bool start_array(std::size_t /*size*/) override {
    if (place_ == Place::kMerges) {
      place_ = Place::kMergePair;
      return true;
    }
    open(Json::array());
    if (opened_in_model("merges")) place_ = Place::kMerges;
    return true;
  }

  bool end_object() override { return close(); }

  bool end_array() override {
    if (place_ != Place::kMergePair) return close();
    if (tables_.merges.size() != 2 * (merge_count_ + 1)) refuse_merge();
    ++merge_count_;
    place_ = Place::kMerges;
    return true;
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    const std::string_view cause = error.what();
    throw std::invalid_argument(fmt::format("is not valid JSON ({:.200})", cause.substr(cause.find(']') + 2)));
  }

 private:
  enum class Place { kTree, kVocabulary, kMerges, kMergePair };

  [[noreturn]] void refuse_merge() const {
    throw std::invalid_argument(fmt::format("merge {} is not a pair of tokens", merge_count_ + 1));
  }

  /// Older files write "left right".
  void add_spaced_merge(std::string_view merge) {
    if (merge.starts_with("#version")) return;
    const std::size_t space = merge.find(' ');
    if (space == std::string_view::npos || space != merge.rfind(' ')) refuse_merge();
    tables_.merges.push_back(merge.substr(0, space));
    tables_.merges.push_back(merge.substr(space + 1));
    ++merge_count_;
  }

  Json& insert(Json value) {
    if (place_ == Place::kVocabulary) {
      throw std::invalid_argument(
          fmt::format("the id of '{}' is not a whole number from 0 to {}", key_, Vocabulary::kMaxId));
    }
    if (place_ != Place::kTree) refuse_merge();
    if (open_.empty()) return document_ = std::move(value);
    Json& parent = *open_.back();
    if (parent.is_array()) return parent.emplace_back(std::move(value));
    if (open_.size() == 1) section_ = key_;
    return parent[key_] = std::move(value);
  }

  bool scalar(Json value) {
    insert(std::move(value));
    return true;
  }

  void open(Json container) {
    if (open_.size() == kMaxDepth) throw std::invalid_argument(fmt::format("nests more than {} deep", kMaxDepth));
    open_.push_back(&insert(std::move(container)));
  }

  bool close() {
    open_.pop_back();
    place_ = Place::kTree;
    return true;
  }

  [[nodiscard]] bool opened_in_model(std::string_view name) const {
    return open_.size() == 3 && section_ == "model" && key_ == name;
  }

  Json& document_;
  BpeTables& tables_;
  std::vector<Json*> open_;
  std::string section_;
  std::string key_;
  Place place_ = Place::kTree;
  std::size_t merge_count_ = 0;
};

}  // namespace

Json parse_tokenizer_json(std::string_view text, BpeTables& tables) {
  Json document;
  Reader reader(document, tables);
  Json::sax_parse(text.begin(), text.end(), &reader);
  return document;
}

}  // namespace dpo::tokenizer
