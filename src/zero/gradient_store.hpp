#pragma once

#include <array>
#include <functional>
#include <vector>

#include "kernels/arena.hpp"
#include "src/model/wave.hpp"
#include "src/model/weights.hpp"
#include "src/zero/rank_context.hpp"
#include "src/zero/unit_layout.hpp"

namespace dpo {

/// Whole gradients add up on the device and are reduced once a step. Any others are reduced once a wave, and only
/// this rank's shard is kept.
struct GradientPlacement {
  int owners = 1;  ///< ranks that share out the update: all of `among`, or 1 under ZeRO-0
  Sharding among;  ///< whose gradients add up
  bool is_whole = true;
  bool is_on_host = false;

  /// That of one unit. A part that only one rank keeps has had all its tokens there, and is whole as it is.
  [[nodiscard]] GradientPlacement of(const UnitLayout& unit) const {
    const Sharding own = among.of_part(unit.parts());
    return {std::min(owners, own.ranks), own, is_whole || (own.ranks == 1 && !is_on_host), is_on_host};
  }
};

struct GradientBuffers {
  /// `floats` is the float32 layout of what is trained.
  GradientBuffers(Arena& arena, const ModelLayout& floats, const GradientPlacement& where);

  const ModelLayout& layout;
  GradientPlacement placement;
  std::vector<Tensor> sums;                  ///< by unit
  std::vector<std::array<Tensor, 2>> slots;  ///< by lane: for the unit being computed and the one being reduced
  Tensor squares;                            ///< a double for each unit
};

/// The elements of a unit that one rank updates.
inline std::int64_t owned_elements(const UnitLayout& floats, int owners) {
  return floats.shard_bytes(owners) / size_of(DType::float32);
}

class GradientStore final : public Gradients {
 public:
  GradientStore(const RankContext& context, GradientBuffers buffers);

  /// Called for each unit once the work that makes its sums whole is queued on Stream::outbound, with the wave's
  /// tokens.
  using Listener = std::function<void(int unit, std::int64_t tokens)>;
  void on_whole(Listener listener) { on_whole_ = std::move(listener); }

  void begin_wave(const Wave& wave, bool is_last);
  UnitTensors open(int unit) override;
  void close(int unit, bool is_complete) override;

  /// Waits for the step's last wave. Each unit's sum of squares, over all ranks. Collective.
  std::vector<double> finish();
  /// What this rank updates from.
  [[nodiscard]] Tensor shard(int unit) const;
  [[nodiscard]] bool is_on_host() const { return buffers_.placement.is_on_host; }

 private:
  struct Lane {
    std::array<Event, 2> emptied;
    int in_use = 0;
  };

  [[nodiscard]] int lane_of(int unit) const { return buffers_.layout.units[unit].lane; }
  [[nodiscard]] GradientPlacement placement(int unit) const {
    return buffers_.placement.of(buffers_.layout.units[unit]);
  }
  [[nodiscard]] Delay travel_delay() const {
    return buffers_.placement.among.ranks > 1 ? Delay::collectives : Delay::copies;
  }
  [[nodiscard]] Tensor whole(int unit) const;
  [[nodiscard]] Tensor own_part(int unit, const Tensor& all) const;
  void reduce(int unit);

  RankContext context_;
  GradientBuffers buffers_;
  std::vector<bool> is_started_;
  bool is_last_wave_ = false;
  std::int64_t tokens_ = 0;
  Listener on_whole_;
  Event computed_;
  std::vector<Lane> lanes_;
};

}  // namespace dpo
