"""Norms of DTensors on two gloo ranks, against the plain result."""

import torch
from sharded_norms import rank_main


def test_partial_sums_and_split_rows_give_the_plain_result(tmp_path):
    torch.multiprocessing.spawn(rank_main, (tmp_path,), nprocs=2)
