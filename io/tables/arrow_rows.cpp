// The one file that uses Apache Arrow.

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <fmt/core.h>
#include <parquet/arrow/reader.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "io/tables/formats.hpp"
#include "kernels/errors.hpp"

namespace dpo::tables {
namespace {

using arrow::Type;
using Batch = std::shared_ptr<arrow::RecordBatch>;

constexpr std::int64_t kParquetBatch = 64;  // rows; a row group may be gigabytes

/// Writes one row as JSON.
class RowWriter {
 public:
  RowWriter(const std::filesystem::path& file, RowPlace place) : file_(file), place_(place) {}

  std::string write(const arrow::RecordBatch& batch, std::int64_t row) {
    text_ = "{";
    for (int column = 0; column < batch.num_columns(); ++column) {
      key(batch.column_name(column));
      value(*batch.column(column), row);
    }
    return text_ + "}";
  }

 private:
  template <typename Array>
  static const Array& as(const arrow::Array& array) {
    return static_cast<const Array&>(array);
  }

  void value(const arrow::Array& array, std::int64_t at) {
    if (text_.size() > kLargestRow) refuse_large_row(file_, place_);
    if (array.IsNull(at)) {
      text_ += "null";
      return;
    }
    switch (array.type_id()) {
      case Type::STRING: return string(as<arrow::StringArray>(array).GetView(at));
      case Type::LARGE_STRING: return string(as<arrow::LargeStringArray>(array).GetView(at));
      case Type::STRING_VIEW: return string(as<arrow::StringViewArray>(array).GetView(at));
      case Type::LIST: return list(as<arrow::ListArray>(array), at);
      case Type::LARGE_LIST: return list(as<arrow::LargeListArray>(array), at);
      case Type::FIXED_SIZE_LIST: return list(as<arrow::FixedSizeListArray>(array), at);
      case Type::MAP: return map(as<arrow::MapArray>(array), at);
      case Type::STRUCT: return object(as<arrow::StructArray>(array), at);
      case Type::EXTENSION: return extension(as<arrow::ExtensionArray>(array), at);
      case Type::DICTIONARY: {
        const auto& coded = as<arrow::DictionaryArray>(array);
        return value(*coded.dictionary(), coded.GetValueIndex(at));
      }
      case Type::BINARY: return bytes(as<arrow::BinaryArray>(array).GetView(at));
      case Type::LARGE_BINARY: return bytes(as<arrow::LargeBinaryArray>(array).GetView(at));
      case Type::INT32: text_ += std::to_string(as<arrow::Int32Array>(array).Value(at)); return;
      case Type::INT64: text_ += std::to_string(as<arrow::Int64Array>(array).Value(at)); return;
      case Type::FLOAT: text_ += Json(as<arrow::FloatArray>(array).Value(at)).dump(); return;
      case Type::DOUBLE: text_ += Json(as<arrow::DoubleArray>(array).Value(at)).dump(); return;
      default: return scalar(array, at);
    }
  }

  void scalar(const arrow::Array& array, std::int64_t at) {
    const auto found = array.GetScalar(at);
    const std::string text = found.ok() ? (*found)->ToString() : "";
    if (array.type_id() == Type::BOOL || arrow::is_integer(array.type_id())) {
      text_ += text;
    } else {
      bytes(text);
    }
  }

  template <typename List>
  void list(const List& lists, std::int64_t at) {
    text_ += '[';
    for (std::int64_t item = 0; item < lists.value_length(at); ++item) {
      if (item > 0) text_ += ',';
      value(*lists.values(), lists.value_offset(at) + item);
    }
    text_ += ']';
  }

  /// A struct has the keys of all rows, with null for those that this row never had.
  void object(const arrow::StructArray& structs, std::int64_t at) {
    const bool is_message = structs.struct_type()->GetFieldIndex("role") >= 0;
    text_ += '{';
    for (int index = 0; index < structs.num_fields(); ++index) {
      const std::string& name = structs.type()->field(index)->name();
      if (structs.field(index)->IsNull(at) && !(is_message && name == "content")) continue;
      key(name);
      value(*structs.field(index), at);
    }
    text_ += '}';
  }

  void map(const arrow::MapArray& maps, std::int64_t at) {
    text_ += '{';
    for (std::int64_t item = maps.value_offset(at); item < maps.value_offset(at + 1); ++item) {
      const auto name = maps.keys()->GetScalar(item);
      key(name.ok() ? (*name)->ToString() : "");
      value(*maps.items(), item);
    }
    text_ += '}';
  }

  /// `datasets` stores objects whose keys differ from row to row as JSON text.
  void extension(const arrow::ExtensionArray& array, std::int64_t at) {
    const std::size_t start = text_.size();
    value(*array.storage(), at);
    if (array.extension_type()->extension_name() != "arrow.json") return;
    const std::string inner = Json::parse(std::string_view(text_).substr(start)).get<std::string>();
    if (Json::accept(inner)) text_.replace(start, std::string::npos, inner);
  }

