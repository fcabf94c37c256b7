#include "io/chat/loop.hpp"

#include <limits>

#include "io/chat/builtins.hpp"
#include "io/chat/template_error.hpp"

namespace dpo::jinja {

Loop::Loop(Workspace& space, Values candidates, bool is_filtered) : space_(space), accepted_(&space) {
  (is_filtered ? unjudged_ : items_) = candidates;
}

bool Loop::reaches(size_t count) {
  while (items_.size() < count && !unjudged_.empty()) {
    const Value candidate = unjudged_.front();
    unjudged_ = unjudged_.subspan(1);
    if (accepts(candidate)) accepted_.push_back(candidate);
    items_ = accepted_;
  }
  return items_.size() >= count;
}

size_t Loop::size() {
  reaches(std::numeric_limits<size_t>::max());
  return items_.size();
}

bool Loop::advance() {
  if (!reaches(turns_ + 1)) return false;
  ++turns_;
  return true;
}

Value Loop::attribute(std::string_view name) {
  if (name == "index0") return Value::integer(turns_ - 1);
  if (name == "index") return Value::integer(turns_);
  if (name == "first") return Value(turns_ == 1);
  if (name == "last") return Value(!reaches(turns_ + 1));
  if (name == "length") return Value::integer(size());
  if (name == "revindex0") return Value::integer(size() - turns_);
  if (name == "revindex") return Value::integer(size() - turns_ + 1);
  if (name == "previtem" && turns_ > 1) return items_[turns_ - 2];
  if (name == "nextitem" && reaches(turns_ + 1)) return items_[turns_];
  if (name == "depth0") return Value::integer(0);
  if (name == "depth") return Value::integer(1);
  if (name == "cycle") return bind_function(space_, cycle, Value(static_cast<Object*>(this)));
  if (name == "changed") return bind_function(space_, changed, Value(static_cast<Object*>(this)));
  return Value(Undefined{name});
}

Value Loop::cycle(const Call& call) {
  if (call.positional.empty()) fail("loop.cycle() is given nothing to cycle through");
  const auto& loop = dynamic_cast<const Loop&>(*call.subject.get<Object*>());
  return call.positional[(loop.turns_ - 1) % call.positional.size()];
}

Value Loop::changed(const Call& call) {
  auto& loop = dynamic_cast<Loop&>(*call.subject.get<Object*>());
  const Value seen = make_sequence(call.space, Sequence::Kind::kTuple, call.positional);
  return Value(!equal(call.space, std::exchange(loop.last_seen_, seen), seen));
}

}  // namespace dpo::jinja
