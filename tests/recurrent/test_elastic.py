"""The recurrences are elastic: the runtime may run them on one thread, but only where that keeps their barriers."""

import numpy as np

import tilestep as ts


def test_a_barrier_across_other_axes_keeps_its_threads(threads):
    @ts.kernel(elastic=True)
    def swap(x):
        other = x[1 - ts.worker(1)]
        ts.barrier()
        x[ts.worker(1)] = other

    threads(1)
    x = np.arange(2)
    swap[1, 2](x)
    assert x.tolist() == [1, 0]
