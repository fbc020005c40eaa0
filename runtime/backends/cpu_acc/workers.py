"""The native side of the thread pool: deals a step's chunks to the threads, and runs them."""

from .jit import Code, Int, Value, Variable, Words, routine
from .jit.system import Atomic, clock_ns, pause, yield_core
from .plan_table import ARGUMENTS, CHUNKS, KERNEL, SCRATCH, SCRATCH_BYTES, TASKS

# Byte offsets in the pool's state. What different threads write lies on different cache lines.
LINE = 128
THREADS, STOPPING, SLEEPERS, WAKE_FUTEX = range(0, 32, 8)
IN_USE = LINE
JOB_PLAN, JOB_STEP = 2 * LINE, 2 * LINE + 8
UNFINISHED, FAILED = 3 * LINE, 3 * LINE + 8
UNCLAIMED = 4 * LINE  # then a line for each thread: how many of its chunks nobody has begun

SPIN_NS = 200_000
_SPINS_PER_YIELD = 256


class Pool:
    """Emits code that works on a pool's state."""

    def __init__(self, k: Code, address: Value) -> None:
        self._k, self._address = k, address

    def __getitem__(self, field: Value | int) -> Atomic:
        return Atomic(self._k, self._address + field)

    def unclaimed(self, thread: Value) -> Atomic:
        return self[thread * LINE + UNCLAIMED]

    def run_in_parallel(self, plan: Words, step: Words) -> Value:
        """Deal a step's chunks to the threads and work on them too. Gives 1 if a chunk failed.

        The caller waits only for chunks that were begun, never for a worker to turn up.
        """
        k, threads, chunks = self._k, self[THREADS].load(), step[CHUNKS]
        self[JOB_PLAN].store(plan.address)
        self[JOB_STEP].store(step.address)
        self[FAILED].store(0)
        self[UNFINISHED].store(chunks)
        dealt = k.variable(0)
        for owner in k.range(0, threads):
            end = _end_of_share(chunks, owner, threads)
            self.unclaimed(owner).store(end - dealt.value)
            dealt.value = end
        k.builder.fence("seq_cst")
        with k.when(self[SLEEPERS].load() > 0):
            self[WAKE_FUTEX].wake(threads)
        self.run_chunks(k.constant(0))
        spins = k.variable(0)
        for _ in k.repeat(lambda: self[UNFINISHED].load().differs(0)):
            _spin(k, spins)
        return self[FAILED].load()

    def run_chunks(self, thread: Value) -> None:
        """Run this thread's chunks, whose data its cache is likeliest to hold, then the others'."""
        threads = self[THREADS].load()
        for turn in self._k.range(0, threads):
            self._run_share(thread, (thread + turn) % threads, threads)

    def _run_share(self, thread: Value, owner: Value, threads: Value) -> None:
        """Run the chunks that `owner` has left. The job is read after a claim, which pins it."""
        k, unclaimed, finished = self._k, self.unclaimed(owner), self._k.variable(0)
        for _ in k.repeat(lambda: unclaimed.load() > 0):
            left = unclaimed.load()
            with k.when(left > 0), k.when(unclaimed.compare_and_swap(left, left - 1)):
                plan, step = Words(k, self[JOB_PLAN].load()), Words(k, self[JOB_STEP].load())
                tasks, chunks = step[TASKS], step[CHUNKS]
                chunk = _end_of_share(chunks, owner, threads) - left
                first, end = tasks * chunk // chunks, tasks * (chunk + 1) // chunks
                scratch = plan[SCRATCH] + thread * plan[SCRATCH_BYTES]
                with k.when(k.call(step[KERNEL], step[ARGUMENTS], first, end, scratch).differs(0)):
                    self[FAILED].store(1)
                finished.value += 1
        with k.when(finished.value > 0):  # counted together, as every thread contends for the word
            self[UNFINISHED].add(-finished.value)


@routine
def worker_loop(k: Code, state: Int, thread: Int) -> None:
    """Run chunks until stopped. When idle, spin briefly and then sleep on the futex."""
    pool, spins, deadline = Pool(k, state), k.variable(0), k.variable(0)

    def is_running() -> Value:
        return pool[STOPPING].load().equals(0)

    def is_idle() -> Value:
        return pool.unclaimed(thread).load().equals(0)

    for _ in k.repeat(is_running):
        pool.run_chunks(thread)
        deadline.value, spins.value = clock_ns(k) + SPIN_NS, k.constant(0)
        for _ in k.repeat(lambda: is_idle() & (clock_ns(k) < deadline.value)):
            _spin(k, spins)
        with k.when(is_idle()), k.when(clock_ns(k) >= deadline.value):
            wakes = pool[WAKE_FUTEX].load()
            pool[SLEEPERS].add(1)
            with k.when(is_idle() & is_running()):
                pool[WAKE_FUTEX].sleep_if_still(wakes)
            pool[SLEEPERS].add(-1)


@routine
def stop_workers(k: Code, state: Int) -> None:
    """Wake every worker and make it return from `worker_loop`."""
    pool = Pool(k, state)
    pool[STOPPING].add(1)
    pool[WAKE_FUTEX].wake(pool[THREADS].load())


def _end_of_share(chunks: Value, owner: Value, threads: Value) -> Value:
    """The index after the last chunk that is dealt to `owner`."""
    return (chunks * (owner + 1) + threads - 1) // threads


def _spin(k: Code, spins: Variable) -> None:
    """Take one turn of a spin. Some turns offer the core, as the awaited thread may need it."""
    spins.value += 1
    for offers in k.branches((spins.value % _SPINS_PER_YIELD).equals(0)):
        (yield_core if offers else pause)(k)
