#include "src/load/loader.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "kernels/errors.hpp"
#include "src/load/float_tensors.hpp"

namespace dpo {
namespace {

constexpr std::int64_t kBatchValues = std::int64_t{1} << 22;
constexpr std::int64_t kStageBytes = std::int64_t{16} << 20;
constexpr std::int64_t kAlignment = 256;

std::int64_t batch_rows(const Tensor& matrix) {
  return std::clamp<std::int64_t>(kBatchValues / matrix.stride, 1, matrix.rows);
}

/// Whether the host makes its values: by merging an adapter into them, or from FP8 or MXFP4.
bool is_computed(const WeightSource& source, const Piece& piece) {
  return source.merges_into(piece) || is_native(source.format_of(piece));
}

DType type_of(const WeightSource& source, const Piece& piece) {
  if (is_computed(source, piece)) return DType::float32;
  return source.files ? source.files->find(piece.name)->type : source.widest_type;
}

RandomFill random_fill(const WeightSource& source, const Parameter& parameter, const Piece& piece, std::int64_t first) {
  RandomFill fill{source.seed_of(piece), first};
  switch (parameter.start) {
    case Start::normal: fill.is_normal = true, fill.spread = source.normal_spread; break;
    case Start::wide: fill.is_normal = true, fill.spread = 8; break;  // far above what a layer adds
    case Start::uniform: fill.spread = 1 / std::sqrt(static_cast<float>(parameter.columns)); break;  // PEFT's A
    case Start::ones: fill.center = 1; break;
    case Start::zeros: break;
  }
  return fill;
}

/// Hands out consecutive vectors of a byte buffer.
class Carver {
 public:
  explicit Carver(const Tensor& bytes) : bytes_(bytes) {}

  Tensor next(DType type, std::int64_t count) {
    const Tensor vector = Tensor::dense(bytes_.data + used_, type, count);
    used_ += round_up(vector.bytes(), kAlignment);
    if (used_ > bytes_.rows) throw std::logic_error("loading needs more scratch memory than was planned");
    return vector;
  }

 private:
  Tensor bytes_;
  std::int64_t used_ = 0;
};

}  // namespace

/// Records [first, end) of one piece, and the shard that they touch.
struct Loader::Span {
  const StoredParameter& stored;
  const Piece& piece;
  const StoredPiece& place;
  std::int64_t first, end;
  Tensor shard;
  std::int64_t shard_offset;

