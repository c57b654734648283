"""Remote look-ups that a job makes once. The first rank makes the call, and the others read its result from the store.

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
    """Sets the job's torch.distributed store, through which the ranks share results."""
    global _store
    _store = store


def once(question: object, ask: Callable[[], T]) -> T:
    """The result of the job's one call of `ask`, keyed by `question`. Both are JSON values. Errors are shared too."""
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
