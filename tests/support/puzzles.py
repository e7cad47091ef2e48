"""Solutions to the Reasoning Gym tasks for which the library has no answer, and answers that need no reasoning."""

import itertools
import json
import re
from collections import deque

from reasoning_gym.logic.propositional_logic import PropositionalLogicConfig, PropositionalLogicDataset, parse_expr

OR = "\N{LOGICAL OR}"
CONSTANTS = [
    *("0", "1", "-1", "2", "0/0", "1e999", "nan", "inf", "True", "False", "Yes", "No", "None", "null", "infeasible"),
    *("[]", "{}", "()", "[[]]", "[{}]", "[0]", '""', ",", ".", "-", "x", "A", "P", f"P {OR} Q"),
]


def boxnet(metadata):
    squares = {tuple(map(float, name.split("_"))): items for name, items in metadata["initial_state"].items()}
    plan = []
    for (x, y), box in [(at, item) for at, items in squares.items() for item in items if item.startswith("box")]:
        target = box.replace("box", "target")
        goal = next(at for at, items in squares.items() if target in items)
        while (x, y) != goal:
            to = (x + (1 if goal[0] > x else -1), y) if x != goal[0] else (x, y + (1 if goal[1] > y else -1))
            plan.append({f"Agent[{x}, {y}]": f"move({box}, square[{to[0]}, {to[1]}])"})
            x, y = to
        plan.append({f"Agent[{x}, {y}]": f"move({box}, {target})"})
    return json.dumps(plan)


def rush_hour(metadata):
    from reasoning_gym.games.rush_hour import Board

    start = "".join(Board(metadata["board_config"]).board_str().split())
    moves, queue = {start: []}, deque([start])
    while (board := queue.popleft())[17] != "A":
        for car in set(board) - set(".x"):
            cells = [i for i, char in enumerate(board) if char == car]
            stride = cells[1] - cells[0]
            for sign, tail, to in ("+", cells[0], cells[-1] + stride), ("-", cells[-1], cells[0] - stride):
                if 0 <= to < 36 and (stride == 6 or to // 6 == tail // 6) and board[to] == ".":
                    moved = "".join(car if i == to else "." if i == tail else char for i, char in enumerate(board))
                    if moved not in moves:
                        moves[moved] = [*moves[board], f"{car}{sign}1"]
                        queue.append(moved)
    return " ".join(moves[board])


def entails(premises, conclusion):
    """By the library's truth tables."""
    dataset = PropositionalLogicDataset(PropositionalLogicConfig())
    return dataset._is_valid_conclusion(list(map(parse_expr, premises)), parse_expr(conclusion))


def clauses(variables):
    for signs in itertools.product([None, "", "¬"], repeat=len(variables)):
        if literals := [sign + name for sign, name in zip(signs, variables, strict=True) if sign is not None]:
            yield f" {OR} ".join(literals)


def new_clauses(metadata):
    """Those that follow from consistent premises, and from none alone."""
    premises = metadata["premises"]
    for clause in () if entails(premises, "P ∧ ¬P") else clauses(metadata["variables"]):
        if entails(premises, clause) and not any(entails([premise], clause) for premise in premises):
            yield clause


def is_valid_syllogism(question):
    """Tries every world in which each of the three groups has a member. A member is the set of its groups."""
    statements = re.findall(r"(All|No|Some) (\w+) are (not )?(\w+)", question)
    groups = {group for statement in statements for group in statement[1::2]}
    members = [set(each) for size in (1, 2, 3) for each in itertools.combinations(groups, size)]
    quantifiers = {"All": all, "Some": any, "No": lambda facts: not any(facts)}
    for size in range(1, 8):
        for world in itertools.combinations(members, size):
            truths = [
                quantifiers[quantifier](
                    (predicate in member) != bool(negation) for member in world if subject in member
                )
                for quantifier, subject, negation, predicate in statements
            ]
            if truths == [True, True, False] and set().union(*world) == groups:
                return False
    return True


def parts_of(question):
    """Its paragraphs and lines, with and without their headings, and its words, numbers and brackets."""
    spans = [question, *question.split("\n\n"), *question.splitlines()]
    spans += [part for span in spans for part in (span.rpartition(":")[2], span.partition("\n")[2])]
    for pattern in r"\S+", r"\w+", r"-?\d+(?:\.\d+)?", r"\[.*\]|\{.*\}|\(.*\)":
        spans += re.findall(pattern, question)
    return sorted({span.strip() for span in spans} - {""})


SOLVERS = {
    "boxnet": boxnet,
    "graph_color": lambda metadata: json.dumps(metadata["possible_answer"]),
    "propositional_logic": lambda metadata: next(new_clauses(metadata), None),
    "rubiks_cube": lambda metadata: metadata["example_correct_answer"],
    "rush_hour": rush_hour,
}
