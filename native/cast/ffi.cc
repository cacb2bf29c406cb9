#include "native/cast/cast.h"
#include "native/common/registry.h"

namespace te_praxis {
namespace {

CastArgs Decode(Call& call) {
  CastArgs a{};
  a.dtype = call.FloatType("x");
  a.x = call.Required("x", ".", a.dtype);
  a.cast = call.OptionalCast(a.dtype);
  a.y = call.Required("y", ".", a.cast.dtype);
  a.groups = call.groups();
  a.size = call.size('.');
  return a;
}

TE_PRAXIS_REGISTER(cast, CastToFloat8, Decode);

}  // namespace
}  // namespace te_praxis
