#include "io/tables/text_input.hpp"

#include <fmt/core.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "io/tables/formats.hpp"
#include "kernels/errors.hpp"

namespace dpo::tables {
namespace {

constexpr unsigned kBlock = 1U << 18U;

[[noreturn]] void refuse_unreadable(const std::filesystem::path& path) {
  throw InputError(
      fmt::format("{}: cannot be read ({}). Check the path and its permissions.", path.string(), std::strerror(errno)));
}

}  // namespace

TextInput::TextInput(std::filesystem::path path)
    : path_(std::move(path)), file_(gzopen(path_.c_str(), "rbe"), gzclose) {
  if (!file_) refuse_unreadable(path_);
}

std::string_view TextInput::peek(std::size_t size) {
  while (buffer_.size() - start_ < size) {
    buffer_.erase(0, std::exchange(start_, 0));
    const std::size_t held = buffer_.size();
    buffer_.resize(held + kBlock);
    const int got = gzread(file_.get(), buffer_.data() + held, kBlock);
    buffer_.resize(held + std::max(got, 0));
    if (got > 0) continue;
    int fault = Z_OK;
    gzerror(file_.get(), &fault);
    if (fault == Z_OK) break;
    if (fault == Z_ERRNO) refuse_unreadable(path_);
    throw InputError(fmt::format("{}: the gzip data is {}. Copy or download the file again.", path_.string(),
                                 fault == Z_BUF_ERROR ? "cut short" : "damaged"));
  }
  return std::string_view(buffer_).substr(start_);
}

double TextInput::share_read() const {
  const auto unpacked = static_cast<double>(gztell(file_.get()));
  const double passed = unpacked - static_cast<double>(buffer_.size() - start_);
  return passed / unpacked * static_cast<double>(gzoffset(file_.get())) /
         static_cast<double>(std::filesystem::file_size(path_));
}

bool TextInput::read_line(std::string& text) {
  text.clear();
  if (peek().empty()) return false;
  ++line_;
  for (std::string_view ahead = peek(); !ahead.empty() && ahead[0] != '\n' && ahead[0] != '\r'; ahead = peek()) {
    const auto* end = std::find_if(ahead.begin(), ahead.end(), [](char byte) { return byte == '\n' || byte == '\r'; });
    text.append(ahead.begin(), end);
    pass(end - ahead.begin());
    if (text.size() > kLargestRow) refuse_large_row(path_, {line_});
  }
  const std::string_view ahead = peek(2);
  ending_ = ahead.empty() ? "" : ahead.starts_with("\r\n") ? "\r\n" : ahead[0] == '\r' ? "\r" : "\n";
  pass(ending_.size());
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());  // on any line: files get joined
  return true;
}

}  // namespace dpo::tables
