#include "native/common/registry.h"
#include "native/gather/gather.h"

namespace te_praxis {
namespace {

GatherArgs Inputs(Call& call) {
  GatherArgs a{};
  a.dtype = call.FloatType("x");
  a.x = call.Required("x", "sh", a.dtype);
  a.index = static_cast<int32_t*>(call.Required("index", "tk", DType::kInt32));
  a.groups = call.groups();
  a.sources = call.size('s');
  a.targets = call.size('t');
  a.choices = call.size('k');
  a.width = call.size('h');
  call.Check(a.width < 1 << 30, "rows must be narrower than 2^30");
  return a;
}

GatherArgs Rows(Call& call) {
  GatherArgs a = Inputs(call);
  a.weights = call.OptionalFloats("weights", "tk");
  a.y = call.Required("y", "th", a.dtype);
  return a;
}

GatherArgs Dots(Call& call) {
  GatherArgs a = Inputs(call);
  a.other = call.Required("other", "th", a.dtype);
  a.dots = static_cast<float*>(call.Required("dots", "tk", DType::kFloat32));
  return a;
}

TE_PRAXIS_REGISTER(gather_rows, GatherRows, Rows);
TE_PRAXIS_REGISTER(gather_dots, GatherDots, Dots);

}  // namespace
}  // namespace te_praxis
