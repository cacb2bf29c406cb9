"""Tells FP8 scaling state from other variables. A checkpoint may have it or not, and still fit."""

CHILD_NAME = "te_fp8_state"


def is_fp8_state(variable_name: str) -> bool:
    return CHILD_NAME in variable_name
