"""What a training program consists of: its gradients, optimizers and lasting variables."""
