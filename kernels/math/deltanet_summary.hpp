#pragma once

// The delta rule is affine in the state that it starts from: after = transition x before + what it makes of zeros.

#include "kernels/deltanet.hpp"
#include "kernels/math/numbers.hpp"

namespace dpo::math {

/// Where a back end's delta rule has the elements of its heads' states, which are [key_size, value_size].
struct StateOrder {
  struct Element {
    int head, row, column;
  };

  explicit StateOrder(const DeltaNetShape& shape)
      : rows(static_cast<int>(shape.spec.key_size)),
        columns(static_cast<int>(shape.spec.value_size)),
        row_step(shape.is_chunked() ? 1 : columns),
        column_step(shape.is_chunked() ? rows : 1),
        floats(static_cast<int>(shape.spec.state_floats())) {}

  [[nodiscard]] DPO_HOST_DEVICE int place(const Element& element) const {
    return element.head * rows * columns + element.row * row_step + element.column * column_step;
  }
  /// A transition is [key_size, key_size], and lies in as many states as its columns fill.
  [[nodiscard]] DPO_HOST_DEVICE int place_in_transitions(const Element& element) const {
    return element.column / columns * floats + place({element.head, element.row, element.column % columns});
  }
  [[nodiscard]] DPO_HOST_DEVICE Element element_at(std::int64_t index) const {
    const auto at = static_cast<int>(index);
    return {at % floats / (rows * columns), at / row_step % rows, at / floats * columns + at / column_step % columns};
  }

  int rows, columns, row_step, column_step, floats;
};

/// The identity's columns from `first_column` on. With values of zero, the rule makes the transition's of them.
struct ProbeTransition {
  StateOrder order;
  float* state;
  int first_column;

  DPO_HOST_DEVICE void operator()(std::int64_t index) const {
    const StateOrder::Element element = order.element_at(index);
    state[index] = element.row == first_column + element.column ? 1 : 0;
  }
};

template <typename T>
struct ZeroValues {
  T* values;

  DPO_HOST_DEVICE void operator()(std::int64_t index) const { narrow(values[index], 0.0F); }
};

struct TransposeTransitions {
  StateOrder order;
  float* transitions;

  DPO_HOST_DEVICE void operator()(std::int64_t index) const {
    const StateOrder::Element element = order.element_at(index);
    if (element.column >= element.row) return;
    float& mirrored = transitions[order.place_in_transitions({element.head, element.column, element.row})];
    const float own = transitions[index];
    transitions[index] = mirrored;
    mirrored = own;
  }
};

/// after += transition x before.
struct ApplyTransitions {
  StateOrder order;
  float* after;
  const float *transitions, *before;

  DPO_HOST_DEVICE void operator()(std::int64_t index) const {
    const StateOrder::Element element = order.element_at(index);
    const float* column = before + order.place({element.head, 0, element.column});
    float sum = 0;
    for (int first = 0; first < order.rows; first += order.columns) {
      const float* row = transitions + order.place_in_transitions({element.head, element.row, first});
      const int count = order.rows - first < order.columns ? order.rows - first : order.columns;
      for (std::int64_t i = 0; i < count; ++i) sum += row[i * order.column_step] * column[(first + i) * order.row_step];
    }
    after[index] += sum;
  }
};

}  // namespace dpo::math
