"""Whether a call on a CPU runs on the gated schedules, or as a scan."""

from __future__ import annotations

import tilestep.language as ts
from tilestep.ops.recurrent.core.signature import Signature
from tilestep.ops.recurrent.cpu.schedule import CellCost
from tilestep.runtime.sizes import advice

_ROWS_FOR_A_THREAD = 8  # with fewer, it waits for the weights, and had better take only a share of them
_WORTH_SHARING = 1 << 16  # weights
_MARGIN = 1.1  # a scan meets at more barriers


def runs_as_scan(signature: Signature, threads: int) -> bool:
    """Threads that share a gated step each repeat the cell's own products. A scan divides those too."""
    if not signature.cell.is_gated:
        return True
    cell, call = CellCost.of(signature.cell), signature.call
    if cell.own_weights < _WORTH_SHARING or signature.axes == ("rows",) or call.recompute:
        return False
    hidden = cell.hidden_gates * cell.hidden * cell.output

    def pays(batch: int) -> bool:
        gangs = call.directions * ts.cdiv(batch, _ROWS_FOR_A_THREAD)
        shares = next((n for n in range(threads, 1, -1) if n * gangs <= threads), 1)
        return shares > 1 and _MARGIN * (hidden + cell.own_weights) < hidden + shares * cell.own_weights

    return advice(pays, signature.batch)
