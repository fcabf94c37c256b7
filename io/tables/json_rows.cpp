#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "io/tables/formats.hpp"
#include "kernels/errors.hpp"

namespace dpo {
namespace {

using tables::TextInput;

constexpr std::size_t kDeepestNesting = 64;  // copying and rendering a value recurse
constexpr int kMostKeys = 1024;              // an object that keeps its key order is searched key by key

class JsonLines final : public DataTable {
 public:
  explicit JsonLines(TextInput input) : input_(std::move(input)) {}

  std::optional<Record> next() override {
    for (std::string text; input_.read_line(text);) {
      if (text.find_first_not_of(" \t\x1A") != std::string::npos) return Record{{input_.line()}, std::move(text)};
    }
    return std::nullopt;
  }

  [[nodiscard]] double share_read() const override { return input_.share_read(); }

 private:
  TextInput input_;
};

/// Only finds where each object ends, so that no array is ever held whole.
class JsonObjects final : public DataTable {
 public:
  explicit JsonObjects(TextInput input) : input_(std::move(input)) {}

  std::optional<Record> next() override {
    if (!find_object()) return std::nullopt;
    if (rows_++ == 0) counts_lines_ = line_ != array_line_;  // an array on one line has no other lines to name
    Record record{{counts_lines_ ? line_ : rows_, counts_lines_}};
    for (bool ended = false; !ended;) {
      const std::string_view ahead = input_.peek();
      if (ahead.empty()) refuse("the file ends inside a row. Check the row's brackets, or copy the file again.");
      std::size_t size = 0;
      while (size < ahead.size() && !ended) ended = ends_object(ahead[size++]);
      record.text.append(ahead.substr(0, size));
      input_.pass(size);
      if (record.text.size() > kLargestRow) tables::refuse_large_row(input_.path(), record.place);
    }
    return record;
  }

  [[nodiscard]] double share_read() const override { return input_.share_read(); }

 private:
  bool find_object() {
    for (std::string_view ahead = input_.peek(); !ahead.empty(); ahead = input_.peek()) {
      const char byte = ahead.front();
      if (byte == '{') return true;
      if (byte == (array_line_ == 0 ? '[' : ']')) {
        array_line_ = array_line_ == 0 ? line_ : 0;
      } else if (!count_line(byte) && std::string_view(" \t,\x1A").find(byte) == std::string_view::npos) {
        refuse("here is something other than a JSON object. Write each row as {...}, with no comments between.");
      }
      input_.pass(1);
    }
    if (array_line_ != 0) refuse("the file ends before its array does. Add the `]`, or copy the file again.");
    return false;
  }

  bool ends_object(char byte) {
    if (in_string_) {
      if (byte == '\n') refuse("a string is still open at the line's end. Close it, or write a line break as \\n.");
      in_string_ = escaped_ || byte != '"';
      escaped_ = !escaped_ && byte == '\\';
      return false;
    }
    count_line(byte);
    in_string_ = byte == '"';
    if (byte == '{') ++depth_;
    return byte == '}' && --depth_ == 0;
  }

  /// Whether `byte` is part of a line's ending.
  bool count_line(char byte) {
    if (byte == '\r' || (byte == '\n' && previous_ != '\r')) ++line_;
    previous_ = byte;
    return byte == '\r' || byte == '\n';
  }

  [[noreturn]] void refuse(std::string_view message) const {
    throw InputError(fmt::format("{}: {}", describe(input_.path(), {line_}), message));
  }

  TextInput input_;
  std::int64_t line_ = 1;
  std::int64_t array_line_ = 0;  ///< where the open array starts; 0 outside of one
  std::int64_t rows_ = 0;
  bool counts_lines_ = true;
  std::int64_t depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
  char previous_ = 0;
};

/// The position of the quote that closes the string which opens at `at`, or one past the text's end.
std::size_t end_of_string(std::string_view text, std::size_t at) {
  for (++at; at < text.size() && text[at] != '"'; ++at) {
    if (text[at] == '\\') ++at;
  }
  return at;
}

/// `text` with null for each NaN, if it is within the limits on nesting and keys.
std::string screened(std::string_view text) {
  std::string clean;
  std::size_t copied = 0;
  std::vector<int> keys;  // of each open object or array
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char byte = text[at];
    if (byte == '"') {
      at = end_of_string(text, at);
    } else if (byte == '{' || byte == '[') {
      keys.push_back(0);
    } else if ((byte == '}' || byte == ']') && !keys.empty()) {
      keys.pop_back();
    } else if (byte == ':' && !keys.empty() && ++keys.back() > kMostKeys) {
      throw InputError(fmt::format("an object has more than {} keys. Remove those that are not needed.", kMostKeys));
    } else if (text.substr(at).starts_with("NaN")) {
      clean.append(text.substr(copied, at - copied)).append("null");
      copied = at + 3;
    }
    if (keys.size() > kDeepestNesting) {
      throw InputError(fmt::format("the row is nested more than {} levels deep. Flatten it.", kDeepestNesting));
    }
  }
  return clean.append(text.substr(copied));
}

std::string explain(const Json::parse_error& error, std::string_view text) {
  // The library quotes all that it last read, which may be megabytes, and not even UTF-8.
  std::string_view cause = error.what();
  cause = cause.substr(0, cause.find("; last read"));
  cause = cause.substr(cause.find(" - ") + 3);
  if (cause.find("ill-formed UTF-8") != std::string_view::npos) {
    return fmt::format("the row is not UTF-8 (near byte {}). Save the file as UTF-8.", error.byte);
  }
  if (cause.find("surrogate") != std::string_view::npos) {
    return fmt::format("the row holds half of a \\u surrogate pair (near byte {}). Remove or complete it.", error.byte);
  }
  if (text.starts_with("```")) return "the line is a Markdown fence, not JSON. Remove it, and the one that closes it.";
  if (text.starts_with('#') || text.starts_with("//"))
    return "the line is a comment, which JSON does not have. Remove it.";
  if (cause.starts_with("unexpected '}'; expected string") || cause.starts_with("unexpected ']'; expected '['")) {
    return fmt::format("the row has a comma before a closing bracket (byte {}). Remove the comma.", error.byte);
  }
  if (error.byte > text.size()) {
    return "the line ends before its JSON does. Keep each row whole on one line, with \\n for a line break in a text.";
  }
  return fmt::format("the row is not valid JSON (byte {}: {}). Write each row as one JSON object, and nothing else.",
                     error.byte, cause);
}

}  // namespace

std::unique_ptr<DataTable> tables::open_json_lines(TextInput input) {
  return std::make_unique<JsonLines>(std::move(input));
}

std::unique_ptr<DataTable> tables::open_json_objects(TextInput input) {
  return std::make_unique<JsonObjects>(std::move(input));
}

Json parse_record(std::string_view text) {
  if (text.find('\0') != std::string_view::npos) {  // the parser would take it for the end of the line
    throw InputError("the row holds a NUL byte, so the file is damaged or not UTF-8. Write it again as UTF-8.");
  }
  const std::string clean = screened(text);
  try {
    Json row = Json::parse(clean);
    if (row.is_object()) return row;
    throw InputError(fmt::format("the line holds a JSON {}, not an object. Write one object a line.", row.type_name()));
  } catch (const Json::parse_error& error) {
    throw InputError(explain(error, clean));
  } catch (const Json::out_of_range&) {
    throw InputError("the row holds a number that is too large. Put it in quotes.");
  }
}

}  // namespace dpo
