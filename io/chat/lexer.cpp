#include "io/chat/lexer.hpp"

#include <algorithm>
#include <charconv>

#include "io/chat/limits.hpp"
#include "io/chat/template_error.hpp"
#include "io/chat/text.hpp"

namespace dpo::jinja {
namespace {

using Kind = Token::Kind;
constexpr size_t kMissing = std::string_view::npos;

int count_breaks(std::string_view text) { return static_cast<int>(std::count(text.begin(), text.end(), '\n')); }

bool is_decimal(std::string_view text, size_t at) { return at < text.size() && text[at] >= '0' && text[at] <= '9'; }

size_t end_of_digits(std::string_view text, size_t at) {
  while (is_decimal(text, at) || (text.substr(at).starts_with('_') && is_decimal(text, at + 1))) ++at;
  return at;
}

/// Jinja reads every kind of line end as "\n", and drops one at the very end.
std::string with_plain_breaks(std::string_view source) {
  std::string text;
  for (size_t i = 0; i < source.size(); ++i) {
    if (!source.substr(i).starts_with("\r\n")) text += source[i] == '\r' ? '\n' : source[i];
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

size_t find_tag(std::string_view text) {
  for (size_t at = text.find('{'); at != kMissing && at + 1 < text.size(); at = text.find('{', at + 1)) {
    if (text[at + 1] == '{' || text[at + 1] == '%' || text[at + 1] == '#') return at;
  }
  return text.size();
}

/// The size of the mark that opens `tag`, with its sign.
size_t opening_size(std::string_view tag) { return tag.size() > 2 && (tag[2] == '-' || tag[2] == '+') ? 3 : 2; }

/// Where the closing mark starts if `tag` is `{% word %}`.
size_t match_bare_tag(std::string_view tag, std::string_view word) {
  if (!tag.starts_with("{%")) return kMissing;
  std::string_view rest = strip(tag.substr(opening_size(tag)), Side::kLeft);
  if (!rest.starts_with(word)) return kMissing;
  rest = strip(rest.substr(word.size()), Side::kLeft);
  const bool closes = rest.starts_with("%}") || rest.starts_with("-%}") || rest.starts_with("+%}");
  return closes ? tag.size() - rest.size() : kMissing;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Token> run() {
    for (read_text(find_tag(rest_)); !rest_.empty(); read_text(find_tag(rest_))) {
      if (rest_.starts_with("{#")) {
        skip_comment();
      } else if (const size_t closing = match_bare_tag(rest_, "raw"); closing != kMissing) {
        read_raw(closing);
      } else {
        read_tag();
      }
    }
    add(Kind::kEnd, "");
    return std::move(tokens_);
  }

 private:
  void add(Kind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line_}); }

  std::string_view take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    line_ += count_breaks(taken);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  void skip_spaces() { take(rest_.size() - strip(rest_, Side::kLeft).size()); }

  /// Reads up to a tag, less the white space that the tag removes.
  void read_text(size_t size) {
    std::string_view text = rest_.substr(0, size);
    const std::string_view tag = rest_.substr(size);
    if (tag.size() > 2 && tag[2] == '-') {
      text = strip(text, Side::kRight);
    } else if (tag.size() > 2 && tag[2] != '+' && tag[1] != '{') {
      const size_t last_line = text.rfind('\n') + 1;
      const size_t start = source_.size() - rest_.size();
      const bool starts_line = last_line > 0 || start == 0 || source_[start - 1] == '\n';
      if (starts_line && strip(text.substr(last_line), Side::kLeft).empty()) text = text.substr(0, last_line);
    }
    if (!text.empty()) add(Kind::kText, text);
    take(size);
  }

  /// Passes `mark` if it comes next, with its sign and the white space that it removes.
  bool close(std::string_view mark, bool trims_break) {
    const bool has_sign = rest_.starts_with('-') || (trims_break && rest_.starts_with('+'));
    if (!rest_.substr(has_sign ? 1 : 0).starts_with(mark)) return false;
    if (take(has_sign ? 3 : 2).starts_with('-')) skip_spaces();
    if (!has_sign && trims_break && rest_.starts_with('\n')) take(1);
    return true;
  }

  void skip_comment() {
    take(opening_size(rest_));
    const size_t end = rest_.find("#}");
    if (end == kMissing) fail_at(line_, "a comment is never closed");
    take(end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+') ? end - 1 : end);
    close("#}", true);
  }

  void read_raw(size_t closing) {
    take(closing);
    if (!close("%}", false)) fail_at(line_, "'raw' cannot end with '+'");
    for (size_t at = rest_.find("{%"); at != kMissing; at = rest_.find("{%", at + 1)) {
      if (const size_t end = match_bare_tag(rest_.substr(at), "endraw"); end != kMissing) {
        read_text(at);
        take(end);
        close("%}", true);
        return;
      }
    }
    fail_at(line_, "'raw' is never closed by 'endraw'");
  }

  void read_tag() {
    const int first_line = line_;
    const bool is_statement = rest_.starts_with("{%");
    const std::string_view mark = is_statement ? "%}" : "}}";
    add(Kind::kSymbol, take(opening_size(rest_)).substr(0, 2));
    open_braces_ = 0;
    for (skip_spaces(); !rest_.empty(); skip_spaces()) {
      const int line = line_;
      if ((is_statement || open_braces_ <= 0) && close(mark, is_statement)) {
        tokens_.push_back({Kind::kSymbol, std::string(mark), line});
        return;
      }
      read_token();
    }
    fail_at(first_line, "a tag is never closed by '{}'", mark);
  }

  void read_token() {
    if (rest_[0] == '"' || rest_[0] == '\'') return read_string();
    if (is_decimal(rest_, 0)) return read_number();
    std::string_view after = rest_;
    for (std::string_view next = after; !next.empty(); after = next) {
      const char32_t point = pop_front(next);
      if (point != '_' && !is_alphanumeric(point)) break;
    }
    if (after.size() < rest_.size()) return add(Kind::kName, take(rest_.size() - after.size()));
    read_symbol();
  }

  void read_symbol() {
    for (const std::string_view pair : {"//", "**", "==", "!=", "<=", ">="}) {
      if (rest_.starts_with(pair)) return add(Kind::kSymbol, take(2));
    }
    if (std::string_view("+-*/%~[](){}<>=.:|,").find(rest_[0]) == kMissing) {
      fail_at(line_, "the character '{}' has no meaning in a tag", rest_.substr(0, offset_of_point(rest_, 1)));
    }
    if (rest_[0] == '{') ++open_braces_;
    if (rest_[0] == '}') --open_braces_;
    add(Kind::kSymbol, take(1));
  }

  void read_number() {
    const size_t whole = end_of_digits(rest_, 0);
    size_t end = whole;
    if (tokens_.back().kind != Kind::kSymbol || tokens_.back().text != ".") {  // `a.0.1` holds two indices
      if (rest_.substr(end).starts_with('.') && is_decimal(rest_, end + 1)) end = end_of_digits(rest_, end + 1);
      if (rest_.substr(end).starts_with('e') || rest_.substr(end).starts_with('E')) {
        const std::string_view sign = rest_.substr(end + 1, 1);
        const size_t digits = end + (sign == "-" || sign == "+" ? 2 : 1);
        if (is_decimal(rest_, digits)) end = end_of_digits(rest_, digits);
      }
    }
    add(end == whole ? Kind::kInteger : Kind::kFloat, take(end));
    std::erase(tokens_.back().text, '_');
  }

  void read_string() {
    const int first_line = line_;
    if (tokens_.back().kind != Kind::kString) add(Kind::kString, "");
    std::string& text = tokens_.back().text;
    const char quote = take(1)[0];
    while (!rest_.starts_with(quote)) {
      if (rest_.size() < 2) fail_at(first_line, "a string is never closed");
      const char byte = take(1)[0];
      if (byte == '\\') {
        read_escape(text);
      } else {
        text += byte;
      }
    }
    take(1);
  }

  /// Python's escapes. An unknown one keeps its backslash.
  void read_escape(std::string& text) {
    const char letter = rest_[0];
    if (const size_t named = std::string_view("ntr\\'\"abfv").find(letter); named != kMissing) {
      text += "\n\t\r\\'\"\a\b\f\v"[named];
      take(1);
    } else if (const size_t hex = std::string_view("xuU").find(letter); hex != kMissing) {
      take(1);
      push_back(text, read_code(size_t{2} << hex, 16));
    } else if (letter >= '0' && letter <= '7') {
      push_back(text, read_code(std::min<size_t>(3, rest_.substr(0, 3).find_first_not_of("01234567")), 8));
    } else if (letter == 'N') {
      fail_at(line_, "the escape '\\N' is not supported");
    } else if (letter == '\n') {
      take(1);
    } else if (static_cast<unsigned char>(letter) >= 0x80) {
      text += hex_escape(pop_front(rest_));  // Jinja escapes the character first, and the two backslashes become one
    } else {
      text += '\\';
    }
  }

  char32_t read_code(size_t size, int base) {
    const std::string_view digits = take(size);
    uint32_t code = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), code, base).ptr;
    if (static_cast<size_t>(end - digits.data()) != size || code > kLastCodePoint ||
        (code >= 0xD800 && code <= 0xDFFF)) {
      fail_at(line_, "an escape in a string names no character");
    }
    return code;
  }

  std::string_view source_;
  std::string_view rest_;
  std::vector<Token> tokens_;
  int line_ = 1;
  int open_braces_ = 0;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source) {
  if (source.size() > limits::kSourceBytes) {
    fail_at(1, "its size passes the limit of {} MiB", limits::kSourceBytes / limits::kMebibyte);
  }
  const std::string text = with_plain_breaks(source);
  if (const size_t valid = valid_prefix(text); valid < text.size()) {
    fail_at(1 + count_breaks(std::string_view(text).substr(0, valid)), "the text is not UTF-8");
  }
  return Lexer(text).run();
}

}  // namespace dpo::jinja
