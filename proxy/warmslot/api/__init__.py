"""The HTTP side: who may ask, what they may send, and answering in their dialect."""
