#include "native/common/registry.h"
#include "native/cross_entropy/cross_entropy.h"

namespace te_praxis {
namespace {

CrossEntropyArgs Inputs(Call& call) {
  CrossEntropyArgs a{};
  a.dtype = call.FloatType("logits");
  a.logits = call.Required("logits", "tv", a.dtype);
  a.bias = call.OptionalFloats("bias", "v");
  a.labels = static_cast<int32_t*>(call.Required("labels", "t", DType::kInt32));
  a.groups = call.groups();
  a.rows = call.size('t');
  a.width = call.size('v');
  a.cap = call.option("logit_cap");
  call.Check(a.cap >= 0, "logit_cap must not be negative");
  call.Check(a.width <= 1 << 24, "a device's vocabulary must be at most 2^24");
  return a;
}

CrossEntropyArgs Statistics(Call& call) {
  CrossEntropyArgs a = Inputs(call);
  a.statistics = static_cast<RowStatistics*>(call.Required("statistics", "tf", DType::kFloat32));
  call.Check(call.size('f') == 5, "a row must have 5 statistics");
  return a;
}

CrossEntropyArgs Gradient(Call& call) {
  CrossEntropyArgs a = Inputs(call);
  a.coefficients =
      static_cast<RowCoefficients*>(call.Required("coefficients", "tf", DType::kFloat32));
  a.dlogits = call.Required("dlogits", "tv", a.dtype);
  call.Check(call.size('f') == 4, "a row must have 4 coefficients");
  return a;
}

TE_PRAXIS_REGISTER(cross_entropy_statistics, CrossEntropyStatistics, Statistics);
TE_PRAXIS_REGISTER(cross_entropy_gradient, CrossEntropyGradient, Gradient);

}  // namespace
}  // namespace te_praxis
