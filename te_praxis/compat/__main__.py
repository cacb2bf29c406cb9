"""Runs a module with the patches in place: `python -m te_praxis.compat paxml.main --exp=...`."""

import runpy
import sys

if len(sys.argv) < 2:
    raise SystemExit("Usage: python -m te_praxis.compat MODULE [ARGUMENTS]")
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
