load("@cuda//:defs.bzl", "HAS_CUDA")
load("//native:sources.bzl", "CUDA_SOURCES", "FP8_SOURCES")
load("//tools/bazel:cuda.bzl", "cuda_object")

[
    cuda_object(
        name = source + "_object",
        src = "//native:" + source,
        fp8 = source in FP8_SOURCES,
        hdrs = ["//native:header_files"],
    )
    for source in CUDA_SOURCES
]

CUDA_OBJECTS = [source + "_object" for source in CUDA_SOURCES]

cc_binary(
    name = "_native.so",
    srcs = ["//native:bindings", "//native:module.cc"] + (CUDA_OBJECTS if HAS_CUDA else []),
    linkopts = ["-Wl,--exclude-libs,ALL"],
    linkshared = True,
    local_defines = ["TE_PRAXIS_WITH_CUDA"] if HAS_CUDA else [],
    deps = [
        "//native:cpu_kernels",
        "//native:handlers",
        "@pybind11//:headers",
        "@python//:headers",
    ] + (["@cuda//:runtime"] if HAS_CUDA else []),
)
