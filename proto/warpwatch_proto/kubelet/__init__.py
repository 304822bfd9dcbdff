"""The messages that the agent exchanges with a Kubernetes node's kubelet."""
