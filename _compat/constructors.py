"""Released constructors of classes that are now made from other arguments."""

from typing import Any


class OldConstructor(type):
    """Metaclass for a subclass whose `__new__` takes the released arguments and returns an object of its base."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.__bases__[0]) if "__new__" in vars(cls) else super().__instancecheck__(instance)
