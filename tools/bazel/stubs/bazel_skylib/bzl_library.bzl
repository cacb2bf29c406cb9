"""Bazel's own BUILD files load this rule, but this build needs none of its targets."""

def bzl_library(name, **_):
    native.filegroup(name = name)
