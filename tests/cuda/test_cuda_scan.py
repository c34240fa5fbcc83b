"""Loops, whose body is captured once and replayed for each step."""

import gradloom as gl
from support.op_cases import assert_close
from support.scans import check_dropout_in_a_loop, check_index_error_changes_nothing, train_lstm


def test_scan(gpu):
    def check():
        got = train_lstm(gl.Context("cuda"), True)
        check_dropout_in_a_loop(gl.Context("cuda"))
        check_index_error_changes_nothing(gl.Context("cuda"))
        return got

    gpu.rehearse(check)
    for got, wanted in zip(check(), train_lstm(gl.Context("reference"), False), strict=True):
        assert_close(got, wanted)
