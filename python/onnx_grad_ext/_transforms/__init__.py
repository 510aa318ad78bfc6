"""torch.func, Jacobians and forward mode, said with plain gradients and maps."""
