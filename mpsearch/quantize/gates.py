"""The names of the gated graph's extra inputs and its outputs, for those who feed it."""

GATES = "mpsearch_gates"


def truth_name(output: int, row: int) -> str:
    return f"mpsearch_truth_{output}_{row}"


def confusion_name(output: int, row: int) -> str:
    return f"mpsearch_confusion_{output}_{row}"
