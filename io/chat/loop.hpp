#pragma once

#include <memory_resource>
#include <vector>

#include "io/chat/value.hpp"

namespace dpo::jinja {

/// The variable `loop`. A loop's `if` runs only as far ahead as is asked for, since the body may change its answer.
class Loop : public Object {
 public:
  Loop(Workspace& space, Values candidates, bool is_filtered);

  /// Moves to the next item; false at the end.
  bool advance();
  [[nodiscard]] Value item() const { return items_[turns_ - 1]; }

  [[nodiscard]] std::string_view description() const override { return "a loop"; }
  Value attribute(std::string_view name) override;

 private:
  virtual bool accepts(const Value& candidate) = 0;
  /// Whether there are `count` items or more.
  bool reaches(size_t count);
  size_t size();
  static Value cycle(const Call& call);
  static Value changed(const Call& call);

  Workspace& space_;
  Values items_;
  Values unjudged_;
  std::pmr::vector<Value> accepted_;
  size_t turns_ = 0;
  Value last_seen_;
};

}  // namespace dpo::jinja
