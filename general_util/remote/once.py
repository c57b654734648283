"""Questions that a job asks once. The first rank to need an answer asks, and the others read it from the job's store.

This is no collective: any ranks may ask, in any order, as when only some stages open the data.
"""

import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from pipetune.general_util.errors import PipetuneError, UserError

if TYPE_CHECKING:
    from torch.distributed import Store

T = TypeVar("T")

_POLL_SECONDS = 0.05
_store: "Store | None" = None


def share_through(store: "Store") -> None:
    global _store
    _store = store


def once(question: object, ask: Callable[[], T]) -> T:
    """The job's answer to `question`, or its failure. Both are JSON values. Outside a job this just calls `ask`."""
    if _store is None:
        return ask()
    key = f"once/{json.dumps(question)}"
    if _store.add(f"{key}/askers", 1) == 1:
        try:
            answer = ask()
        except PipetuneError as error:  # any other ends this rank, and so the job
            _store.set(key, json.dumps({"error": str(error), "mistake": isinstance(error, UserError)}))
            raise
        _store.set(key, json.dumps({"answer": answer}))
        return answer
    while not _store.check([key]):  # a blocking `get` would keep torch's own threads from the store
        time.sleep(_POLL_SECONDS)
    outcome = json.loads(_store.get(key))
    if "error" in outcome:
        raise (UserError if outcome["mistake"] else PipetuneError)(outcome["error"])
    return outcome["answer"]
