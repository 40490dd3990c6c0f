"""The name by which pickles of the first release ask for their Session."""

from anabranch._session.session import unpickle as unflatten

__all__ = ["unflatten"]
