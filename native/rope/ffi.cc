#include "native/common/registry.h"
#include "native/rope/rope.h"

namespace te_praxis {
namespace {

RopeArgs Decode(Call& call) {
  RopeArgs a{};
  a.dtype = call.FloatType("x");
  a.x = call.Required("x", ".nh", a.dtype);
  a.cos = static_cast<float*>(call.Required("cos", ".p", DType::kFloat32));
  a.sin = static_cast<float*>(call.Required("sin", ".p", DType::kFloat32));
  a.y = call.Required("y", ".nh", a.dtype);
  a.tokens = call.groups() * call.size('.');
  a.heads = call.size('n');
  a.pairs = call.size('p');
  a.interleaved = call.option("interleaved");
  a.direction = call.option("inverse") ? -1 : 1;
  call.Check(call.size('h') == 2 * a.pairs, "x must have two features for each angle");
  call.Check(a.heads * a.pairs < 1 << 29, "a token must have fewer than 2^30 features");
  return a;
}

TE_PRAXIS_REGISTER(rope, Rope, Decode);

}  // namespace
}  // namespace te_praxis
