#include "src/data/encoded_row.hpp"

#include "src/data/wire.hpp"

namespace dpo {
namespace {

void for_each_field(auto& row, const auto& visit) {
  visit(row.pair.prompt_ids);
  visit(row.pair.chosen_ids);
  visit(row.pair.rejected_ids);
  visit(row.pair.line);
  visit(row.pair.chosen_scored);
  visit(row.pair.rejected_scored);
  visit(row.layout);
  visit(row.remarks);
  visit(row.end_token);
  visit(row.file);
  visit(row.has_lines);
  visit(row.columns);
}

}  // namespace

void pack(const EncodedRow& row, std::string& bytes) {
  for_each_field(row, [&](const auto& field) { wire::put(bytes, field); });
}

EncodedRow unpack_row(std::string_view& bytes) {
  EncodedRow row;
  for_each_field(row, [&](auto& field) { wire::take(bytes, field); });
  return row;
}

}  // namespace dpo
