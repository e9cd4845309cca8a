"""Gives all lanes of a warp the numbers that one of them holds, in programs of one warp.

A shuffle moves one number, and a load from shared memory four. Triton has no word for such a load,
so on NVIDIA's GPUs it is an instruction of PTX. Elsewhere the numbers are shuffled.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rastergrad.ops.formulas.xp_triton import has_ptx

_STORE = tl.constexpr("""{
    .shared .align 16 .b8 rows[512];
    .reg .u32 own;
    mov.u32 $0, rows;
    mad.lo.u32 own, $1, 16, $0;
    bar.warp.sync -1;
    st.shared.v4.f32 [own], {$2, $3, $4, $5};
    bar.warp.sync -1;
}""")
_LOAD = tl.constexpr("ld.shared.v4.f32 {$0, $1, $2, $3}, [$4];")


class Published(NamedTuple):
    fields: tl.tuple  # [32] float32
    tables: tl.tuple  # for every four fields, the address of their rows in shared memory


@triton.jit
def publish(fields: tl.tuple) -> Published:
    """They can be read until the same call is reached again.

    Each thread must hold one element: a second would get a table of its own.
    """
    tables: tl.tuple = ()
    if has_ptx():
        lane, padded = tl.arange(0, 32), fields + (fields[0],) * 3
        for k in tl.static_range(0, len(fields), 4):
            row = (lane, padded[k], padded[k + 1], padded[k + 2], padded[k + 3])
            table = tl.inline_asm_elementwise(_STORE, "=&r,r,f,f,f,f", row, tl.int32, False, 1)
            tables += (tl.max(table),)  # loads need this address, and so follow the store
    return Published(fields, tables)


@triton.jit
def from_lanes(published: Published, lanes: tl.tensor) -> tl.tuple:
    """Each field [N], as the `lanes` [N] hold it."""
    found: tl.tuple = ()
    for k in tl.static_range(len(published.fields)):
        if has_ptx():
            at = (published.tables[k // 4] + 16 * lanes,)
            row = tl.inline_asm_elementwise(_LOAD, "=f,=f,=f,=f,r", at, (tl.float32,) * 4, True, 1)
            found += (row[k % 4],)
        else:
            found += (tl.gather(published.fields[k], lanes, 0),)
    return found
