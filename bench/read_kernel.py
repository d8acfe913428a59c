"""A kernel that does nothing but read. It stands apart because only GPU machines have Triton."""

import triton
import triton.language as tl

BLOCK = 16384


@triton.jit  # type: ignore[untyped-decorator]
def block_sums(source, sums, size: tl.constexpr):  # type: ignore[no-untyped-def]
    block = tl.program_id(0).to(tl.int64)
    tl.store(sums + block, tl.sum(tl.load(source + block * size + tl.arange(0, size))))