  [[nodiscard]] std::int64_t first_value() const { return first * place.record_values; }
  [[nodiscard]] std::int64_t values() const {
    return first == end ? 0 : std::min(end * place.record_values, piece.rows * stored.matrix.columns) - first_value();
  }
  [[nodiscard]] std::int64_t offset() const { return place.offset + first * place.record_bytes; }
  [[nodiscard]] std::int64_t bytes() const { return (end - first) * place.record_bytes; }
  [[nodiscard]] Span part(std::int64_t from, std::int64_t most) const {
    return {stored, piece, place, from, std::min(end, from + most), shard, shard_offset};
  }
};

std::int64_t Loader::scratch_bytes(const ModelLayout& layout, Sharding sharding, DType source_type) {
  std::int64_t most = 0;
  for (const UnitLayout& unit : layout.units) {
    // All of a shard's values wait together for the means of double quantization, which span ranks.
    std::int64_t whole = 0, slack = 0, largest = 0;
    double growth = 0;
    for (const StoredParameter& stored : unit.parameters) {
      // The plan asks this of every layout, so the thousands of equal pieces of experts are counted at once.
      const std::int64_t alike = stored.parameter.role == Role::experts ? std::ssize(stored.pieces) : 1;
      for (std::size_t index = 0; index < stored.pieces.size(); index += alike) {
        const StoredPiece& piece = stored.pieces[index];
        if (is_native(stored.parameter.pieces[index].format)) continue;  // read as it is stored
        if (stored.parameter.pieces[index].format == Format::dense) {
          most = std::max(
              most, 2 * (batch_rows(stored.matrix) * stored.matrix.stride * size_of(DType::float32) + kAlignment));
          continue;
        }
        const std::int64_t raw =
            piece.record_values * size_of(source_type) + (piece.record_values / kBlockValues + 1) * 4;
        whole += alike * piece.records * raw;
        slack += alike * (2 * (raw + piece.record_bytes) + 4 * kAlignment);
        largest = std::max(largest, piece.bytes());
        growth = std::max(growth, static_cast<double>(raw) / static_cast<double>(piece.record_bytes));
      }
    }
    const std::int64_t shard = unit.shard_bytes(sharding.of_part(unit.parts()).ranks);
    const auto in_shard = static_cast<std::int64_t>(growth * static_cast<double>(shard));
    most = std::max(most, std::min(whole, in_shard) + std::min(largest, shard) + slack);
  }
  return most;
}

std::int64_t Loader::stage_bytes(const ModelLayout& layout) {
  return std::min(kStageBytes, 2 * std::ranges::max_element(layout.units, {}, &UnitLayout::bytes)->bytes);
}

void Loader::load(const UnitLayout& unit, const WeightSource& source, Group group, const Tensor& shard) const {
  const int rank = context_.world.rank();
  const ByteRange own = unit.shard_of(rank, rank_in(group, context_.world), shard.bytes());
  const std::int64_t begin = own.begin;
  std::vector<Span> to_quantize;
  for (const StoredParameter& stored : unit.parameters) {
    for (std::size_t index = 0; index < stored.pieces.size(); ++index) {
      const StoredPiece& place = stored.pieces[index];
      const std::int64_t from = std::clamp<std::int64_t>(begin - place.offset, 0, place.bytes());
      const std::int64_t to = std::clamp<std::int64_t>(begin + own.size() - place.offset, 0, place.bytes());
      const Span span{stored,
                      stored.parameter.pieces[index],
                      place,
                      from / place.record_bytes,
                      ceil_div(to, place.record_bytes),
                      shard.as_bytes(),
                      begin};
      if (span.piece.format == Format::dense) {
        load_dense(span, source);
      } else if (is_native(span.piece.format) || source.format_of(span.piece) == span.piece.format) {
        load_records(span, source);
      } else {
        to_quantize.push_back(span);
      }
    }
  }
  const std::int64_t end_of_part_before = rank % unit.parts() > 0 ? unit.part_of(rank - 1).end : 0;
  if (!to_quantize.empty()) quantize(to_quantize, std::max(begin, end_of_part_before), source);
  context_.world.together([&] { context_.backend.synchronize(Stream::compute); });  // where a stop signal is heeded
}

void Loader::fetch(const Span& span, const WeightSource& source, const Tensor& values) const {
  Backend& backend = context_.backend;
  if (source.floats) {
    std::vector<float> read(values.rows);
    source.floats->read(span.piece.name, span.first_value(), read);
    backend.copy(values, Tensor::dense(read.data(), DType::float32, values.rows), Stream::compute);
    return backend.synchronize(Stream::compute);
  }
  if (!source.files)
    return backend.fill(values, random_fill(source, span.stored.parameter, span.piece, span.first_value()));
  if (is_computed(source, span.piece)) return fetch_computed(span, source, values);
  for (std::int64_t done = 0; done < values.bytes(); done += stage_.rows) {
    const Tensor part = stage_.top(std::min(stage_.rows, values.bytes() - done));
    backend.synchronize(Stream::compute);  // the stage's last content has left
    source.files->read(span.piece.name, span.first_value() * size_of(values.type) + done,
                       {part.data, static_cast<std::size_t>(part.rows)});
    backend.copy(values.as_bytes().row_range(done, part.rows), part, Stream::compute);
  }
}

void Loader::fetch_computed(const Span& span, const WeightSource& source, const Tensor& values) const {
  if (values.rows == 0) return;
  Backend& host = context_.host;
  const FloatTensors adapter = source.merged_files ? weights_of(*source.merged_files, host) : FloatTensors{};
  const std::int64_t columns = span.stored.parameter.columns;
  std::vector<float> room(kMergedRows * columns);
  const std::int64_t begin = span.first_value(), end = begin + values.rows;
  for (std::int64_t row = begin / columns / kMergedRows * kMergedRows; row * columns < end; row += kMergedRows) {
    const std::int64_t rows = std::min(kMergedRows, span.piece.rows - row);
    const Tensor block = Tensor::dense(room.data(), DType::float32, rows, columns);
    source.read_rows(host, span.stored.parameter, span.piece, row, block);
    if (source.merges_into(span.piece))
      merge_lora(host, block, span.piece.first_row + row, target_of(span.stored.parameter, span.piece), adapter,
                 source.merged_settings);
    const std::int64_t from = std::max(begin, row * columns);
    const std::int64_t count = std::min(end, (row + rows) * columns) - from;
    context_.backend.copy(values.row_range(from - begin, count),
                          Tensor::dense(&room[from - row * columns], DType::float32, count), Stream::compute);
    context_.backend.synchronize(Stream::compute);
  }
}

void Loader::deliver(const Span& span, const Tensor& records) const {
  const std::int64_t from = std::max(span.offset(), span.shard_offset);
  const std::int64_t count = std::min(span.offset() + span.bytes(), span.shard_offset + span.shard.rows) - from;
  context_.backend.copy(span.shard.row_range(from - span.shard_offset, count),
                        records.as_bytes().row_range(from - span.offset(), count), Stream::compute);
}

void Loader::load_dense(const Span& span, const WeightSource& source) const {
  if (const std::int64_t before = span.piece.rows_before; before > 0) {  // the source knows only the whole tensor
    Piece whole = span.piece;
    whole.rows += std::exchange(whole.rows_before, 0);
    StoredPiece place = span.place;
    place.offset -= before * place.record_bytes;
    return load_dense(
        {span.stored, whole, place, span.first + before, span.end + before, span.shard, span.shard_offset}, source);
  }
  if (const auto copy = source.originals.find(span.piece.name); copy != source.originals.end()) {
    const Piece original{copy->second.name, span.piece.rows};
    return load_dense({span.stored, original, span.place, span.first, span.end, span.shard, span.shard_offset},
                      *copy->second.source);
  }
  const Tensor& matrix = span.stored.matrix;
  for (std::int64_t first = span.first; first < span.end; first += batch_rows(matrix)) {
    const Span batch = span.part(first, batch_rows(matrix));
    const std::int64_t rows = batch.end - batch.first;
    Carver scratch(scratch_);
    const Tensor values = scratch.next(type_of(source, span.piece), batch.values());
    const Tensor converted{scratch.next(matrix.type, rows * matrix.stride).data, matrix.type, rows, matrix.columns,
                           matrix.stride};
    fetch(batch, source, values);
    context_.backend.convert(converted, Tensor::dense(values.data, values.type, rows, matrix.columns));
    deliver(batch, converted);
  }
}

void Loader::load_records(const Span& span, const WeightSource& source) const {
  const std::int64_t most = stage_.rows / span.place.record_bytes;
  for (std::int64_t first = span.first; first < span.end; first += most) {
    const Span batch = span.part(first, most);
    context_.backend.synchronize(Stream::compute);
    source.read_records(context_.host, span.stored.parameter, span.piece, first,
                        {stage_.data, static_cast<std::size_t>(batch.bytes())});
    deliver(batch, stage_);
  }
}

/// Rounding would turn a NaN into a number, and the run would train on that.
void Loader::require_finite(const std::vector<Span>& spans, const std::vector<Tensor>& maxima,
                            const WeightSource& source, const Tensor& device_sums) const {
  Backend& backend = context_.backend;
  std::vector<double> sums(spans.size());
  for (std::size_t index = 0; index < spans.size(); ++index)
    backend.sum_squares(device_sums.row<double>() + index, maxima[index]);
  backend.copy(Tensor::dense(sums.data(), DType::uint8, device_sums.bytes()), device_sums, Stream::compute);
  backend.synchronize(Stream::compute);
  for (std::size_t index = 0; index < spans.size(); ++index) {
    if (std::isfinite(sums[index])) continue;
    const std::string& name = spans[index].piece.name;
    throw InputError(
        fmt::format("{}: tensor '{}' has values that are not finite, so it cannot be quantized. Use an "
                    "undamaged copy of the weights.",
                    source.files.value().file_of(name).string(), name));
  }
}

void Loader::quantize(const std::vector<Span>& spans, std::int64_t first_own, const WeightSource& source) const {
  Backend& backend = context_.backend;
  const Format format = spans.front().piece.format;
  Carver scratch(scratch_);
  std::vector<Tensor> values, maxima;
  std::vector<double> totals;  // for each span, the sum of its block maxima and their count
  for (const Span& span : spans) {
    const std::int64_t block_values = record_shape(format, span.stored.matrix.columns).block_values;
    values.push_back(scratch.next(type_of(source, span.piece), span.values()));
    maxima.push_back(scratch.next(DType::float32, ceil_div(span.values(), block_values)));
    fetch(span, source, values.back());
    backend.block_maxima(maxima.back(), values.back(), block_values);
    if (!is_nested(format)) continue;
    // A record that two shards share is counted by the first.
    const std::int64_t shared = ceil_div(std::max<std::int64_t>(0, first_own - span.offset()), span.place.record_bytes);
    const std::int64_t skipped = std::min(maxima.back().rows, shared * kRecordBlocks);
    std::vector<float> counted(maxima.back().rows - skipped);
    backend.copy(Tensor::dense(counted.data(), DType::float32, std::ssize(counted)),
                 maxima.back().row_range(skipped, std::ssize(counted)), Stream::compute);
    backend.synchronize(Stream::compute);
    totals.insert(totals.end(),
                  {std::accumulate(counted.begin(), counted.end(), 0.0), static_cast<double>(counted.size())});
  }
  context_.world.together(
      [&] { require_finite(spans, maxima, source, scratch.next(DType::uint8, std::ssize(spans) * sizeof(double))); });
  if (is_nested(format)) context_.world.sum(totals);
  for (std::size_t index = 0; index < spans.size(); ++index) {
    const Span& span = spans[index];
    if (span.first == span.end) continue;
    const Tensor records = Carver(scratch).next(DType::uint8, span.bytes());
    const double mean = is_nested(format) ? totals[2 * index] / totals[2 * index + 1] : 0;
    backend.quantize(records, format, span.stored.matrix.columns, values[index], maxima[index],
                     static_cast<float>(mean));
    deliver(span, records);
  }
}

}  // namespace dpo