  void key(const std::string& name) {
    if (text_.back() != '{') text_ += ',';
    string(name);
    text_ += ':';
  }

  void string(std::string_view text) {
    if (text_.size() + text.size() > kLargestRow) refuse_large_row(file_, place_);
    try {
      text_ += Json(text).dump();
    } catch (const Json::type_error&) {
      throw InputError(fmt::format("{}: a text is not UTF-8. Correct or remove the row.", describe(file_, place_)));
    }
  }

  /// Some writers do not mark text as such. Other bytes, such as a picture's, stand as their count.
  void bytes(std::string_view data) {
    try {
      text_ += Json(data).dump();
    } catch (const Json::type_error&) {
      text_ += fmt::format(R"({{"bytes":{}}})", data.size());
    }
  }

  const std::filesystem::path& file_;
  RowPlace place_;
  std::string text_;
};

class ArrowRows final : public DataTable {
 public:
  ArrowRows(std::filesystem::path path, ArrowFormat format) : path_(std::move(path)) {
    file_ = checked(arrow::io::ReadableFile::Open(path_.string()));
    if (format == ArrowFormat::file) {
      indexed_ = checked(arrow::ipc::RecordBatchFileReader::Open(file_));
    } else if (format == ArrowFormat::stream) {
      stream_ = checked(arrow::ipc::RecordBatchStreamReader::Open(file_));
    } else {
      open_parquet();
    }
  }

  std::optional<Record> next() override {
    if (!skip()) return std::nullopt;
    const RowPlace place{rows_, false};
    return Record{place, RowWriter(path_, place).write(*batch_, used_ - 1)};
  }

  bool skip() override {
    while (!batch_ || used_ == batch_->num_rows()) {
      batch_ = next_batch();
      used_ = 0;
      if (!batch_) return false;
      check(batch_->ValidateFull());  // reading follows the file's offsets on trust
    }
    ++used_;
    ++rows_;
    return true;
  }

  [[nodiscard]] double share_read() const override {
    const auto share = [](std::int64_t part, std::int64_t all) {
      return static_cast<double>(part) / static_cast<double>(all);
    };
    if (!batch_) return rows_ > 0 ? 1 : 0;
    if (parquet_) return share(rows_, parquet_->parquet_reader()->metadata()->num_rows());
    const double fetched = indexed_ ? share(batches_, indexed_->num_record_batches())
                                    : share(checked(file_->Tell()), checked(file_->GetSize()));
    return fetched * share(rows_, rows_ + batch_->num_rows() - used_);
  }

 private:
  void open_parquet() {
    parquet::ReaderProperties pages;
    pages.enable_buffered_stream();
    parquet::ArrowReaderProperties columns;
    columns.set_batch_size(kParquetBatch);
    columns.set_pre_buffer(false);
    columns.set_arrow_extensions_enabled(true);
    parquet::arrow::FileReaderBuilder builder;
    check(builder.Open(file_, pages));
    parquet_ = checked(builder.properties(columns)->Build());
    stream_ = checked(parquet_->GetRecordBatchReader());
  }

  Batch next_batch() {
    if (stream_) return checked(stream_->Next());
    return batches_ < indexed_->num_record_batches() ? checked(indexed_->ReadRecordBatch(batches_++)) : nullptr;
  }

  void check(const arrow::Status& status) const {
    if (status.ok()) return;
    std::string cause = status.message().substr(0, std::min<std::size_t>(status.message().find('\n'), 200));
    std::erase_if(cause, [](unsigned char byte) { return byte < 0x20 || byte >= 0x7F; });
    throw InputError(fmt::format("{}: cannot be read{} ({}). Copy, download or write the file again.", path_.string(),
                                 rows_ > 0 ? fmt::format(" past row {}", rows_) : "", cause));
  }

  template <typename T>
  T checked(arrow::Result<T> result) const {
    check(result.status());
    return std::move(result).ValueUnsafe();
  }

  std::filesystem::path path_;
  std::shared_ptr<arrow::io::RandomAccessFile> file_;
  std::unique_ptr<parquet::arrow::FileReader> parquet_;  ///< outlives `stream_`, which reads through it
  std::shared_ptr<arrow::RecordBatchReader> stream_;
  std::shared_ptr<arrow::ipc::RecordBatchFileReader> indexed_;
  int batches_ = 0;
  Batch batch_;
  std::int64_t used_ = 0;
  std::int64_t rows_ = 0;
};

}  // namespace

std::unique_ptr<DataTable> open_arrow(const std::filesystem::path& file, ArrowFormat format) {
  return std::make_unique<ArrowRows>(file, format);
}

}  // namespace dpo::tables
