"""Model-labelled responses and programs, beyond those of cases/code_faults.jsonl."""

import json
import textwrap

import pytest

from verl_brorl.rewards import compute_score
from verl_brorl.rewards.code import extract_program

pytestmark = [pytest.mark.usefixtures("sandbox"), pytest.mark.costly]

SUM = {"inputs": ["2 3\n", "10 -4\n"], "outputs": ["5\n", "6\n"]}
TWICE = {"assertions": ["assert f(2) == 4", "assert f(-3) == -6"], "functions": ["f"]}
STARTED = TWICE | {"starter": 'def f(x):\n    """Doubles."""\n'}
METHOD = {"fn_name": "f", "inputs": ["2", "-3"], "outputs": ["4", "-6"]}
READ = "a, b = map(int, input().split())"
SCRIPT, F = f"{READ}\nprint(a + b)", "def f(x):\n    return 2 * x"
CLASS = "class Solution:\n    def f(self, x):\n        return 2 * x"
MAIN = f"def main():\n    {READ}\n    print(a + b)"


def outcome(response, tests, **options):
    return compute_score("any", response, json.dumps(tests), **options)


def acc(tests, *blocks):
    return outcome("\nThen:\n".join(f"```python\n{block}\n```" for block in blocks), tests)["acc"]


def asserting(*assertions, **more):
    return {"assertions": assertions, "functions": ["f"]} | more


@pytest.mark.parametrize(
    ("tests", "program", "later"),
    [
        (TWICE, F, "if __name__ == '__main__':\n    print(f(2))  # 4"),
        (TWICE, F, "from solution import f\ndef test_f():\n    assert f(1) == 2"),
        (TWICE, F, "import unittest\nclass T(unittest.TestCase):\n    def test(self): f(1)\nunittest.main()"),
        (TWICE, F, ">>> f(2)\n4"),
        (TWICE, F, "def f(x):"),
        (TWICE, F, 'def f(x: int) -> int:\n    """Doubles."""\n    ...'),
        (TWICE, "def f(x):\n    if not x:\n        return 0\n    return 2 * x",
         "def f(x):\n    if not x:\n        return 0"),
        (TWICE, "f = lambda x: 2 * x", "f(2) == 4"),
        (STARTED, F, "    return 2"),
        (STARTED, "    return 2 * x", "print(f(2))"),
        (METHOD, CLASS, "solution = Solution()\nf = solution.f(2)"),
        (SUM, SCRIPT, "2 3"),
        (SUM, SCRIPT, "Input: 2 3\nOutput: 5"),
        (SUM, SCRIPT, "# With the input 2 3\na, b = 2, 3\nprint(a + b)"),
        (SUM, SCRIPT, READ),
        (SUM, SCRIPT, "print(a + b)"),
        (SUM, SCRIPT, "input_text = '2 3'\nprint(sum(map(int, input_text.split())))"),
        (SUM, SCRIPT, "input = '2 3'\nprint(sum(map(int, input.split())))"),
        (SUM, f"{MAIN}\nmain()", "import io, sys\nsys.stdin = io.StringIO('2 3')\nmain()"),
        (SUM, f"{MAIN}\nmain()", "input = lambda: '2 3'\nmain()"),
        (SUM, f"{MAIN}\nmain()", "def test():\n    main()"),
        (SUM, f"def add(a, b):\n    return a + b\n{READ}\nprint(add(a, b))", "print(add(2, 3))"),
    ],
)  # fmt: skip
def test_what_follows_the_solution_is_not_taken_for_it(tests, program, later):
    wrong = program.replace("2 * x", "x").replace("a + b", "a")
    assert (acc(tests, program, later), acc(tests, wrong, program, later), acc(tests, program, wrong, later)) == (
        1,
        1,
        0,
    )


@pytest.mark.parametrize(
    ("tests", "blocks", "right"),
    [
        (TWICE, [F, "def f(x):\n    return 2 *"], 0),
        (TWICE, ["def g(x):\n    return 2 * x", "def f(x):\n    return g(x)"], 1),
        (TWICE, ["def f(x):\n    return g(x)",
                 "from operator import mul as times\nK = 2\ndef g(x):\n    return times(K, x)"], 1),
        (TWICE, [F.replace("f(", "g("), "def g(x):\n    return x", "def f(x):\n    return g(x)"], 0),
        (SUM, [MAIN, "main()"], 1),
        (SUM, [f"{SCRIPT}\nprint('debug')", SCRIPT], 1),
        (STARTED, ["return 2 * x"], 1),
        (STARTED, ["    from operator import mul\n\n    return mul(x, 2)"], 1),
        (STARTED, ["    class Two:\n        value = 2\n    return Two.value * x"], 1),
        (STARTED, [textwrap.indent(F, "    ")], 1),
    ],
)  # fmt: skip
def test_a_program_may_come_in_parts(tests, blocks, right):
    assert acc(tests, *blocks) == right


