"""What the agent learns from Kubernetes: who owns a pod, and which pod holds a GPU."""
