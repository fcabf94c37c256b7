#include "io/chat/printing.hpp"

#include <algorithm>
#include <cmath>

#include "io/chat/template_error.hpp"
#include "io/chat/text.hpp"

namespace dpo::jinja {
namespace {

using Kind = Sequence::Kind;

std::string number_text(const Value& number) {
  if (number.is<int64_t>()) return std::to_string(number.get<int64_t>());
  if (number.is<HugeInteger>()) return std::to_string(number.get<HugeInteger>().value);
  if (std::isnan(number.as_number())) return "nan";
  // fmt and Python both give the shortest digits, and change to an exponent at the same sizes.
  std::string digits = fmt::format("{}", number.as_number());
  if (digits.find_first_of(".en") == std::string::npos) digits += ".0";
  return digits;
}

std::string python_quoted(std::string_view text) {
  const bool holds_single_only = text.find('\'') != std::string_view::npos && text.find('"') == std::string_view::npos;
  const char quote = holds_single_only ? '"' : '\'';
  std::string quoted(1, quote);
  while (!text.empty()) {
    const char32_t point = pop_front(text);
    if (const size_t named = std::u32string_view(U"\n\r\t\\").find(point); named != std::u32string_view::npos) {
      quoted += {'\\', "nrt\\"[named]};
    } else if (point == static_cast<char32_t>(quote)) {
      quoted += {'\\', quote};
    } else if (is_printable(point)) {
      push_back(quoted, point);
    } else {
      quoted += hex_escape(point);
    }
  }
  return quoted + quote;
}

std::string json_quoted(std::string_view text, bool ensure_ascii) {
  std::string quoted = "\"";
  while (!text.empty()) {
    const char32_t point = pop_front(text);
    const auto number = static_cast<uint32_t>(point);
    if (point >= ' ' && point <= '~' && point != '"' && point != '\\') {
      quoted += static_cast<char>(point);
    } else if (const size_t named = std::u32string_view(U"\n\r\t\b\f\"\\").find(point);
               named != std::u32string_view::npos) {
      quoted += {'\\', "nrtbf\"\\"[named]};
    } else if (point >= ' ' && !ensure_ascii) {
      push_back(quoted, point);
    } else if (number <= 0xFFFF) {
      quoted += fmt::format("\\u{:04x}", number);
    } else {
      quoted += fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (number >> 10U), 0xDC00 + (number & 0x3FFU));
    }
  }
  return quoted + '"';
}

class ReprWriter {
 public:
  explicit ReprWriter(Workspace& space) : space_(space) {}

  std::string_view text_of(const Value& value) {
    write(value);
    return space_.keep(text_);
  }

 private:
  void put(std::string_view part) { space_.append(text_, part); }

  void write(const Value& value) {
    const Workspace::Level level(space_);
    if (value.is<Undefined>()) return put("Undefined");
    if (value.is<None>()) return put("None");
    if (value.is<bool>()) return put(value.truthy() ? "True" : "False");
    if (value.is_number()) return put(number_text(value));
    if (value.is<Markup>()) return put("Markup(" + python_quoted(value.as_text()) + ")");
    if (value.is_text()) return put(python_quoted(value.as_text()));
    if (value.is<Mapping*>()) return write_mapping(value.as_mapping());
    const Sequence* list = value.sequence();
    if (list == nullptr || list->kind == Kind::kGenerator || list->kind == Kind::kRange) {
      fail("printing {} is not supported", value.description());
    }
    switch (list->kind) {
      case Kind::kTuple: return write_items("(", list->items, list->items.size() == 1 ? ",)" : ")");
      case Kind::kKeys: return write_items("dict_keys([", list->items, "])");
      case Kind::kValues: return write_items("dict_values([", list->items, "])");
      case Kind::kItems: return write_items("dict_items([", list->items, "])");
      default: return write_items("[", list->items, "]");
    }
  }

  void write_items(std::string_view open, Values items, std::string_view close) {
    put(open);
    for (const Value& item : items) {
      if (&item != items.data()) put(", ");
      write(item);
    }
    put(close);
  }

  void write_mapping(const Mapping& mapping) {
    put("{");
    for (const Entry& entry : mapping.entries) {
      if (&entry != mapping.entries.data()) put(", ");
      write(entry.key);
      put(": ");
      write(entry.value);
    }
    put("}");
  }

  Workspace& space_;
  std::string text_;
};

class JsonWriter {
 public:
  JsonWriter(Workspace& space, const JsonStyle& style) : space_(space), style_(style) {}

  std::string_view text_of(const Value& value) {
    write(value, 0);
    return space_.keep(text_);
  }

 private:
  static std::string scalar(const Value& value) {
    if (value.is<None>()) return "null";
    if (value.is<bool>()) return value.truthy() ? "true" : "false";
    if (!value.is_number()) value.fail_as("a JSON value");
    if (std::isnan(value.as_number())) return "NaN";
    if (std::isinf(value.as_number())) return value.as_number() < 0 ? "-Infinity" : "Infinity";
    return number_text(value);
  }

  void put(std::string_view part) { space_.append(text_, part); }

  void break_line(int depth) {
    if (!style_.indent) return;
    put("\n");
    space_.append_repeated(text_, *style_.indent, depth);
  }

  void write(const Value& value, int depth) {
    const Workspace::Level level(space_);
    if (value.is_text()) return put(json_quoted(value.as_text(), style_.ensure_ascii));
    if (value.is<Mapping*>()) return write_mapping(value.as_mapping(), depth);
    const Sequence* list = value.sequence();
    if (list == nullptr || !list->is_list_or_tuple()) return put(scalar(value));
    put("[");
    for (const Value& item : list->items) {
      if (&item != list->items.data()) put(style_.item_separator);
      break_line(depth + 1);
      write(item, depth + 1);
    }
    if (!list->items.empty()) break_line(depth);
    put("]");
  }

  void write_mapping(const Mapping& mapping, int depth) {
    std::vector<Entry> entries(mapping.entries.begin(), mapping.entries.end());
    if (style_.sort_keys) {
      std::stable_sort(entries.begin(), entries.end(),
                       [&](const Entry& a, const Entry& b) { return less(space_, a.key, b.key); });
    }
    put("{");
    for (const Entry& entry : entries) {
      if (&entry != entries.data()) put(style_.item_separator);
      break_line(depth + 1);
      put(entry.key.is_text() ? json_quoted(entry.key.as_text(), style_.ensure_ascii) : '"' + scalar(entry.key) + '"');
      put(style_.key_separator);
      write(entry.value, depth + 1);
    }
    if (!entries.empty()) break_line(depth);
    put("}");
  }

  Workspace& space_;
  const JsonStyle& style_;
  std::string text_;
};

}  // namespace

std::string_view to_text(Workspace& space, const Value& value) {
  if (value.is_text()) return value.as_text();
  return value.is<Undefined>() ? "" : to_repr(space, value);
}

std::string_view to_repr(Workspace& space, const Value& value) { return ReprWriter(space).text_of(value); }

std::string_view to_json(Workspace& space, const Value& value, const JsonStyle& style) {
  return JsonWriter(space, style).text_of(value);
}

}  // namespace dpo::jinja
