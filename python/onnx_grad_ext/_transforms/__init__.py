"""torch.func, Jacobians and forward mode, written with plain gradients and maps."""
