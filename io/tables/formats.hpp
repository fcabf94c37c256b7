#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include "io/tables/table.hpp"
#include "io/tables/text_input.hpp"

/// The readers among which open_table() chooses.
namespace dpo::tables {

std::unique_ptr<DataTable> open_json_lines(TextInput input);
/// Objects in arrays, or one after another, each over any number of lines.
std::unique_ptr<DataTable> open_json_objects(TextInput input);
std::unique_ptr<DataTable> open_csv(TextInput input, const HeaderTest& is_header);

enum class ArrowFormat : std::uint8_t { parquet, stream, file };
/// Exists only in a build with DPO_HPC_ARROW.
std::unique_ptr<DataTable> open_arrow(const std::filesystem::path& file, ArrowFormat format);

[[noreturn]] void refuse_large_row(const std::filesystem::path& file, RowPlace place);

}  // namespace dpo::tables