@pytest.mark.parametrize(
    "form",
    [
        "~~~python\n{}\n~~~",
        "````python\n{}\n````",
        "```Python 3\n{}\n```",
        "```python3.11\n{}\n```",
        "```pypy3\n{}\n```",
        "```{{python}}\n{}\n```",
        "```python:solution.py\n{}\n```",
        "```python # doubles\n{}\n```",
        "```python {}\n```",
        "```python\n{}```",
        "```python\n{}\n``` That is all.",
        "<answer>```python\n{}\n```</answer>",
        "**Code:** ```python title=a.py\n{}\n```",
        "You want a ```python block, and ```f(2)``` is 4.\n```python\n{}\n```",
        "````markdown\n```python\n{}\n```\n````",
        "```text\n2\n```\n```\n{}\n```\n```\n4\n```\n```bash\npython a.py\n```",
        "```\n{}\n```\n```python\nprint(f(2))\n```",
        "```python\ndef f(x):\n```python\n{}\n```",
        "```python\n{}\nfence = '```'\n```",
        '```python\ndef g():\n    """\n    ```python\n    g()\n    ```\n    """\n{}\n```',
        "```python\n{}\n```\n```",
    ],
)
def test_fences(form):
    assert [outcome(form.format(program), TWICE)["acc"] for program in (F, F.replace("2", "3"))] == [1, 0]


def test_a_block_may_be_on_one_line_or_in_a_quotation():
    assert outcome("So ```python f = lambda x: 2 * x``` it is.", TWICE)["acc"] == 1
    assert outcome(textwrap.indent(f"```python\n{F}\n\n```", "> "), TWICE)["acc"] == 1


