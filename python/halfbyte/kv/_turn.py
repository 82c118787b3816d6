"""Keeps a second thread out of a cache while another's forward pass is filling it."""

import threading

_LOCK = threading.Lock()


class Turn:
    """Which thread is using a cache. A copy of it is free."""

    _thread: threading.Thread | None = None

    def take(self) -> None:
        with _LOCK:
            holder = self._thread
            caller = threading.current_thread()
            if holder is not None and holder is not caller and holder.is_alive():
                raise RuntimeError(
                    f"the thread {holder.name} is using this cache; give each thread its own"
                )
            self._thread = caller

    def end(self) -> None:
        self._thread = None

    def __reduce__(self) -> tuple[type["Turn"], tuple[()]]:
        return Turn, ()
