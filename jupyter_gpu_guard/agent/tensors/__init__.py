"""Parks PyTorch by pointing each of its tensors at a copy of its storage in host RAM.

A parked tensor is an ordinary CPU tensor, so whatever touches it gets its value or PyTorch's own
error. All but ``refusals`` is compiled only when a kernel is first parked this way.
"""
