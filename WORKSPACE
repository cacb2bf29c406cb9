workspace(name = "te_praxis")

load("//tools/bazel:repositories.bzl", "cuda_repository", "headers_repository")

headers_repository(name = "xla", variable = "TE_PRAXIS_XLA_INCLUDE")

headers_repository(name = "pybind11", variable = "TE_PRAXIS_PYBIND11_INCLUDE")

headers_repository(name = "python", variable = "TE_PRAXIS_PYTHON_INCLUDE")

cuda_repository(name = "cuda")

# Bazel would download these three for its own BUILD files.
local_repository(name = "bazel_skylib", path = "tools/bazel/stubs/bazel_skylib")

local_repository(name = "rules_cc", path = "tools/bazel/stubs/rules_cc")

local_repository(name = "rules_python", path = "tools/bazel/stubs/rules_python")
