"""The ways from a problem to its result. They share the kernel, the loss and the model."""
