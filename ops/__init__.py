"""Communication: the cluster's description and the custom ops."""

from ._core import CommunicationError
from .communicator import Communicator

__all__ = ["CommunicationError", "Communicator"]
