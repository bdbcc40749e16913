import own_op


def test_the_kernel_passes_its_test_and_runs_in_eager(capsys):
    own_op.main()
    assert capsys.readouterr().out.splitlines() == [
        "eager [[0.0, 0.25, 9.0]] {'squared_relu': {'numpy': 1}}",
        "reference [[0.0, 0.25, 9.0]] {'squared_relu': {'definition': 1}}",
    ]
