"""Runs a GPU benchmark's rows in worker processes, which compile side by side and then time one at a time."""

import multiprocessing
import os
import time
import traceback
import warnings

import torch


def _attempt(function, *args):
    try:
        return function(*args)
    except Exception:
        traceback.print_exc(limit=-2)
        return None
    finally:
        torch.cuda.empty_cache()


def _work(assigned, prepare, measure, barrier, turn, results):
    warnings.simplefilter("ignore")
    prepared = [(place, row, _attempt(prepare, row)) for place, row in assigned]
    barrier.wait()
    with turn:
        for place, row, ready in prepared:
            results.put((place, ready and _attempt(measure, row, ready)))
    # Exiting tears down a CUDA context, which would disturb whoever is timing.
    time.sleep(3600)


def compile_together_then_time(rows, prepare, measure):
    """Returns `(row, measure(row, prepare(row)))` for each row that did not fail."""
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU, and this machine has none.")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context, count = multiprocessing.get_context("spawn"), min(len(rows), os.cpu_count(), 16)
    results, found = context.Queue(), {}
    shared = (prepare, measure, context.Barrier(count), context.Lock(), results)
    workers = [context.Process(target=_work, args=([*enumerate(rows)][at::count], *shared)) for at in range(count)]
    try:
        for worker in workers:
            worker.start()
        while len(found) < len(rows) and all(worker.is_alive() for worker in workers):
            time.sleep(0.2)
            while not results.empty():
                found.update([results.get()])
    except KeyboardInterrupt:
        print("Interrupted: these are the rows measured so far.")
    finally:
        for worker in multiprocessing.active_children():
            worker.kill()
            worker.join()
    return [(row, found[place]) for place, row in enumerate(rows) if found.get(place)]
