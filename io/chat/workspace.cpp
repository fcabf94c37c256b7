#include "io/chat/workspace.hpp"

#include <algorithm>

#include "io/chat/template_error.hpp"

namespace dpo::jinja {
namespace {

constexpr size_t kLongValueBytes = 1024;

void check_text_size(size_t bytes) {
  if (bytes > limits::kTextBytes) fail("the text passes the limit of {} MiB", limits::kTextBytes / limits::kMebibyte);
}

}  // namespace

void Workspace::refuse_depth() { fail("macro calls or values nest past the limit of {} levels", limits::kDepth); }

void Workspace::refuse_work() { fail("one rendering passes the limit of {} steps", limits::kSteps); }

void Workspace::append(std::string& text, std::string_view more) {
  check_text_size(text.size() + more.size());
  spend_on(more);
  text += more;
}

void Workspace::append_repeated(std::string& text, std::string_view more, int64_t times) {
  if (more.empty() || times <= 0) return;
  check_text_size(text.size() + more.size() * std::min(static_cast<size_t>(times), limits::kTextBytes + 1));
  for (int64_t done = 0; done < times; ++done) append(text, more);
}

std::string_view Workspace::keep(std::string_view text) {
  check_text_size(text.size());
  auto* copy = static_cast<char*>(allocate(text.size(), 1));
  return {copy, text.copy(copy, text.size())};
}

std::string_view Workspace::join(std::string_view left, std::string_view right) {
  check_text_size(left.size() + right.size());
  const std::span<const char> joined = join<char>(left, right);
  return {joined.data(), joined.size()};
}

// A long value gets room to grow in place, so that `ns.text = ns.text + more` in a loop takes linear time and memory.
const void* Workspace::join_bytes(std::span<const std::byte> left, std::span<const std::byte> right) {
  const auto found = room_after_.find(left.data() + left.size());
  if (found != room_after_.end() && !left.empty() && found->second.size() > right.size()) {
    auto room = room_after_.extract(found);
    std::copy(right.begin(), right.end(), room.mapped().begin());
    room.mapped() = room.mapped().subspan(right.size());
    room.key() = room.mapped().data();
    room_after_.insert(std::move(room));
    return left.data();
  }
  const size_t size = left.size() + right.size();
  const size_t spare = size >= kLongValueBytes ? size / 2 : 0;
  auto* joined = static_cast<std::byte*>(allocate(size + spare));
  std::byte* end = std::copy(right.begin(), right.end(), std::copy(left.begin(), left.end(), joined));
  if (spare > 0) room_after_.emplace(end, std::span(end, spare));
  return joined;
}

void* Workspace::do_allocate(size_t bytes, size_t alignment) {
  bytes_ += bytes;
  if (bytes_ > limits::kMemoryBytes) {
    fail("one rendering passes the limit of {} MiB of memory", limits::kMemoryBytes / limits::kMebibyte);
  }
  return arena_.allocate(bytes, alignment);
}

}  // namespace dpo::jinja
