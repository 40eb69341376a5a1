# SPDX-License-Identifier: Apache-2.0
"""Triton kernels for a block-FP8 MoE layer on a few tokens.

With a few tokens the layer is bound by reading weights, so the kernels only stream
them: no sorting by expert, no activation quantisation, no atomics.

Tiles are [ROWS, THREADS, 16]. Each thread owns one chunk of 16 consecutive weights
in each row: one 128-bit load, inside one scale block. Every tensor keeps that
thread-per-chunk layout, so nothing moves between threads until the final sum.
"""

from vllm.triton_utils import tl, triton


@triton.jit
def _load_chunks(ptr: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Load 16 activations a thread as two halves, each one 128-bit load."""
    lane = tl.arange(0, 8)[None, None, :]
    return tl.load(ptr + lane, mask, 0.0), tl.load(ptr + 8 + lane, mask, 0.0)


@triton.jit
def _normalize(chunks: "tl.tuple") -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Write each chunk as FP16 values times a power of two, with a peak in [4, 8).

    Eight products with E4M3 weights then sum to less than 8 * 8 * 448, inside
    FP16's range, whatever the magnitude of the activations.
    """
    low, high = chunks[0].to(tl.float32), chunks[1].to(tl.float32)
    peak = tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 2, keep_dims=True)
    exponent = tl.maximum(peak.to(tl.int32, bitcast=True) & 0x7F800000, 3 << 23)
    scale = exponent - (2 << 23)
    inverse = (0x7F000000 - scale).to(tl.float32, bitcast=True)
    return (
        (low * inverse).to(tl.float16),
        (high * inverse).to(tl.float16),
        scale.to(tl.float32, bitcast=True),
    )


@triton.jit
def _dot_chunks(weights: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Reduce each chunk to one FP32 value, in packed FP16 arithmetic.

    Hardware widens E4M3 to FP16 in pairs. Staying there halves the multiplies and
    spares a second conversion.
    """
    ROWS: tl.constexpr = weights.shape[0]
    THREADS: tl.constexpr = weights.shape[1]
    halves = tl.reshape(weights.to(tl.float16), (ROWS, THREADS, 2, 8))
    first, second = tl.split(tl.permute(halves, (0, 1, 3, 2)))
    pairs = tl.reshape(first * low + second * high, (ROWS, THREADS, 4, 2))
    return tl.sum(tl.sum(pairs, 2).to(tl.float32), 2, keep_dims=True)


@triton.jit(do_not_specialize_on_alignment=["ids_ptr"])
def moe_gemv_gate_up(
    x_ptr: tl.tensor,  # [M, K]
    w_ptr: tl.tensor,  # [E, 2N, K]
    scale_ptr: tl.tensor,  # [E, 2N / 128, K / 128]
    ids_ptr: tl.tensor,  # [M, TOP_K]
    out_ptr: tl.tensor,  # [M * TOP_K, N]
    limit: tl.tensor,
    E: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Compute ROWS values of silu(gate) * up for one (token, expert) route."""
    if USE_PDL:
        # In this order: the down kernel reads the routing before it waits.
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    route = tl.program_id(1)
    expert = tl.load(ids_ptr + route).to(tl.int64)
    if (expert >= 0) & (expert < E):
        first_row = tl.program_id(0) * ROWS
        rows = first_row + tl.arange(0, ROWS)
        lane = tl.arange(0, 16)[None, None, :]
        gate_ptr = w_ptr + expert * (2 * N * K) + rows[:, None, None] * K + lane
        scale_ptr += (expert * (2 * N // 128) + first_row // 128) * (K // 128)
        x_ptr += route // TOP_K * K

        gate = tl.zeros((ROWS, THREADS, 1), tl.float32)
        up = tl.zeros((ROWS, THREADS, 1), tl.float32)
        for start in tl.static_range(0, K // 16, THREADS):
            chunk = start + tl.arange(0, THREADS)[None, :, None]
            inside = chunk < K // 16
            gate_weights = tl.load(gate_ptr + chunk * 16, inside, 0.0)
            up_weights = tl.load(gate_ptr + N * K + chunk * 16, inside, 0.0)
            gate_scale = tl.load(scale_ptr + chunk // 8, inside, 0.0)
            up_scale = tl.load(scale_ptr + N * K // 128**2 + chunk // 8, inside, 0.0)
            low, high, x_scale = _normalize(_load_chunks(x_ptr + chunk * 16, inside))
            gate += _dot_chunks(gate_weights, low, high) * (gate_scale * x_scale)
            up += _dot_chunks(up_weights, low, high) * (up_scale * x_scale)

        gates, ups = tl.split(tl.sum(tl.join(gate, up), 1))
        # Without a clamp the limit is infinite, and must not hide a NaN.
        gates = tl.where(gates > limit, limit, gates)
        ups = tl.where(ups > limit, limit, tl.where(ups < -limit, -limit, ups))
        tl.store(out_ptr + route * N + rows[:, None], gates * tl.sigmoid(gates) * ups)


@triton.jit(do_not_specialize_on_alignment=["ids_ptr", "router_ptr"])
def moe_gemv_down(
    x_ptr: tl.tensor,  # [M * TOP_K, N]
    w_ptr: tl.tensor,  # [E, K, N]
    scale_ptr: tl.tensor,  # [E, K / 128, N / 128]
    ids_ptr: tl.tensor,  # [M, TOP_K]
    router_ptr: tl.tensor,  # [M, TOP_K]
    out_ptr: tl.tensor,  # [M, K]
    E: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
    PRELOAD: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Compute ROWS outputs of one token, weighted and summed over its experts.

    The experts' rows are walked as one row of TOP_K * N weights, so an N that is no
    power of two wastes only the tail of the last step. With PRELOAD, all of them
    are fetched into registers while the first kernel is still running.
    """
    CHUNKS: tl.constexpr = TOP_K * N // 16
    token = tl.program_id(1)
    first_row = tl.program_id(0) * ROWS
    rows = first_row + tl.arange(0, ROWS)
    lane = tl.arange(0, 16)[None, None, :]

    steps = ()
    for start in tl.static_range(0, CHUNKS, THREADS):
        chunk = start + tl.arange(0, THREADS)[None, :, None]
        route = token * TOP_K + chunk // (N // 16)
        column = chunk % (N // 16) * 16
        expert = tl.load(ids_ptr + route, chunk < CHUNKS, -1).to(tl.int64)
        # An unrouted slot's activations are unwritten, and its weight may be NaN.
        routed = (expert >= 0) & (expert < E)
        weights = w_ptr + expert * (K * N) + rows[:, None, None] * N + column + lane
        if PRELOAD:
            weights = tl.load(weights, routed, 0.0)
        block = (expert * (K // 128) + first_row // 128) * (N // 128) + column // 128
        scale = tl.load(scale_ptr + block, routed, 0.0)
        scale *= tl.load(router_ptr + route, routed, 0.0)
        steps += ((chunk, routed, weights, scale),)  # type: ignore[assignment]

    if USE_PDL:
        tl.extra.cuda.gdc_wait()
    x_ptr += token * TOP_K * N
    total = tl.zeros((ROWS, THREADS, 1), tl.float32)
    for step in tl.static_range(len(steps)):
        chunk, routed, tile, scale = steps[step]  # type: ignore[var-annotated]
        low, high, x_scale = _normalize(_load_chunks(x_ptr + chunk * 16, routed))
        if not PRELOAD:
            tile = tl.load(tile, routed, 0.0)
        total += _dot_chunks(tile, low, high) * (scale * x_scale)
    tl.store(out_ptr + token * K + rows[:, None], tl.sum(total, 1))
