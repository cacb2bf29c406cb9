"""Bazel's own BUILD files load these rules, but this build needs none of their targets."""

def py_library(name, **_):
    native.filegroup(name = name)

py_binary = py_library
py_test = py_library
