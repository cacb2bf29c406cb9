#include "native/common/registry.h"
#include "native/softmax/softmax.h"

namespace te_praxis {
namespace {

SoftmaxArgs Probabilities(Call& call) {
  SoftmaxArgs a{};
  a.dtype = call.FloatType("y");
  a.y = call.Required("y", "bnts", a.dtype);
  a.group_size = call.size('b');
  a.examples = call.groups() * a.group_size;
  a.heads = call.size('n');
  a.rows = call.size('t');
  a.width = call.size('s');
  a.scale = call.option("scale");
  call.Check(a.width < 1 << 30, "rows must be narrower than 2^30");
  return a;
}

SoftmaxArgs Forward(Call& call) {
  SoftmaxArgs a = Probabilities(call);
  a.x = call.Required("x", "bnts", a.dtype);
  a.mask = call.OptionalBroadcast<const uint8_t>("mask", "BNTs", DType::kBool);
  a.last_column = static_cast<int32_t*>(call.Optional("last_column", "t", DType::kInt32));
  return a;
}

SoftmaxArgs Backward(Call& call) {
  SoftmaxArgs a = Probabilities(call);
  a.dy = call.Required("dy", "bnts", a.dtype);
  a.dx = call.Required("dx", "bnts", a.dtype);
  return a;
}

TE_PRAXIS_REGISTER(softmax_forward, SoftmaxForward, Forward);
TE_PRAXIS_REGISTER(softmax_backward, SoftmaxBackward, Backward);

}  // namespace
}  // namespace te_praxis
