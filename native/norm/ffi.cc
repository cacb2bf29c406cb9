#include "native/common/registry.h"
#include "native/norm/norm.h"

namespace te_praxis {
namespace {

NormArgs Inputs(Call& call) {
  NormArgs a{};
  a.dtype = call.FloatType("x");
  a.x = call.Required("x", ".h", a.dtype);
  a.gamma = call.OptionalFloats("gamma", "h");
  a.groups = call.groups();
  a.rows = call.size('.');
  a.width = call.size('h');
  a.centre = call.option("centre");
  a.epsilon = call.option("epsilon");
  call.Check(a.width < 1 << 30, "rows must be narrower than 2^30");
  return a;
}

NormArgs Forward(Call& call) {
  NormArgs a = Inputs(call);
  a.beta = call.OptionalFloats("beta", "h");
  a.cast = call.OptionalCast(a.dtype);
  a.y = call.Required("y", ".h", a.cast.dtype);
  return a;
}

NormArgs Backward(Call& call) {
  NormArgs a = Inputs(call);
  a.dy = call.Required("dy", ".h", a.dtype);
  a.dx = call.Required("dx", ".h", a.dtype);
  a.dgamma = call.OptionalFloats("dgamma", "h");
  a.dbeta = call.OptionalFloats("dbeta", "h");
  a.scratch = call.scratch();
  return a;
}

TE_PRAXIS_REGISTER(norm_forward, NormForward, Forward);
TE_PRAXIS_REGISTER(norm_cast, NormForward, Forward);
TE_PRAXIS_REGISTER(norm_backward, NormBackward, Backward);

}  // namespace
}  // namespace te_praxis
