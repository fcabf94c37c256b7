#pragma once

#include <cstddef>

/// A template is a program that comes with a download. These bounds, far above real use, end a runaway one quickly.
namespace dpo::jinja::limits {

constexpr size_t kMebibyte = size_t{1} << 20;

constexpr size_t kSourceBytes = kMebibyte;
/// Tags inside tags, and operations inside operations, as written.
constexpr int kNesting = 200;
/// Levels open at once while rendering: tags, operations, macro calls and the layers of a value.
constexpr int kDepth = 1000;
/// One rendering's work: a step is a tag, an operation, an item visited or kBytesInStep bytes of text.
constexpr size_t kSteps = 50'000'000;
constexpr size_t kBytesInStep = 8;
/// The output, and any one string.
constexpr size_t kTextBytes = 64 * kMebibyte;
/// All the values that one rendering makes.
constexpr size_t kMemoryBytes = 512 * kMebibyte;
/// As in Jinja's sandbox.
constexpr size_t kRangeItems = 100'000;

}  // namespace dpo::jinja::limits
