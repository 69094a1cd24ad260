"""What RWKV-7's steps over [batch, seq, hidden] declare alike."""

from typing import Any

from popcorn.kernels.sequence._sequences import TWO_CHUNKS, sequence_sizes

OVER_HIDDEN: dict[str, Any] = {
    "sizes": sequence_sizes(
        # RWKV-7 1.5B and 2.9B.
        [{"hidden": 2048}, {"hidden": 2560}],
        {
            "aligned": {"hidden": 328} | TWO_CHUNKS,
            "odd": {"hidden": 17} | TWO_CHUNKS,
            "long": {"hidden": 136},
            "many": {"hidden": 16, "batch": 2**16 + 1, "seq": 2},
            "huge": None,
        },
    ),
    "rows": "batch",
    "follows_autocast": False,
}
