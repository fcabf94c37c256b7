#pragma once

#include <vector>

#include "kernels/arena.hpp"
#include "kernels/backend.hpp"
#include "kernels/experts.hpp"
#include "src/model/decoder_shape.hpp"
#include "src/model/module.hpp"

namespace dpo {

/// All that a block knows of the ranks that share out its experts, which are its members. They make the same calls in
/// the same order, on the compute stream. A tensor has an equal run of rows for each member.
class ExpertPeers {
 public:
  virtual ~ExpertPeers() = default;

  [[nodiscard]] virtual int member() const = 0;
  /// In place: each member has its own run, and gets the others.
  virtual void all_gather(const Tensor& whole) = 0;
  /// Member i's j-th run of `from` becomes member j's i-th run of `to`.
  virtual void all_to_all(const Tensor& to, const Tensor& from) = 0;
};

/// The most tokens that each of so many `members` sends in one round, of chunks of `chunk_tokens`.
std::int64_t tokens_in_round(std::int64_t chunk_tokens, int members, bool is_gpu);

/// For the tokens of all members in one round.
struct ExchangeBuffers {
  ExchangeBuffers() = default;
  ExchangeBuffers(Arena& arena, const DecoderShape& shape, std::int64_t hidden_size, std::int64_t top_k, int members);

  Tensor inputs, outputs;                     ///< [tokens, hidden_size]
  Tensor routes;                              ///< [tokens, 2 x top_k]: int32 choices, then float32 weights
  Tensor choices, weights;                    ///< [tokens, top_k]
  Tensor d_weights_sent, d_weights_received;  ///< float32 [tokens, top_k x kRowParts]
};

/// One round of expert parallelism. Every member sends the same number of its tokens to all others, runs its own
/// experts on those that chose them, and returns each token's sum. No size depends on the routing, so the host need not
/// know it, and there is room even if all tokens choose one member.
class TokenExchange {
 public:
  /// Those that `chunk` takes. All members get as many, whatever their own chunks hold.
  static std::vector<TokenExchange> rounds(Backend& backend, const ExchangeBuffers& buffers, const Stack& experts,
                                           const Chunk& chunk);

  // Arguments named `own` have all the chunk's rows, of which a round takes its part.

  /// The choices and weights of all members' tokens. A choice of another member's expert is none.
  [[nodiscard]] Routing gather_routing(const Routing& own) const;
  [[nodiscard]] Tensor gather_inputs(const Tensor& own) const { return gather(buffers_.inputs, own); }
  [[nodiscard]] Tensor gather_gradients(const Tensor& own) const { return gather(buffers_.outputs, own); }
  /// own = the sum of each token's rows of `sorted` on all members + own_addend (optional). It overwrites what was
  /// gathered.
  void return_sums(const Tensor& own, const Tensor& sorted, const ExpertRows& rows, const Tensor& own_addend) const;
  /// Moves the weights' gradients from `rows` to `own_rows`.
  void return_d_weights(const Tensor& own, const ExpertRows& own_rows, const Tensor& d_weights,
                        const ExpertRows& rows) const;

 private:
  TokenExchange(Backend& backend, const ExchangeBuffers& buffers, const Stack& experts, ExpertPeers& peers,
                std::int64_t first, std::int64_t tokens)
      : backend_(backend), buffers_(buffers), experts_(experts), peers_(peers), first_(first), tokens_(tokens) {}

  [[nodiscard]] Tensor part_of(const Tensor& own) const;
  [[nodiscard]] Tensor of_all(const Tensor& buffer) const { return buffer.top(tokens_ * experts_.ranks); }
  [[nodiscard]] Tensor own_run(const Tensor& buffer) const {
    return buffer.row_range(tokens_ * peers_.member(), tokens_);
  }
  [[nodiscard]] Tensor gather(const Tensor& buffer, const Tensor& own) const;

  Backend& backend_;
  const ExchangeBuffers& buffers_;
  Stack experts_;
  ExpertPeers& peers_;
  std::int64_t first_, tokens_;  ///< of each member's chunk, which may end before them
};

}  // namespace dpo
