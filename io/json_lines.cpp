#include "io/json_lines.hpp"

#include <fmt/core.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "kernels/errors.hpp"

namespace dpo {
namespace {

using namespace std::string_view_literals;

constexpr std::size_t kDeepestNesting = 64;  // copying and rendering a value recurse
constexpr int kMostKeys = 1024;              // an object that keeps its key order is searched key by key

struct Format {
  std::string_view start;
  std::string_view name;
  std::string_view remedy;
};

constexpr std::string_view kUnpack = "Unpack it first";
constexpr std::string_view kRecode = "Save it as UTF-8";
constexpr std::string_view kExport = "Convert it, for example with to_json() of the datasets library";

constexpr std::array kOtherFormats{
    Format{"\x1F\x8B", "compressed with gzip", kUnpack},
    Format{"\x28\xB5\x2F\xFD", "compressed with zstd", kUnpack},
    Format{"\xFD\x37zXZ", "compressed with xz", kUnpack},
    Format{"BZh", "compressed with bzip2", kUnpack},
    Format{"PK\x03\x04", "a zip archive or a spreadsheet", "Unpack it, or export it with one JSON object a line"},
    Format{"PAR1", "a Parquet file", kExport},
    Format{"ARROW1", "an Arrow file", kExport},
    Format{"\xFF\xFF\xFF\xFF", "an Arrow file", kExport},
    Format{"\xFF\xFE\0\0"sv, "UTF-32 text", kRecode},
    Format{"\0\0"sv, "UTF-32 text or binary data", kRecode},
    Format{"\xFF\xFE", "UTF-16 text", kRecode},
    Format{"\xFE\xFF", "UTF-16 text", kRecode},
    Format{"{\0"sv, "UTF-16 text", kRecode},
    Format{"\0{"sv, "UTF-16 text", kRecode},
    Format{"version https://git-lfs", "a Git LFS pointer", "Fetch the data with `git lfs pull`"},
    Format{"<", "HTML or XML", "Download the raw file, not the page that shows it"},
    Format{"[", "a JSON array", "Write one object a line, for example with `jq -c '.[]'`"},
};

/// What a file with this first line is, if it is plainly not JSON Lines.
std::optional<Format> other_format(std::string_view line) {
  line = line.substr(line.find_first_not_of(" \t"));
  line = line.substr(0, line.find_last_not_of(" \t") + 1);
  for (const Format& format : kOtherFormats) {
    if (line.starts_with(format.start)) return format;
  }
  if (line == "{") return Format{"", "JSON spread over several lines", "Write one object a line, as `jq -c` does"};
  if (line.find('{') == std::string_view::npos && line.find_first_of(",;\t") != std::string_view::npos) {
    return Format{"", "a CSV or TSV table", kExport};
  }
  return std::nullopt;
}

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
    return fmt::format("the line is not UTF-8 (near byte {}). Save the file as UTF-8.", error.byte);
  }
  if (cause.find("surrogate") != std::string_view::npos) {
    return fmt::format("the line holds half of a \\u surrogate pair (near byte {}). Remove or complete it.",
                       error.byte);
  }
  if (error.byte > text.size()) {
    return "the line ends before its JSON does. Keep each row whole on one line, with \\n for a line break in a text.";
  }
  return fmt::format("the line is not valid JSON (byte {}: {}). Write one JSON object a line, and nothing else.",
                     error.byte, cause);
}

}  // namespace

JsonLines::JsonLines(std::filesystem::path path) : path_(std::move(path)), file_(std::fopen(path_.c_str(), "rb")) {
  if (file_.get() == nullptr) {
    throw InputError(fmt::format("{}: cannot be read ({}). Give the path of a JSON Lines file.", path_.string(),
                                 std::strerror(errno)));
  }
}

bool JsonLines::read_line(std::string& text) {
  std::FILE* file = file_.get();
  text.clear();
  int byte = getc_unlocked(file);
  for (; byte != EOF && byte != '\n' && byte != '\r' && text.size() <= kLongestLine; byte = getc_unlocked(file)) {
    text.push_back(static_cast<char>(byte));
  }
  if (byte == '\r') {
    const int following = getc_unlocked(file);
    if (following != '\n') std::ungetc(following, file);
  }
  if (std::ferror(file) != 0) {
    throw InputError(fmt::format("{}: cannot be read ({}). Give the path of a JSON Lines file.", path_.string(),
                                 std::strerror(errno)));
  }
  ++line_;
  return byte != EOF || !text.empty();
}

std::optional<Record> JsonLines::next() {
  for (std::string text; read_line(text);) {
    const bool too_long = text.size() > kLongestLine;
    if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);  // on any line: files get joined
    const bool blank = text.find_first_not_of(" \t") == std::string::npos;
    if (!blank && !std::exchange(started_, true)) {
      if (const auto format = other_format(text)) {
        throw InputError(fmt::format("{}:{}: the file is {}, not JSON Lines in UTF-8. {}.", path_.string(), line_,
                                     format->name, format->remedy));
      }
    }
    if (too_long) {
      throw InputError(fmt::format("{}:{}: the line is longer than {} MiB. Shorten or remove the row.", path_.string(),
                                   line_, kLongestLine >> 20));
    }
    if (!blank) return Record{line_, std::move(text)};
  }
  return std::nullopt;
}

Json parse_record(std::string_view text) {
  if (text.find('\0') != std::string_view::npos) {  // the parser would take it for the end of the line
    throw InputError("the line holds a NUL byte, so the file is damaged or not UTF-8. Write it again as UTF-8.");
  }
  const std::string clean = screened(text);
  try {
    Json row = Json::parse(clean);
    if (row.is_object()) return row;
    throw InputError(fmt::format("the line holds a JSON {}, not an object. Write one object a line.", row.type_name()));
  } catch (const Json::parse_error& error) {
    throw InputError(explain(error, clean));
  } catch (const Json::out_of_range&) {
    throw InputError("the line holds a number that is too large. Put it in quotes.");
  }
}

}  // namespace dpo
