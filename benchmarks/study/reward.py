"""The study's rewards, of 0 or 1."""


def _spells(columns, product):
    """The figures and the inner carries are only working."""
    is_whole = columns.isdigit() and len(columns) % 3 == 0
    return is_whole and (columns[-2] + columns[::-3]).removeprefix("0") == product


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    right = float(solution_str == ground_truth if data_source == "cipher" else _spells(solution_str, ground_truth))
    return {"score": right, "acc": right}
