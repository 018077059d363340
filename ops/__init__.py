"""Communication: the cluster's description and the custom ops."""