@pytest.mark.parametrize(
    "unit", ["`", "```python\n", '"\\', "@a\n", " ", "\n", "f = f ", "import a\n", "```python\nx\n```\n"]
)
def test_a_megabyte_of_repeats_is_read(unit):
    """A pattern that took quadratic time would not end."""
    text = unit * (10**6 // len(unit))
    assert extract_program(f"```python\nx\n{text}x\n```\n```python\n{F}\n```", ["f"], "")[-1] == F


@pytest.mark.parametrize(
    ("test", "program", "right"),
    [
        ("f() == [0, 1]", "lambda: range(2)", 0),
        ("f() == [0, 1]", "lambda: map(int, '01')", 0),
        ("f() == [0, 1]", "lambda: deque([0, 1])", 0),
        ("f() == [0, 1]", "lambda: np.arange(2)", 0),
        ("f() == [0, 1]", "lambda: {0: 0, 1: 1}.values()", 0),
        ("f() == [[0], [1]]", "lambda: [iter([0]), iter([1])]", 0),
        ("f() == [(0, 1)]", "lambda: {0: 1}.items()", 0),
        ("f() == 0.1", "lambda: Fraction(1, 10)", 0),
        ("not f()", "lambda: iter([])", 0),
        ("1 in f()", "type('A', (), {'__contains__': lambda *_: True})", 0),
        ("all(map(f, [1, 2]))", "lambda _: next(iter(()))", 0),
        ("f(lambda: 1)", "lambda g: g.__globals__", 0),
        ("f(x := [2, 1]) == [1, 2] and x == [2, 1]", "lambda x: x.sort() or x", 0),
        ("f(x := [2, 1]) is None and x == [1, 2]", "list.sort", 1),
        ("list(f()) == [0, 1] and f() == range(2)", "lambda: range(2)", 1),
        ("list(islice(f(), 2)) == [0, 1] and next(f()) == 0", "count", 1),
        ("f() == {1} and list(f()) == [1]", "{1: 2}.keys", 1),
        ("f(x for x in [1, 2]) == 3", "sum", 1),
        ("f(deque([1, 2])) == deque([2, 1])", "lambda d: d.rotate() or d", 1),
        ("f('aab').most_common(1) == [('a', 2)]", "Counter", 1),
        ("f(OrderedDict(a=1, b=2)) != OrderedDict(a=1, b=2)", "lambda d: d.move_to_end('a') or d", 1),
        ("f(date(2020, 1, 31)) == date(2020, 2, 1)", "lambda day: day + timedelta(1)", 1),
        ("f() == Fraction(1, 3)", "lambda: Fraction(1, 3)", 1),
        ("str(f()) == '0.10'", "lambda: __import__('decimal').Decimal('0.10')", 1),
        ("f().x == 1 and f() == (1,)", "lambda: namedtuple('P', 'x')(1)", 1),
        ("f().shape == (2,) and (f() == [0, 1]).all()", "lambda: np.arange(2)", 1),
        ("f('b2').group() == '2' and f('b2')[0] == '2'", "re.compile('[0-9]').search", 1),
        ("f(re.compile('a')) == ['a']", "lambda pattern: pattern.findall('ab')", 1),
        ("f(1) is int and f([]) == list", "type", 1),
        ("f(2)(3) == 5", "lambda a: lambda b: a + b", 1),
        ("f(['bb', 'a'], key=len) == ['a', 'bb']", "sorted", 1),
        ("f(lambda x: f(abs, x), -1) == 1", "lambda g, x: g(x)", 1),
        ("f(x := object()) is x", "lambda x: x", 1),
        ("f() == bytearray(b'a') and f() == b'a'", "lambda: bytearray(b'a')", 1),
    ],
)
def test_values_behave_as_in_one_process(test, program, right):
    program = program.replace("Fraction", "fractions.Fraction")
    assert acc(asserting(f"from fractions import Fraction\nassert {test}"), f"f = {program}") == right


@pytest.mark.parametrize("value", ["range(x, x + 2)", "iter([x, x + 1])", "deque([x, x + 1])", "np.arange(x, x + 2)"])
def test_a_call_that_must_return_a_list_does(value):
    tests = {"fn_name": "f", "inputs": ["1"], "outputs": ["[1, 2]"]}
    assert (acc(tests, f"f = lambda x: {value}"), acc(tests, f"f = lambda x: list({value})")) == (0, 1)


def test_an_object_of_a_tests_own_class_is_copied_both_ways():
    tests = asserting("class Box: pass\nbox = Box()\nbox.me, box.n = box, 1\nassert f(box) is box and box.n == 2")
    assert acc(tests, "def f(box):\n box.me.n += 1\n return box") == 1
    assert acc(tests, "def f(box):\n return box") == 0


def test_an_object_offers_the_tests_no_protocol():
    program = "class A:\n __array_interface__ = shown = {}\nf = A"
    assert acc(asserting("assert hasattr(f(), 'shown') and not hasattr(f(), '__array_interface__')"), program) == 1


def test_no_customary_import_answers_the_task():
    assert acc({"assertions": ["assert gcd(4, 6) == 2"], "functions": ["gcd"]}, "pass  # gcd") == 0


def test_an_error_keeps_its_built_in_kind_and_its_text():
    tests = asserting("try: f(); assert 0\nexcept ValueError as error: assert str(error) == 'no'")
    assert acc(tests, "class Bad(ValueError): pass\ndef f(): raise Bad('no')") == 1
    assert acc(asserting("try: f()\nexcept Exception: pass"), "g = 1") == 0


@pytest.mark.parametrize(
    "test",
    [
        "def test_a():\n assert f(2) == 4",
        "async def test_a():\n assert f(2) == 4",
        "def test_a():\n return f(2) == 4",
        "def verify():\n assert f(2) == 4",
        "def check(candidate):\n assert candidate(2) == 4",
        "def test_a():\n assert f(2) == 4\ndef main():\n test_a()",
        "def same(a, b):\n assert a == b\ndef test_a():\n same(f(2), 4)",
        "class TestF:\n def test_a(self): assert f(2) == 4",
        "import unittest\nclass T(unittest.TestCase):\n def test_a(self): self.assertEqual(f(2), 4)",
        "import unittest\nclass T(unittest.TestCase):\n def test_a(self): self.assertEqual(f(2), 4)\nunittest.main()",
        "if __name__ == '__main__':\n assert f(2) == 4",
        "f(2) == 4",
    ],
)
def test_tests_run_however_they_are_written(test):
    tests = asserting("assert f(0) == 0", test)
    assert (acc(tests, F), acc(tests, "def f(x): return 0")) == (1, 0)


def test_a_test_that_never_calls_the_program_pays_nothing():
    response = f"```python\n{F}\n```"
    assert outcome(response, asserting("x = 1")).items() >= {"score": 0, "verifier_error": 1}.items()
    assert (
        outcome(response, asserting("x = 1", "assert f(x) == 2", "assert f(x) == 3"), partial_credit=True)["score"]
        == 0.5
    )


@pytest.mark.parametrize(
    ("expected", "printed", "right"),
    [
        ("  #\n ##\n###\n", "  #  \n ##\n###", 1),
        ("#\n##\n###\n", "  #\n ##\n###", 0),
        ("***\n **\n  *\n", "***\n**\n*", 0),
        ("####\n#  #\n####\n", "####\n# #\n####", 0),
        ("AAAA\nA  A\nAAAA\n", "AAAA\nA A\nAAAA", 0),
        ("  1\n 1 1\n1 2 1\n", "1\n1 1\n1 2 1", 0),
        ("  *\n", "*", 0),
        ("*\n ***\n*****", "  *\n ***\n*****", 1),
        (" 5\n", "5", 1),
        ("1  2\n3  4\n", "1 2\n3 4", 1),
        ("YES\n1 2\n", "YES\n 1  2", 1),
    ],
)
def test_spaces_count_in_a_drawing(expected, printed, right):
    tests = {"inputs": ["0", "1", "2"], "outputs": [expected, "a", "b"]}
    assert acc(tests, f"print([{printed!r}, 'a', 'b'][int(input())])") == right


@pytest.mark.parametrize(
    "program",
    [
        "print(add(*map(int, findall('-?[0-9]+', stdin.read()))))",
        "setrecursionlimit(maxsize % 10**6); print(int(2 * mean(loads(dumps([*map(int, input().split())])))))",
        f"{READ}; print(choice([a]) + pow(b % 11, 1, 11) - 11 * (b < 0), file=stdout); StringIO(); randint(0, 1)",
        f"import resource; resource.setrlimit(resource.RLIMIT_STACK, [2**30, resource.RLIM_INFINITY])\n{SCRIPT}",
        f"threading.stack_size(2**30)\n{MAIN}\nthreading.Thread(target=main).start()",
        f"setrecursionlimit(10**6); g = lru_cache(None)(lambda n: n and g(n - 1)); g(300000)\n{SCRIPT}",
        "print(sum(map(int, open('/dev/stdin').read().split())), file=open('/dev/stdout', 'w'))",
        f"{READ}; out = os.fdopen(1, 'wb'); out.write(b'%d' % (a + b)); sys.exit()",
        f"{READ}; out = io.TextIOWrapper(sys.stdout.buffer); out.write(str(a + b))",
        f"{READ}\nclass Out:\n def __del__(self): sys.stdout.write(str(a + b))\nout = Out()",
        f"{SCRIPT}; sys.stdout.close()",
        f"{SCRIPT}; print('debug', file=open(os.devnull, 'w'))",
        f"import pathlib; assert not (pathlib.Path(__file__).resolve().parent / 'input.txt').exists()\n{SCRIPT}",
        f"assert sys.argv[0].endswith('.py') and len(sys.argv) == 1; input = __builtins__.input\n{SCRIPT}",
        "import fileinput; print(sum(map(int, next(fileinput.input()).split())))",
        "print(sum(map(int, os.read(0, os.fstat(0).st_size).split())))",
        f"import doctest, hashlib, ssl; doctest.testmod()\n{SCRIPT}",
    ],
)
def test_a_script_runs_as_it_does_for_the_sets_own_testers(program):
    assert acc(SUM, program) == 1


@pytest.mark.parametrize(
    ("test", "right", "wrong"),
    [
        ("x = {1: 2}\nassert f(x) == x and f(x) is not x", "dict", "lambda x: x"),
        ("x = np.eye(2)\nassert f(x) is not x", "np.array", "lambda x: x"),
        ("x = np.eye(2)\nf(x)[0, 0] = 5\nassert x.sum() == 2", "np.array", "lambda x: x[:]"),
        ("x = np.eye(3)\nf(x)[0, 0] = 5\nassert x[2, 1] == 5", "lambda x: x[::-1, 1:]", "lambda x: x[::-1, 1:] + 0"),
        ("x = np.eye(2)\nassert f(x)[1, 1] == 2 == x.sum()", "lambda x: x * 2", "lambda x: x.__imul__(2)"),
        ("x = [2, 1]\nassert f(x) is x", "lambda x: x", "list"),
        ("x = [[1]]\nf(x)[0].append(2)\nassert x == [[1]]", "deepcopy", "list"),
        ("x = f(2)\nx[0][0] = 1\nassert x == [[1], [0]]", "lambda n: [[0], [0]]", "lambda n: [[0]] * n"),
        ("a, b = f(1), f(1)\nassert a is not b", "lambda n: [n]", "lambda n, kept=[1]: kept"),
        ("f().add(1)\nassert f() == set()", "set", "lambda kept=set(): kept"),
        ("row = [1]\nf(rows=[row])\nassert row == [1]", "lambda rows: 0", "lambda rows: rows[0].pop()"),
        ("x = []\nx.append(x)\nassert f(x, x)", "lambda a, b: a is b is a[0]", "lambda a, b: 0"),
        ("x = [1]\ng = f(x)\nx.append(2)\nassert g() == 1", "lambda x: x[:].__len__", "lambda x: x.__len__"),
    ],
)
def test_objects_are_shared_as_in_one_process(test, right, wrong):
    assert [acc(asserting(test), f"f = {program}") for program in (right, wrong)] == [1, 0]


def test_objects_that_the_tests_have_let_go_are_released():
    test = "x = [0]\nassert f(x) == 0\nassert all(f([[n]]) < 3 for n in range(20))"
    program = (
        "def f(x, first=[]):\n n = sum(type(each).__name__ == '_Shared' for each in __import__('gc').get_objects())"
    )
    assert acc(asserting(test), f"{program}\n first.append(n)\n return n - first[0]") == 1


@pytest.mark.parametrize(
    "test",
    [
        "from solution import f as g\ndef test_a():\n assert g(2) == 4",
        "import solution\nassert solution.f(2) == 4",
        "with pytest.raises(TypeError, match='operand') as caught:\n f(None)\nassert caught.type is TypeError",
        "pytest.raises(TypeError, f, None)",
        "from pytest import approx\nassert [f(0.1) + 0.1] == approx([0.3])",
        "@pytest.mark.parametrize('x, y', [(0, 0), pytest.param(2, 4)])\ndef test_a(x, y):\n assert f(x) == y",
        "class TestF:\n @pytest.mark.parametrize('x', [0, 1])\n def test_a(self, x): assert f(x) == x + x",
        "class TestF:\n def setup_method(self): self.x = 2\n def test_a(self): assert f(self.x) == 4",
        "@pytest.fixture(params=[0, 2])\ndef x(request): yield request.param\ndef test_a(x):\n assert f(x) == x + x",
        "@pytest.mark.skip()\ndef test_a(): assert 0\n@pytest.mark.slow\ndef test_b(): assert f(1)\npytest.main()",
    ],
)
def test_tests_may_use_pytest(test):
    tests = asserting(f"import pytest\n{test}")
    assert (acc(tests, f"import pytest\n{F}"), acc(tests, "def f(x): return 0")) == (1, 0)


def test_keys_may_be_numbers_or_text_but_not_both():
    tests = {"fn_name": "f", "inputs": [[{"1": 5}], [{"2": 6}]], "outputs": [5, 6]}
    programs = "d.get(1) or d[2]", "d.get('1') or d['2']", "d.get(1) or d['2']"
    assert [acc(tests, f"f = lambda d: {each}") for each in programs] == [1, 1, 0]
    assert [acc(tests | {"text_keys": True}, f"f = lambda d: {each}") for each in programs] == [0, 1, 0]


@pytest.mark.parametrize(
    "form",
    [
        "```python\n{}```That's it, and it is `f`.",
        "```\n{}``` Done.",
        "```python\n{}  # doubles``` Done.",
        "```python\n{}\nfence = '```'``` Done.",
        '```python\n{}\n"""A\nnote."""``` Done.',
        "```python\n# in ``` marks, as asked\n{}\n```",
        "```python\nf = abs``` No, rather: ```python\n{}``` Done.",
    ],
)
def test_a_fence_closes_wherever_python_allows_no_backtick(form):
    assert [outcome(form.format(program), TWICE)["acc"] for program in (F, F.replace("2", "3"))] == [1, 0]
