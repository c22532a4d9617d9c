

def test_a_negative_zero_is_a_gamma_of_zero():
    np.testing.assert_array_equal(rbf_kernel(np.eye(5), gamma=-0.0), np.ones((5, 5)))
