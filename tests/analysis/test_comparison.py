import numpy as np
import pytest

from verl_brorl.analysis.comparisons import paired_test


def test_agrees_with_students_sleep_data():
    # Student (1908), as R's t.test prints it: t = 4.0621, p = 0.002833, interval 0.7001142 to 2.4598858.
    control = np.array([0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0])
    treated = np.array([1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4])
    test = paired_test(control, treated)
    assert (test.t, test.p, test.low, test.high) == pytest.approx((4.0621, 0.002833, 0.7001142, 2.4598858), rel=1e-4)
    assert test.p_greater == pytest.approx(test.p / 2)
    assert paired_test(treated, control).p_greater == pytest.approx(1 - test.p / 2)


@pytest.mark.parametrize(("control", "treated"), [([0.2], [0.5]), ([0, 1], [0, 1]), ([0.1, 0.7], [0.2, 0.8])])
def test_claims_nothing_where_the_differences_do_not_vary(control, treated):
    assert paired_test(np.array(control), np.array(treated)) is None
