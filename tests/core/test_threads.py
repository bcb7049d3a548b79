from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import threadpool_info, threadpool_limits

from kbfilter.core.threads import one_thread


def threads():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def limited():
    with threadpool_limits(3):
        return threads()


def test_overlapping_calls_give_the_threads_and_their_control_back():
    first, second = one_thread(), one_thread()
    with ThreadPoolExecutor(1) as user, ThreadPoolExecutor(1) as other:
        before = threads()
        with ThreadPoolExecutor(1) as passing:  # a thread that ends keeps no control
            passing.submit(threadpool_limits, 2).result()
        user.submit(first.__enter__).result()
        other.submit(second.__enter__).result()
        user.submit(first.__exit__, None, None, None).result()
        assert threads() == {1}
        other.submit(second.__exit__, None, None, None).result()
        assert threads() == {2} and limited() == {3}
        user.submit(threadpool_limits, max(before)).result()
