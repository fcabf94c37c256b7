#include "src/model/token_exchange.hpp"

#include <algorithm>

namespace dpo {
namespace {

constexpr std::int64_t kTokenStep = 64;  // so that every run is whole blocks of a collective

Tensor as_int32(Tensor cells) {
  cells.type = DType::int32;
  return cells;
}

/// A row for each choice, from one for each token.
Tensor by_choice(const Tensor& by_token, std::int64_t top_k) {
  return Tensor::dense(by_token.data, by_token.type, by_token.rows * top_k, by_token.columns / top_k);
}

}  // namespace

std::int64_t tokens_in_round(std::int64_t chunk_tokens, int members, bool is_gpu) {
  // A round needs the scratch memory of a chunk of all its tokens, and with fewer the experts' matmuls are too small.
  const std::int64_t of_all = std::max<std::int64_t>(chunk_tokens, is_gpu ? 16896 : 256);
  return round_up(std::min(chunk_tokens, ceil_div(of_all, members)), kTokenStep);
}

ExchangeBuffers::ExchangeBuffers(Arena& arena, const DecoderShape& shape, std::int64_t hidden_size, std::int64_t top_k,
                                 int members) {
  const std::int64_t tokens = members * tokens_in_round(shape.chunk.tokens, members, shape.target.capability > 0);
  const auto take = [&](DType type, std::int64_t columns) {
    return arena.take(Part::scratch, Memory::device, type, tokens, columns);
  };
  inputs = take(shape.type, hidden_size);
  outputs = take(shape.type, hidden_size);
  routes = take(DType::float32, 2 * top_k);
  choices = take(DType::int32, top_k);
  weights = take(DType::float32, top_k);
  d_weights_sent = take(DType::float32, shape.has_backward ? top_k * kRowParts : 0);
  d_weights_received = take(DType::float32, d_weights_sent.columns);
}

std::vector<TokenExchange> TokenExchange::rounds(Backend& backend, const ExchangeBuffers& buffers, const Stack& experts,
                                                 const Chunk& chunk) {
  const std::int64_t most = buffers.inputs.rows / experts.ranks;
  std::vector<TokenExchange> all;
  for (std::int64_t first = 0; first < chunk.most_tokens; first += all.back().tokens_) {
    const std::int64_t left = chunk.most_tokens - first;
    all.push_back({backend, buffers, experts, *chunk.expert_peers, first,
                   round_up(ceil_div(left, ceil_div(left, most)), kTokenStep)});
  }
  return all;
}

Tensor TokenExchange::part_of(const Tensor& own) const {
  const std::int64_t first = std::min(first_, own.rows);
  return own.row_range(first, std::min(tokens_, own.rows - first));
}

Routing TokenExchange::gather_routing(const Routing& own) const {
  const std::int64_t top_k = own.spec.top_k;
  const auto routing_in = [&](const Tensor& routes) {
    return Routing{own.spec, {}, as_int32(routes.column_range(0, top_k)), routes.column_range(top_k, top_k)};
  };
  ExpertKernels& kernels = backend_.experts();
  kernels.keep_choices(routing_in(own_run(buffers_.routes)), {own.spec, {}, part_of(own.choices), part_of(own.weights)},
                       0, experts_.experts);
  peers_.all_gather(of_all(buffers_.routes));
  const Routing kept{own.spec, {}, of_all(buffers_.choices), of_all(buffers_.weights)};
  kernels.keep_choices(kept, routing_in(of_all(buffers_.routes)), experts_.first_of(peers_.member()),
                       experts_.first_of(peers_.member() + 1));
  return kept;
}

Tensor TokenExchange::gather(const Tensor& buffer, const Tensor& own) const {
  const Tensor part = part_of(own);
  backend_.scale_add(own_run(buffer).top(part.rows), 1, part, {});  // the rows after them have no choices
  peers_.all_gather(of_all(buffer));
  return of_all(buffer);
}

// Rather than a reduce-scatter, whose order of sums, and so its rounding, depends on the rank that a token is on.
void TokenExchange::return_sums(const Tensor& own, const Tensor& sorted, const ExpertRows& rows,
                                const Tensor& own_addend) const {
  const Tensor sent = of_all(buffers_.outputs), received = of_all(buffers_.inputs);
  backend_.experts().combine(sent, sorted, rows, {});
  peers_.all_to_all(received, sent);
  backend_.experts().add_runs(part_of(own), received, tokens_, part_of(own_addend));
}

void TokenExchange::return_d_weights(const Tensor& own, const ExpertRows& own_rows, const Tensor& d_weights,
                                     const ExpertRows& rows) const {
  const std::int64_t top_k = rows.places.columns;
  const Tensor sent = of_all(buffers_.d_weights_sent), received = of_all(buffers_.d_weights_received);
  backend_.gather_rows(by_choice(sent, top_k), d_weights, by_choice(rows.places, top_k));
  peers_.all_to_all(received, sent);
  const Tensor places = part_of(own_rows.places), sums = sent.top(places.rows);
  backend_.experts().add_runs(sums, received, tokens_, {});
  backend_.place_rows(own, by_choice(sums, top_k), by_choice(places, top_k));
}

}  // namespace dpo
