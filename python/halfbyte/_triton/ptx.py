"""PTX instructions on vectors that have one element for each thread, in the order of the threads.

With these a kernel itself decides what each register holds, which Triton's versions decide
differently. A pair is a word of two 16-bit floats. `emulation` has the interpreter's equivalents.
"""

import triton
import triton.language as tl


@triton.jit
def _load_four(instruction: tl.constexpr, pointers):
    text: tl.constexpr = instruction + ".v4.b32 {$0, $1, $2, $3}, [$4];"
    return tl.inline_asm_elementwise(
        text, "=r,=r,=r,=r,l", [pointers.to(tl.int64)],
        (tl.int32, tl.int32, tl.int32, tl.int32), False, 1,
    )  # fmt: skip


@triton.jit
def load_words(pointers):
    """Four words from each aligned address."""
    return _load_four("ld.global.nc", pointers)


@triton.jit
def stream_words(pointers):
    """The same for what is read only once, and so should displace nothing in L1."""
    return _load_four("ld.global.nc.L1::no_allocate.L2::128B", pointers)


@triton.jit
def store_floats(pointers, values, mask):
    """Four values in f32 to each aligned address."""
    instructions: tl.constexpr = (
        "{ .reg .pred inside; setp.ne.b32 inside, $6, 0;"
        + "@inside st.global.v4.f32 [$1], {$2, $3, $4, $5}; }"
    )
    operands = [
        pointers.to(tl.int64),
        values[0],
        values[1],
        values[2],
        values[3],
        mask.to(tl.int32),
    ]
    tl.inline_asm_elementwise(instructions, "=r,l,f,f,f,f,r", operands, tl.int32, False, 1)


@triton.jit
def permute_bytes(low, high, selectors):
    """Each of the four lowest nibbles picks a byte of two words. If the nibble's top bit is set,
    the byte's own top bit fills it."""
    instruction: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
    operands = [low, high, selectors]
    return tl.inline_asm_elementwise(instruction, "=r,r,r,r", operands, tl.int32, True, 1)


@triton.jit
def pair_of(low, high, dtype: tl.constexpr):
    """Rounds two values in f32."""
    name: tl.constexpr = "bf16x2" if dtype == tl.bfloat16 else "f16x2"
    instruction: tl.constexpr = "cvt.rn." + name + ".f32 $0, $2, $1;"
    return tl.inline_asm_elementwise(instruction, "=r,f,f", [low, high], tl.int32, True, 1)


@triton.jit
def multiply_add(pairs, scales, offsets, dtype: tl.constexpr):
    """On pairs, with one rounding."""
    name: tl.constexpr = "bf16x2" if dtype == tl.bfloat16 else "f16x2"
    instruction: tl.constexpr = "fma.rn." + name + " $0, $1, $2, $3;"
    operands = [pairs, scales, offsets]
    return tl.inline_asm_elementwise(instruction, "=r,r,r,r", operands, tl.int32, True, 1)


@triton.jit
def multiply_fragments(upper, lower, others, sums, dtype: tl.constexpr):
    """Adds the products of a warp's 16 rows with 8 other rows, over 32 columns.

    Thread `4 * n + i` gives four pairs each of row n, row n + 8 and other row n, all from the same
    columns. Its four sums are those of its two rows with the other rows 2i and 2i + 1.
    """
    name: tl.constexpr = "bf16.bf16" if dtype == tl.bfloat16 else "f16.f16"
    operands: tl.constexpr = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    for i in tl.static_range(0, 4, 2):
        sums = tl.inline_asm_elementwise(
            "mma.sync.aligned.m16n8k16.row.col.f32." + name + ".f32 " + operands,
            "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
            [
                upper[i], lower[i], upper[i + 1], lower[i + 1], others[i], others[i + 1],
                sums[0], sums[1], sums[2], sums[3],
            ],
            (tl.float32, tl.float32, tl.float32, tl.float32), False, 1,
        )  # fmt: skip
    return sums


@triton.jit
def exchange(values, DISTANCE: tl.constexpr):
    """The values in f32 of the threads whose numbers differ in this bit."""
    instruction: tl.constexpr = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"
    return tl.inline_asm_elementwise(
        instruction, "=f,f,r", [values, DISTANCE], tl.float32, False, 1
    )


@triton.jit
def add_warps(sums, thread, WARPS: tl.constexpr):
    """Adds up four values in f32 over 4 to 16 warps. Thread `4 * lane + i` gets a lane's value i,
    and threads from 128 on get the same again."""
    # Triton's own sum over the warps took longer than a whole product.
    store: tl.constexpr = (
        "{ .shared .align 16 .f32 parts["
        + f"{WARPS * 128}"
        + "]; .reg .u32 base, place; .reg .f32 part;"
        + "mov.u32 base, parts; mad.lo.u32 place, $5, 16, base;"
        + "st.shared.v4.f32 [place], {$1, $2, $3, $4}; bar.sync 0;"
        + "and.b32 place, $5, 127; mad.lo.u32 place, place, 4, base; ld.shared.f32 $0, [place];"
    )
    add: tl.constexpr = (
        "add.u32 place, place, 512; ld.shared.f32 part, [place]; add.f32 $0, $0, part;"
    )
    operands = [sums[0], sums[1], sums[2], sums[3], thread]
    instructions: tl.constexpr = store + add * (WARPS - 1) + "}"
    return tl.inline_asm_elementwise(instructions, "=f,f,f,f,f,r", operands, tl.float32, False, 1)
