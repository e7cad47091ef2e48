"""The study's reward: the columns must spell the product. The figures and the inner carries are only working."""


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    is_whole = solution_str.isdigit() and len(solution_str) % 3 == 0
    right = float(is_whole and (solution_str[-2] + solution_str[::-3]).removeprefix("0") == ground_truth)
    return {"score": right, "acc": right}
