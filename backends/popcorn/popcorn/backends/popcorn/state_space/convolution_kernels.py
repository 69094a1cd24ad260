"""The short convolution. A thread keeps a window of its channels in registers and walks a tile of tokens.

So each input is read once, and each activation computed once. Places before 0 are the initial state's.
"""

# Tuples grow as a kernel is compiled, and Triton takes no annotation for that.
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

from popcorn.backends.popcorn.language import read, sigmoid, steps, write
from popcorn.backends.popcorn.launch import Kernel
from popcorn.backends.popcorn.state_space.sequences import locate


@triton.jit
def _input_at(
    x_ptr: tl.tensor,
    stride: tl.tensor,
    initial_ptr: tl.tensor,
    state: tl.tensor,
    place: tl.tensor,
    count: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    """`state` is the offset just past each channel's state."""
    value = read(x_ptr + place * stride, inside & (place >= 0) & (place < count))
    if initial_ptr is not None:
        value += read(initial_ptr + state + place, inside & (place < 0))
    return value


@triton.jit
def _filter(
    weight_ptr: tl.tensor, bias_ptr: tl.tensor, channel: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tuple[tl.tensor, ...], tl.tensor]:
    taps = ()
    for tap in tl.static_range(WIDTH):
        taps += (read(weight_ptr + channel * WIDTH + tap, inside),)
    bias = tl.zeros(channel.shape, tl.float32)
    if bias_ptr is not None:
        bias = read(bias_ptr + channel, inside)
    return taps, bias


@triton.jit
def _slid(window: tl.tuple, newest: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    kept = ()
    for tap in tl.static_range(1, WIDTH):
        kept += (window[tap],)
    return kept + (newest,)  # noqa: RUF005 - Triton cannot unpack


@Kernel
def convolve(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    initial_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    y_ptr: tl.tensor,
    final_ptr: tl.tensor,
    x_row: tl.int64,
    x_token: tl.int64,
    sequences: tl.int64,
    seq: tl.int64,
    units: tl.int64,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    channels, stride = units.to(tl.int32) * UNIT, x_token * UNIT
    blocks = (channels + BLOCK - 1) // BLOCK
    sequence, row, start, count, first = locate(edges_ptr, tl.program_id(0) // blocks, sequences, seq, ROWS)
    channel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside, state = channel < channels, (sequence * channels + channel + 1) * WIDTH
    x_ptr += row * x_row * UNIT + start * stride + channel
    y_ptr += (row * seq + start) * channels + channel

    taps, bias = _filter(weight_ptr, bias_ptr, channel, inside, WIDTH)
    window = (bias,)
    for tap in tl.static_range(1, WIDTH):
        window += (_input_at(x_ptr, stride, initial_ptr, state, first - WIDTH + tap, count, inside),)
    for place in steps(first, tl.minimum(first + ROWS, count), AHEAD):
        loaded = ()
        for at in tl.static_range(AHEAD):
            loaded += (tl.load(x_ptr + (place + at) * stride, inside & (place + at < count), 0.0),)
        for at in tl.static_range(AHEAD):
            window = _slid(window, loaded[at].to(tl.float32), WIDTH)
            y = bias
            for tap in tl.static_range(WIDTH):
                y += taps[tap] * window[tap]
            if SILU:
                y *= sigmoid(y)
            write(y_ptr + (place + at) * (units * UNIT), y, inside & (place + at < count))

    if final_ptr is not None:  # noqa: SIM102 - decided when compiling
        if first == 0:
            for tap in tl.static_range(WIDTH):
                last = _input_at(x_ptr, stride, initial_ptr, state, count - WIDTH + tap, count, inside)
                write(final_ptr + state - WIDTH + tap, last, inside)


@Kernel
def convolve_backward(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    initial_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dfinal_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    dinitial_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    dy_row: tl.int64,
    dy_token: tl.int64,
    x_row: tl.int64,
    x_token: tl.int64,
    sequences: tl.int64,
    seq: tl.int64,
    units: tl.int64,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """An input's gradient is whole once the last window that holds it has passed, so the walk runs past the tile.

    `partials` is [tiles, WIDTH + 1, channels]: each tile's share of the gradients of the taps, then of the bias.
    """
    channels, stride, dy_stride = units.to(tl.int32) * UNIT, x_token * UNIT, dy_token * UNIT
    blocks = (channels + BLOCK - 1) // BLOCK
    tile = tl.program_id(0) // blocks
    sequence, row, start, count, first = locate(edges_ptr, tile, sequences, seq, ROWS)
    channel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside, state = channel < channels, (sequence * channels + channel + 1) * WIDTH
    x_ptr += row * x_row * UNIT + start * stride + channel
    dy_ptr += row * dy_row * UNIT + start * dy_stride + channel
    dx_ptr += (row * seq + start) * channels + channel

    taps, bias = _filter(weight_ptr, bias_ptr, channel, inside, WIDTH)
    zero = tl.zeros((BLOCK,), tl.float32)
    window, dwindow, dtaps, dbias = (zero,), (zero,), (zero,), zero
    for tap in tl.static_range(1, WIDTH):
        window += (_input_at(x_ptr, stride, initial_ptr, state, first - WIDTH + tap, count, inside),)
        dwindow += (zero,)
        dtaps += (zero,)
    end = tl.minimum(first + ROWS, count)
    for place in steps(first, end + WIDTH - 1, AHEAD):
        inputs, gradients = (), ()
        for at in tl.static_range(AHEAD):
            inputs += (tl.load(x_ptr + (place + at) * stride, inside & (place + at < count), 0.0),)
            gradients += (tl.load(dy_ptr + (place + at) * dy_stride, inside & (place + at < count), 0.0),)
        for at in tl.static_range(AHEAD):
            window, dy = _slid(window, inputs[at].to(tl.float32), WIDTH), gradients[at].to(tl.float32)
            if SILU:
                y = bias
                for tap in tl.static_range(WIDTH):
                    y += taps[tap] * window[tap]
                gate = sigmoid(y)
                dy *= gate * (1.0 + y * (1.0 - gate))
            own = tl.where(place < end, dy, 0.0)
            dwindow, summed, spread = _slid(dwindow, zero, WIDTH), (), ()
            for tap in tl.static_range(WIDTH):
                summed += (dtaps[tap] + own * window[tap],)
                spread += (dwindow[tap] + dy * taps[tap],)
            dtaps, dwindow, dbias = summed, spread, dbias + own

            oldest, dx = place + at - (WIDTH - 1), dwindow[0]
            if dfinal_ptr is not None:
                dx += read(dfinal_ptr + state + (oldest - count), inside & (oldest >= count - WIDTH) & (oldest < count))
            write(dx_ptr + oldest * (units * UNIT), dx, inside & (oldest >= first) & (oldest < end))
            if dinitial_ptr is not None:
                write(dinitial_ptr + state + oldest, dx, inside & (oldest < 0))

    if dinitial_ptr is not None:
        # No window holds a state's oldest entry. Only an empty sequence hands it on.
        handed_on = zero
        if dfinal_ptr is not None:
            handed_on = read(dfinal_ptr + state - WIDTH, inside & (count == 0))
        write(dinitial_ptr + state - WIDTH, handed_on, inside & (first == 0))
    if partials_ptr is not None:
        partials_ptr += tile.to(tl.int64) * (WIDTH + 1) * channels + channel
        for tap in tl.static_range(WIDTH):
            tl.store(partials_ptr + tap * channels, dtaps[tap], inside)
        tl.store(partials_ptr + WIDTH * channels, dbias, inside)
