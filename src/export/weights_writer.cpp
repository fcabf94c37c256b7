#include "src/export/weights_writer.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <optional>

#include "mpi/stop.hpp"
#include "src/checkpoint/checkpoint.hpp"
#include "src/load/checks.hpp"

namespace dpo {
namespace {

constexpr std::int64_t kBatchValues = std::int64_t{1} << 21;
constexpr std::int64_t kShardBytes = 5'000'000'000;

/// A parameter, or a slice of one.
struct Written {
  int unit;
  StoredParameter stored;
};

/// In the file's order. One with a second name comes again after its last slice, under that name.
std::vector<Written> written_of(const ModelLayout& layout) {
  std::vector<Written> written, again;
  for (int unit = 0; unit < std::ssize(layout.units); ++unit) {
    for (const StoredParameter& stored : layout.units[unit].parameters) {
      written.push_back({unit, stored});
      if (stored.parameter.second_name.empty()) continue;
      Piece& piece = again.emplace_back(written.back()).stored.parameter.pieces.front();
      piece.name = stored.parameter.second_name;
      if (piece.rows_before + piece.rows == stored.parameter.shape_of(piece).front())
        written.insert(written.end(), again.begin(), again.end());
    }
  }
  return written;
}

std::vector<TensorHeader> headers_of(const std::vector<Written>& written) {
  std::vector<TensorHeader> headers;
  for (const Written& one : written) {
    for (const Piece& piece : one.stored.parameter.pieces) {
      if (piece.rows_before == 0) headers.push_back({piece.name, DType::float32, one.stored.parameter.shape_of(piece)});
    }
  }
  return headers;
}

std::vector<TensorHeader> stored_headers(std::vector<TensorHeader> headers, const Storage& storage) {
  const WeightSource& origin = storage.origin;
  for (TensorHeader& header : headers) {
    header.type = storage.type;
    // Its values are large beside the differences that choose an expert, so every release has it in float32.
    if (header.name.ends_with(kChoiceBiasName)) header.type = DType::float32;
    if (!origin.files || origin.files->find(header.name) == nullptr) continue;
    const TensorHeader before = origin.files->as_stored(header.name);
    header.name = before.name;
    if (before.type == DType::float32 && origin.widest_type != DType::float32) header.type = DType::float32;
  }
  for (const Parameter& matrix : storage.expanded) {
    const Piece& piece = matrix.pieces.front();
    headers.push_back({origin.files.value().as_stored(piece.name).name, storage.type, piece.shape});
  }
  for (const std::string& name : origin.unused) headers.push_back(origin.files.value().as_stored(name));
  return headers;
}

void check_values(const TensorHeader& tensor, std::span<const float> values) {
  require_sound_weights(tensor.name, values);
  if (tensor.type != DType::float16) return;
  constexpr float kRoundsToInfinity = 65520;
  const auto large = std::ranges::find_if(values, [](float value) { return std::abs(value) >= kRoundsToInfinity; });
  if (large == values.end()) return;
  throw std::runtime_error(fmt::format(
      "tensor '{}' has a weight of {:.3g}, which overflows float16. Export a checkpoint with --export_dtype "
      "bfloat16, or lower learning_rate",
      tensor.name, *large));
}

}  // namespace

DType export_type(std::string_view export_dtype, DType otherwise) {
  if (export_dtype == "float32") return DType::float32;
  if (export_dtype == "bfloat16") return DType::bfloat16;
  return export_dtype == "float16" ? DType::float16 : otherwise;
}

void Storage::take_after(WeightSource weights) {
  expanded = take_quantized(weights);
  origin = std::move(weights);
}

WeightsWriter::WeightsWriter(Backend& host, const std::filesystem::path& folder, std::vector<TensorHeader> headers,
                             Storage storage)
    : host_(host),
      storage_(std::move(storage)),
      headers_(stored_headers(std::move(headers), storage_)),
      writer_(folder, storage_.is_adapter ? "adapter_model" : "model", headers_,
              storage_.is_adapter ? std::numeric_limits<std::int64_t>::max() : kShardBytes) {}  // PEFT reads no shards

void WeightsWriter::append(std::span<float> values) {
  rounded_.resize(values.size());
  while (!values.empty()) {
    while (written_ == headers_.at(tensor_).elements()) written_ = 0, ++tensor_;
    const TensorHeader& header = headers_[tensor_];
    const std::span<float> part = values.first(std::min(std::ssize(values), header.elements() - written_));
    check_values(header, part);
    const Tensor stored = Tensor::dense(rounded_.data(), header.type, 1, std::ssize(part));
    host_.convert(stored, Tensor::dense(part.data(), DType::float32, 1, std::ssize(part)));
    writer_.append({stored.data, static_cast<std::size_t>(stored.bytes())});
    written_ += std::ssize(part);
    values = values.subspan(part.size());
  }
}

void WeightsWriter::finish() {
  for (const Parameter& matrix : storage_.expanded) {
    const Piece& piece = matrix.pieces.front();
    const std::int64_t columns = matrix.columns;
    const std::int64_t whole_records = std::lcm(record_shape(piece.format, columns).values, columns);
    const std::int64_t batch = round_up(kBatchValues, whole_records) / columns;
    for (std::int64_t first = 0; first < piece.rows; first += batch) {
      const std::int64_t rows = std::min(batch, piece.rows - first);
      std::vector<float> values(rows * columns);
      storage_.origin.read_rows(host_, matrix, piece, first,
                                Tensor::dense(values.data(), DType::float32, rows, columns));
      append(values);
    }
  }
  constexpr std::int64_t kBatchBytes = 8 << 20;
  for (const std::string& name : storage_.origin.unused) {
    const TensorFiles& files = storage_.origin.files.value();
    for (std::int64_t first = 0; first < files.as_stored(name).bytes(); first += kBatchBytes) {
      const std::string bytes = read_bytes(files, name, kBatchBytes, first);
      writer_.append(std::as_bytes(std::span(bytes)));
    }
  }
  writer_.finish();
}

void export_masters(const RankContext& context, const OptimizerState& state, const std::filesystem::path& folder,
                    const Storage& storage) {
  const World& world = context.world;
  const std::vector<Written> written = written_of(state.layout());
  std::optional<WeightsWriter> writer;
  world.on_leader([&] { writer.emplace(context.host, folder, headers_of(written), storage); });
  std::vector<float> exact(kBatchValues);
  std::exception_ptr failure;  // waits for the end of a parameter, as the other ranks go on sending
  for (const auto& [unit, stored] : written) {
    throw_if_stopped(world);
    const UnitLayout& layout = state.layout().units[unit];
    const std::vector<RankShard> shards = layout.shards(std::max(state.sharding().ranks, layout.parts()));
    std::int64_t at = stored.matrix_offset / size_of(DType::float32);
    for (const std::int64_t end = at + stored.matrix.elements(); at < end;) {
      const auto end_of = [](const RankShard& shard) { return shard.bytes.end / size_of(DType::float32); };
      const RankShard& shard = *std::ranges::upper_bound(shards, at, {}, end_of);
      const std::int64_t count = std::min({end - at, end_of(shard) - at, kBatchValues});
      const Tensor values = Tensor::dense(exact.data(), DType::float32, 1, count);
      if (world.rank() == shard.rank) state.fetch(StateKind::masters, unit, at, std::span(exact).first(count));
      world.pass_to_leader({values.data, static_cast<std::size_t>(values.bytes())}, shard.rank);
      at += count;
      try {
        if (writer && !failure) writer->append(std::span(exact).first(count));
      } catch (const std::runtime_error&) {
        failure = std::current_exception();
      }
    }
    world.on_leader([&] {
      if (failure) std::rethrow_exception(failure);
    });
  }
  world.on_leader([&] { writer->finish(); });
}

}  // namespace dpo
