from popcorn.backends.popcorn import MANIFEST

TRITON_OPS = [adapter.op for adapter in MANIFEST.adapters if not adapter.plain_torch]
