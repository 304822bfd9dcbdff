apiVersion: v2
name: warpwatch
description: A fleet GPU profiler, with an agent on each GPU node and a collector.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
