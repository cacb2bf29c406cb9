load("//native:sources.bzl", "CUDA_SOURCES", "INSTRUCTION_SETS")

PLANTED_IN = "common/cuda_rows.cu"

# Each bug is a sed script for that file, with the sanitizer that must find it.
PLANTED = {
    "missing_barrier": ("/__syncthreads/d", "thread"),
    "overrun": ("s/== 0 && column < sums.width/== 0 \\&\\& column <= sums.width/", "address"),
}

SANITIZERS = {
    "none": [],
    "address": ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "thread": ["-fsanitize=thread"],
}

HOST_FLAGS = ["-O1", "-g1", "-fno-strict-aliasing", "-ffp-contract=off", "-Wno-unknown-pragmas"]

# nvcc fuses a multiplication with an addition wherever it can. At -O1, GCC needs all three flags.
CONTRACTED_FLAGS = HOST_FLAGS + ["-mfma", "-ffp-contract=fast", "-fexpensive-optimizations"]

# cc_library does not take .cu files.
[
    genrule(name = source + "_copy", srcs = ["//native:" + source], outs = [source + ".cc"], cmd = "cp $< $@")
    for source in CUDA_SOURCES
]

[
    genrule(name = bug + "_copy", srcs = ["//native:" + PLANTED_IN], outs = [bug + ".cc"], cmd = "sed '%s' $< > $@" % script)
    for bug, (script, _) in PLANTED.items()
]

cc_library(
    name = "runtime",
    srcs = ["fibers.cc", "warp.cc"],
    hdrs = ["fibers.h", "host_ptx.h", "recording.h", "warp.h"],
    # No calls to memcpy, which a sanitizer would intercept.
    copts = ["-O3", "-fno-tree-loop-distribute-patterns"],
    deps = ["//native:headers"],
)

cc_library(
    name = "bindings",
    srcs = ["//native:bindings"],
    local_defines = ["TE_PRAXIS_WITH_CUDA"],
    deps = ["//native:cpu_kernels"],
    alwayslink = True,
)

[
    cc_library(
        name = "kernels_" + sanitizer,
        srcs = [source + ".cc" for source in CUDA_SOURCES if source != PLANTED_IN],
        copts = HOST_FLAGS + flags,
        linkopts = flags,
        deps = [":runtime"],
    )
    for sanitizer, flags in SANITIZERS.items()
]

cc_binary(
    name = "emulator.so",
    srcs = ["handler.cc", PLANTED_IN + ".cc"],
    copts = HOST_FLAGS,
    linkshared = True,
    deps = [":bindings", ":kernels_none", ":runtime", "//native:handlers"],
)

cc_binary(
    name = "contracted.so",
    srcs = ["handler.cc"] + [source + ".cc" for source in CUDA_SOURCES],
    copts = CONTRACTED_FLAGS,
    linkshared = True,
    deps = [":bindings", ":runtime", "//native:handlers"],
)

# The ops that use the CPU's bfloat16 instructions.
MULTIPLYING = ["attention", "grouped", "matmul"]

cc_library(
    name = "bfloat16_kernels",
    srcs = ["//native:%s/cpu.cc" % op for op in MULTIPLYING],
    hdrs = ["host_bfloat16.h"],
    # Without AVX-512's flags the compiler splits its vectors, so this build runs on any CPU.
    copts = ["-O1", "-Wno-psabi", "-fno-strict-aliasing"],
    local_defines = ["TE_PRAXIS_EMULATE_BFLOAT16", "TE_PRAXIS_ISA=avx512"],
    deps = ["//native:core"],
)

cc_binary(
    name = "bfloat16.so",
    srcs = ["bfloat16.cc"] + ["//native:%s/ffi.cc" % op for op in MULTIPLYING],
    linkshared = True,
    deps = [":bfloat16_kernels", "//native:avx2", "//native:handlers", "//native:portable"],
)

REPLAYS = {name: (PLANTED_IN, name) for name in ["address", "thread"]} | {
    bug: (bug, sanitizer)
    for bug, (_, sanitizer) in PLANTED.items()
}

[
    cc_binary(
        name = "replay_" + name,
        srcs = ["replay.cc", source + ".cc"],
        copts = HOST_FLAGS + SANITIZERS[sanitizer],
        deps = [":bindings", ":kernels_" + sanitizer, ":runtime", "//native:core"],
    )
    for name, (source, sanitizer) in REPLAYS.items()
]

filegroup(name = "programs", srcs = [":bfloat16.so", ":contracted.so", ":emulator.so"] + [":replay_" + name for name in REPLAYS])
