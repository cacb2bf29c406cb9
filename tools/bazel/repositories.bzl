"""Repositories that link to folders on this machine, which driver.py finds and names."""

def _headers_impl(ctx):
    folder = ctx.os.environ.get(ctx.attr.variable)
    if not folder:
        fail("%s is not set. Build through tools/bazel/driver.py." % ctx.attr.variable)
    ctx.symlink(folder, "include")
    ctx.file("BUILD", """
cc_library(
    name = "headers",
    hdrs = glob(["include/**/*.h"]),
    includes = ["include"],
    visibility = ["//visibility:public"],
)
""")

headers_repository = repository_rule(
    _headers_impl,
    attrs = {"variable": attr.string(mandatory = True)},
    environ = ["TE_PRAXIS_PYBIND11_INCLUDE", "TE_PRAXIS_PYTHON_INCLUDE", "TE_PRAXIS_XLA_INCLUDE"],
    local = True,
)

def _cuda_impl(ctx):
    root = ctx.os.environ.get("TE_PRAXIS_CUDA_ROOT")
    ctx.file("defs.bzl", "HAS_CUDA = %s\n" % bool(root))
    if root:
        for folder in ["bin", "include", "nvvm"]:
            ctx.symlink(root + "/" + folder, folder)
        ctx.symlink(root + ("/lib64" if ctx.path(root + "/lib64").exists else "/lib"), "lib")
    ctx.file("BUILD", """
package(default_visibility = ["//visibility:public"])
filegroup(name = "nvcc", srcs = ["bin/nvcc"])
filegroup(name = "toolkit", srcs = glob(["bin/**", "include/**", "nvvm/bin/*", "nvvm/libdevice/*"]))
# Linked statically, so that the extension imports where there is no driver.
cc_library(name = "runtime", srcs = ["lib/libcudart_static.a"], linkopts = ["-ldl", "-lrt", "-lpthread"])
""")

cuda_repository = repository_rule(_cuda_impl, environ = ["TE_PRAXIS_CUDA_ROOT"], local = True)
